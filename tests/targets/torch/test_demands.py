"""Pieces meet what CUDA's kernels demand, with real values: the CPU stands in for the GPU."""

from functools import partial

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.yardsticks.cuda_demands import faults
from models.attention_kernels import attend
from tensorcse.dialects.aten import calls, layouts
from tensorcse.exporters.fx import export_graph
from tensorcse.importers.fx import import_graph
from tensorcse.ir.sample import Sample
from tensorcse.plan.moves import apply_region
from tensorcse.plan.problem import Problem
from tensorcse.plan.state import State
from tensorcse.targets.torch.eager.runtime import EagerRuntime
from tests.support.aten_regions import HEADS, MASK, claimed_axes, grouped_product, scaled_product
from tests.support.regions import around, in_pieces
from tests.support.torch_harness import Wrapped

pytestmark = pytest.mark.usefixtures("cuda_kernels")
aten = torch.ops.aten
FLOAT8 = torch.float8_e4m3fn


class Checked(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert not list(faults(func.__name__.partition(".")[0], args))
        return func(*args, **(kwargs or {}))


def imported(function, *inputs):
    graph = make_fx(Wrapped(function), tracing_mode="fake")(*inputs)
    graph.graph.eliminate_dead_code()
    return import_graph(graph, "eager")


def forms_around(function, inputs, operator):
    """The function with the operator in a region, for each way to cut its first operand."""
    module = imported(function, *inputs)
    runtime = EagerRuntime(module, sample := Sample({}))
    start = State.initial(Problem(module.main, runtime, sample))
    call = next(b for b in module.main.bindings if calls.operator_name(b).endswith(operator))
    seed = call.operands[0]
    for axis in range(len(seed.type.shape)):
        if found := next((r for r in around(start, seed, axis) if call in r.members), None):
            module.main = runtime.lower(apply_region(start.copy(), in_pieces(found, 3)).planned())
            yield axis, export_graph(module)


def attention_gradients(kernel):
    """The output and the logsumexp come from outside the region, as saved values do."""
    factors = torch.randn(4, 3, 7, 4, 8).transpose(2, 3).unbind()
    name, state = f"_scaled_dot_product_{kernel}_attention", torch.zeros(2, dtype=torch.int64)
    bias = {"flash": (), "cudnn": (torch.randn(MASK), True), "efficient": (None, True)}[kernel]
    out, logsumexp, *_ = getattr(aten, name)(*factors[1:], *bias)

    def function(gradient, query, key, value, out, logsumexp, state, bias=None):
        rest = {
            "flash": (out, logsumexp, None, None, 7, 7, 0.0, False, state, state),
            "cudnn": (out, logsumexp, state, state, bias, None, None, 7, 7, 0.0, False),
            "efficient": (None, out, logsumexp, state, state, 0.0, [True] * 3 + [False]),
        }
        return getattr(aten, f"{name}_backward")(gradient * 2, query, key, value, *rest[kernel])[:3]

    inputs = *factors, out, logsumexp, state, *bias[: kernel == "cudnn"]
    return function, inputs, "attention_backward", [0, 1]


def layer_norm_gradients():
    def function(gradient, x, mean, rstd, weight):
        rest = mean, rstd, weight, weight, [True] * 3
        return aten.native_layer_norm_backward(gradient * 2, x, [7], *rest)

    shapes = (5, 6, 7), (5, 6, 7), (5, 6, 1), (5, 6, 1), (7,)
    return function, [*map(torch.randn, shapes)], "norm_backward", [0, 1]


def rms_norm_gradients():
    def function(gradient, x, rstd, weight):
        return aten._fused_rms_norm_backward(gradient * 2, x, [7], rstd, weight, [True] * 2)

    shapes = (5, 6, 7), (5, 6, 7), (5, 6, 1), (7,)
    return function, [*map(torch.randn, shapes)], "norm_backward", [0, 1]


def float8_product(*bias):
    """Its depth is cut too, unless a bias would be added for each piece."""
    shapes = (21, 80), (32, 80), (21, 1), (1, 32), *bias
    return scaled_product, [*map(torch.randn, shapes)], "_scaled_mm", [0] if bias else [0, 1]


def experts():
    function = partial(grouped_product, ends=(3, 3, 14, 22))
    return function, [torch.randn(22, 8), torch.randn(4, 8, 16)], "_grouped_mm", [0]


def expert_gradients():
    def function(gradient, x):
        return grouped_product(gradient.T, x, (3, 3, 14, 22))

    return function, [torch.randn(22, 32), torch.randn(22, 8)], "_grouped_mm", [0, 1]


def expert_gradients_with_groups_innermost():
    function = partial(grouped_product, ends=(8, 8, 16, 24))
    return function, [torch.randn(32, 24), torch.randn(24, 8)], "_grouped_mm", [0]


def integer_product():
    def function(a, b):
        return torch._int_mm((9 * a).char(), (9 * b).char())

    return function, [torch.randn(20, 8), torch.randn(8, 24)], "_int_mm", [0]


def biased_attention():
    def function(query, key, bias):
        return attend("cudnn", query * 2, key, key, bias)

    return function, [*map(torch.randn, (HEADS, HEADS, MASK))], "cudnn_attention", [0, 1, 2]


CASES = {
    **{kind: partial(attention_gradients, kind) for kind in ("flash", "cudnn", "efficient")},
    "layer norm": layer_norm_gradients,
    "RMS norm": rms_norm_gradients,
    "float8": float8_product,
    "float8 with bias": partial(float8_product, (32,)),
    "experts": experts,
    "expert gradients": expert_gradients,
    "groups innermost": expert_gradients_with_groups_innermost,
    "int8": integer_product,
    "bias": biased_attention,
}


@pytest.mark.parametrize("name", CASES)
def test_pieces_are_right_and_a_gpu_would_take_them(name, monkeypatch):
    monkeypatch.setattr(layouts, "is_on_gpu", lambda type: True)
    function, inputs, operator, expected = CASES[name]()
    want, axes = function(*inputs), []
    for axis, form in forms_around(function, inputs, operator):
        axes.append(axis)
        with Checked():
            got = form(*inputs)
        torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-4)
    assert axes == expected


def test_a_layer_norms_statistics_get_no_gaps_on_the_cpu():
    function, inputs, operator, _ = layer_norm_gradients()
    forms = dict(forms_around(function, inputs, operator))
    torch.testing.assert_close(forms[1](*inputs), function(*inputs))


def last_call(function, *shapes):
    module = imported(function, *(torch.empty(shape, device="meta") for shape in shapes))
    return module.dialect, module.main.bindings[-1]


@pytest.mark.parametrize(("queries", "multiple"), [(64, 32), (40, None)])
def test_a_padded_logsumexp_is_cut_only_at_its_padding(queries, multiple):
    def function(query, key):
        return aten._scaled_dot_product_efficient_attention(query, key, key, None, True)[:2]

    dialect, call = last_call(function, (2, 2, queries, 8), (2, 2, 7, 8))
    follows = dialect.follows(call, 2)
    assert (follows and follows[0].multiple) == multiple


def test_attention_whose_random_state_is_taken_is_not_cut():
    def function(x):
        out, *_, state, _, _ = aten._scaled_dot_product_flash_attention(x, x, x)
        return out, state

    dialect, call = last_call(function, (2, 2, 2, 8))
    assert not any(dialect.follows(call, axis) for axis in range(4))


@pytest.mark.parametrize(
    ("scales", "axes"),
    [
        (((), ()), [0, 1]),
        (((256, 1), (1, 256)), [0, 1]),
        (((256, 2), (2, 2)), []),
        (((256, 2), (2, 256)), []),
    ],
)
def test_a_product_with_scales_for_blocks_is_not_cut(scales, axes):
    inputs = (torch.empty(shape, device="meta") for shape in ((256, 256), (256, 256), *scales))
    assert claimed_axes(scaled_product, *inputs) == axes


def test_the_second_form_of_a_scaled_product_is_cut_like_the_first():
    def function(a, b, rows, columns):
        scales = [rows], [1], [0], [columns], [1], [0]
        return aten._scaled_mm_v2(a.to(FLOAT8), b.to(FLOAT8).T, *scales, None, torch.bfloat16)

    dialect, call = last_call(function, (21, 32), (64, 32), (21, 1), (1, 64))
    followed = [[f and f.axis for f in dialect.follows(call, axis)] for axis in (0, 1)]
    assert followed == [[0, None, 0, None], [None, 1, None, 1]]


@pytest.mark.parametrize(
    ("function", "shapes", "flops"),
    [
        (scaled_product, [(5, 32), (16, 32), (), ()], 2 * 5 * 32 * 16),
        (partial(grouped_product, ends=(2, 5)), [(5, 32), (2, 32, 16)], 2 * 5 * 32 * 16),
        (partial(grouped_product, ends=(8, 32)), [(8, 32), (32, 16)], 2 * 8 * 32 * 16),
        (grouped_product, [(3, 8, 32), (3, 32, 16)], 3 * 2 * 8 * 32 * 16),
        (
            lambda x, w, s: aten._weight_int4pack_mm(x, w.int(), 32, s),
            [(5, 128), (2, 1, 32, 4), (4, 16, 2)],
            2 * 5 * 128 * 16,
        ),
        (lambda x: aten._fused_rms_norm(x, [7], None, 1e-5)[0], [(5, 7)], 4 * 5 * 7),
    ],
)
def test_arithmetic_is_counted(function, shapes, flops):
    module = imported(function, *map(torch.empty, shapes))
    assert sum(module.dialect.flops(b, Sample({}).shape) for b in module.main.bindings) == flops
