"""ATen calls, and regions around them."""

import torch
import torch._inductor.inductor_prims
from torch.fx.experimental.proxy_tensor import make_fx

from tensorcse.dialects.aten import calls
from tensorcse.exporters.fx import export_graph
from tensorcse.importers.fx import import_graph
from tensorcse.importers.fx_types import traced_sizes
from tensorcse.ir.sample import Sample
from tensorcse.plan.moves import apply_region
from tensorcse.plan.problem import Problem
from tensorcse.plan.state import State
from tensorcse.targets.torch.eager.runtime import EagerRuntime
from tests.support.regions import in_pieces, upstream
from tests.support.torch_harness import Wrapped

HEADS, FEW_HEADS, MASK = (3, 4, 7, 8), (3, 2, 7, 8), (3, 1, 7, 7)


def scaled_product(a, b, *scales_and_bias):
    factors = (each.to(torch.float8_e4m3fn) for each in (a, b.T))
    return torch._scaled_mm(*factors, *scales_and_bias, out_dtype=torch.float32)


def grouped_product(a, b, ends=()):
    """On small integers, so that bfloat16 is exact. The second group is empty."""
    offsets = torch.tensor(ends, dtype=torch.int32) if ends else None
    return torch._grouped_mm(a.round().bfloat16(), b.round().bfloat16(), offsets)


def chunked_forms(graph):
    """The graph with the longest region along each axis of each value, and the operators in it."""
    module = import_graph(graph, "eager")
    sample = Sample(traced_sizes(module.main))
    runtime, whole = EagerRuntime(module, sample), module.main
    start = State.initial(Problem(whole, runtime, sample))
    for axis in range(len(sample.shape(whole.results[0]))):
        for region in upstream(start, whole.results[0], axis)[-1:]:
            state = apply_region(start.copy(), in_pieces(region, 4))
            module.main = runtime.lower(state.planned())
            yield export_graph(module), set(map(calls.operator_name, region.members))


def claimed_axes(function, *inputs):
    module = import_graph(make_fx(Wrapped(function), tracing_mode="fake")(*inputs), "eager")
    last = module.main.bindings[-1]
    return [axis for axis in range(4) if module.dialect.follows(last, axis)]
