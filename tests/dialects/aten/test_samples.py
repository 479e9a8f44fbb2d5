"""The axis facts, on the ATen calls that PyTorch's own operator samples and their gradients make.

TENSORCSE_SAMPLES multiplies how many are taken.
"""

import logging
import os
import random
from collections import defaultdict
from contextlib import suppress
from itertools import islice

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from tensorcse.dialects.aten import axes, calls, tables
from tests.support.aten_regions import chunked_forms
from tests.support.torch_harness import Wrapped

EFFORT = int(os.environ.get("TENSORCSE_SAMPLES", "1"))
SCHEMAS = calls.Schemas()
# These reach operators with axis facts under another name.
INDIRECT = {"__getitem__", "conv_transpose1d", "conv_transpose2d", "interpolate", "nll_loss"}


def operator_infos():
    # The import would forbid every later test to set a flag of `torch.backends`.
    with getattr(torch.backends, "__allow_nonbracketed_mutation")():
        from torch.testing._internal.common_methods_invocations import op_db
    return op_db


def has_facts(op):
    schema = SCHEMAS[str(op)]
    if schema is None or any(parameter.written for parameter in schema.parameters):
        return False
    if str(op) == "aten.narrow.Tensor":  # PyTorch cannot trace it
        return False
    return schema.name in axes._RULES or tables.is_pointwise(schema)


def is_relevant(info):
    name = info.name.removeprefix("nn.functional.").replace(".", "_")
    packet = getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if hasattr(packet, "overloads") else ()
    return name in INDIRECT or any(has_facts(f"aten.{name}.{each}") for each in overloads)


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


class Recorder(TorchDispatchMode):
    """Keeps the arguments of distinct calls whose result is long enough to be cut."""

    def __init__(self):
        super().__init__()
        self.seen = defaultdict(dict)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        given = args, kwargs or {}
        result = op(*given[0], **given[1])
        if has_facts(op) and any(x.numel() > 1 for x in tensors_in(result)):
            key = repr(tree_map_only(torch.Tensor, lambda x: (x.shape, x.stride(), x.dtype), given))
            self.seen[op][key] = given
        return result


def recorded_calls(infos, chance):
    recorder = Recorder()
    for info in infos:
        dtypes = (torch.float64, torch.float32, torch.int64)
        dtype = next((each for each in dtypes if info.supports_dtype(each, "cpu")), None)
        if dtype is None:
            continue
        differentiable = info.supports_autograd and dtype.is_floating_point
        made = info.sample_inputs("cpu", dtype, requires_grad=differentiable, set_seed=False)
        samples = list(islice(made, 24 * EFFORT))
        for sample in chance.sample(samples, min(len(samples), 6 * EFFORT)):
            # In inference mode composite operators arrive whole, as they do in exported programs.
            for whole in (True, False):
                with torch.inference_mode(whole), suppress(RuntimeError), recorder:
                    results = tensors_in(info(sample.input, *sample.args, **sample.kwargs))
                    for x in results[:1] if not whole else ():
                        if x.requires_grad:
                            x.backward(torch.randn_like(x))
    return recorder.seen


def compare_pieces(op, given):
    """How many axes were cut."""
    flat, structure = tree_flatten(given)
    places = [i for i, leaf in enumerate(flat) if isinstance(leaf, torch.Tensor)]
    inputs = [flat[i].detach().clone() for i in places]

    def results(*tensors):
        filled = dict(zip(places, tensors, strict=True))
        args, kwargs = tree_unflatten([filled.get(i, x) for i, x in enumerate(flat)], structure)
        return tensors_in(op(*args, **kwargs))

    wanted, count = results(*inputs), 0
    for place in {0, len(wanted) - 1}:
        function = Wrapped(lambda *tensors, place=place: results(*tensors)[place])
        graph = make_fx(function, tracing_mode="fake", pre_dispatch=True)(*inputs)
        graph.graph.eliminate_dead_code()
        for chunked, _ in chunked_forms(graph):
            pair = chunked(*inputs), wanted[place]
            if "empty" in str(op):  # its values are whatever the memory held
                pair = map(torch.zeros_like, pair)
            torch.testing.assert_close(*pair, equal_nan=True)
            count += 1
    return count


@pytest.mark.filterwarnings("ignore")
def test_pieces_equal_the_whole_on_operator_samples(caplog):
    caplog.set_level(logging.ERROR, "torch.__trace")  # or every fake tensor is described
    infos, chance = list(filter(is_relevant, operator_infos())), random.Random(0)
    torch.manual_seed(0)
    cut, faults = set(), []
    for op, seen in recorded_calls(infos, chance).items():
        for key in chance.sample(list(seen), min(len(seen), EFFORT)):
            try:
                if compare_pieces(op, seen[key]):
                    cut.add(op)
            except Exception as error:
                faults.append(f"{op}{key}: {error!r:.300}")
    assert not faults, "\n".join(faults)
    assert len(cut) > 200
