"""Every axis that an operator claims to pass through is cut, and must give the whole's result."""

from functools import partial

import pytest
import torch
import torch._inductor.inductor_prims
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from models.attention_kernels import attend
from tensorcse.dialects.aten import axes, tables
from tensorcse.dialects.aten.fake_values import leaves
from tensorcse.importers.fx import import_graph
from tests.support.aten_regions import (
    FEW_HEADS,
    HEADS,
    MASK,
    chunked_forms,
    claimed_axes,
    grouped_product,
    scaled_product,
)
from tests.support.torch_harness import Wrapped

aten, prims = torch.ops.aten, torch.ops.prims
CUBE, LINE, IMAGE, VOLUME = (5, 6, 7), (3, 4, 41), (3, 4, 25, 22), (3, 2, 13, 12, 14)
SPATIAL = {1: LINE, 2: IMAGE, 3: VOLUME}
NO_KERNEL_HERE = tables.names(
    "aten", "_scaled_mm_v2 _weight_int4pack_mm _weight_int4pack_mm_with_scales_and_zeros"
)


def call(name, *rest, **keywords):
    return lambda *tensors: getattr(aten, name)(*tensors, *rest, **keywords)


def first(function):
    return lambda *tensors: function(*tensors)[0]


def index(x, count):
    return (x.abs() * 100).long() % count


def cases():
    """A function and the shapes of its inputs."""
    for name in ("add", "atan2", "maximum", "gt"):
        yield call(name), CUBE, (6, 1)
    for name in ("gelu", "silu", "hardswish", "ones_like", "detach", "softplus"):
        yield call(name), CUBE
    yield lambda x, y: torch.where(x > 0, y, x).masked_fill(y > 0, 1).double(), CUBE, (5, 1, 7)
    for name in ("zeros", "ones"):
        yield lambda x, name=name: x + getattr(torch, name)(CUBE), CUBE
        yield lambda x, name=name: x + getattr(x, f"new_{name}")(CUBE), CUBE
    yield lambda x: x + torch.full(CUBE, 2.0) + x.new_full(CUBE, 3.0), CUBE
    yield call("expand", (4, 5, -1, 7)), (1, 6, 7)
    for name in ("view", "reshape", "_unsafe_view"):
        for shape in ((30, 7), (5, 2, 3, 7), (5, -1), (6, 5, 7)):
            yield call(name, shape), CUBE
    yield lambda x: (x.reshape(30, 7) + 1).reshape(CUBE), CUBE
    yield call("flatten", 1), CUBE
    yield call("permute", (2, 0, -2)), CUBE
    yield call("transpose", -1, 0), CUBE
    yield call("t"), (5, 6)
    yield call("unsqueeze", -2), CUBE
    yield call("squeeze", 1), (5, 1, 7)
    yield call("squeeze", (1, 2)), (5, 1, 7, 4)
    yield call("select", 1, 2), CUBE
    yield first(call("unbind", 1)), CUBE
    yield lambda x, y: torch.stack([x, y], 1), CUBE, CUBE
    yield lambda x, y: torch.cat([x, y], 1), CUBE, (5, 2, 7)
    for name in sorted(each.removeprefix("aten.") for each in tables.REDUCTIONS):
        for keepdim in (False, True):
            dim = 1 if name in ("max", "min", "prod", "argmax", "argmin") else [1]
            reduce = call(name, dim=dim, keepdim=keepdim)
            yield first(reduce) if name in ("max", "min", "std_mean", "var_mean") else reduce, CUBE
    for name in ("softmax", "log_softmax", "_safe_softmax", "cumsum", "cumprod", "logcumsumexp"):
        yield call(name, 1), CUBE
    for name in ("_softmax", "_log_softmax"):
        yield call(name, -1, False), CUBE
    yield call("glu", 1), CUBE
    yield call("flip", [0]), CUBE
    yield call("narrow", 1, 2, 3), CUBE
    yield call("slice", 1, 1, 5, 2), CUBE
    yield call("slice", 1, 0, 2**63 - 1), CUBE
    for name, parts in (("chunk", 2), ("split", 3), ("split_with_sizes", [3, 3])):
        yield lambda x, split=call(name, parts, 1): torch.mul(*split(x)), CUBE  # noqa: B008
    yield call("tril"), CUBE
    yield call("triu", 1), CUBE
    yield lambda x, w: functional.layer_norm(x, (7,), w, w), CUBE, (7,)
    yield lambda x, w: functional.rms_norm(x, (7,), w), CUBE, (7,)
    yield first(call("_fused_rms_norm", [7], None, 1e-5)), CUBE
    yield first(call("native_layer_norm", [6, 7], None, None, 1e-5)), CUBE
    yield lambda x, s: functional.batch_norm(x, s, s.abs()), IMAGE, (4,)
    yield lambda x, s: aten.native_batch_norm(x, s, s, s, s.abs(), False, 0.1, 0.1)[0], IMAGE, (4,)
    yield (
        lambda x, s: aten._native_batch_norm_legit_no_training(x, s, s, s, s.abs(), 0, 1)[0],
        IMAGE,
        (4,),
    )
    yield call("group_norm", 2), IMAGE
    yield first(call("native_group_norm", None, None, 6, 4, 15, 2, 1e-5)), (6, 4, 3, 5)
    yield lambda a, b: aten._int_mm((9 * a).char(), (9 * b).char()), (5, 6), (6, 7)
    yield call("mm"), (5, 6), (6, 7)
    yield call("addmm"), (7,), (5, 6), (6, 7)
    yield call("bmm"), CUBE, (5, 7, 7)
    yield call("baddbmm"), (6, 1), CUBE, (5, 7, 4)
    yield call("matmul"), (4, 1, 6, 7), (5, 7, 6)
    yield call("matmul"), CUBE, (7, 7)
    yield call("linear"), CUBE, (7, 7), (7,)
    yield lambda x: x @ x.T, (6, 6)
    public = functional.scaled_dot_product_attention
    yield public, HEADS, HEADS, HEADS, MASK
    yield lambda q, k: public(q, k, k, is_causal=True), HEADS, HEADS
    yield lambda q, k: public(q, k, k, enable_gqa=True), HEADS, FEW_HEADS
    for causal in (False, True):
        flash = call("_scaled_dot_product_flash_attention_for_cpu", 0.0, causal)
        yield first(flash), HEADS, HEADS, HEADS
    yield lambda w, x: functional.embedding(index(x, 9), w), (9, 4), (5, 6)
    yield lambda x, i: x.gather(1, index(i, 6)), CUBE, (5, 8, 4)
    yield lambda x, i: x.index_select(1, index(i, 6)), CUBE, (9,)
    yield lambda x, i, j: x[:, index(i, 4), index(j, 7)], HEADS, (5, 1), (6,)
    yield lambda x, i: aten._unsafe_index(x, [None, index(i, 6)]), CUBE, (4, 5)
    yield call("constant_pad_nd", (1, 2, 0, 3), 5.0), IMAGE
    yield lambda x: functional.pad(x, (2, 1)), IMAGE
    for count, shape in SPATIAL.items():
        weight = (4, shape[1], *[3] * count)
        for stride, padding, dilation in ((1, 1, 1), (2, 2, 2), (3, 0, 1)):
            options = [stride] * count, [padding] * count, [dilation] * count
            yield call(f"conv{count}d", None, *options), shape, weight
        for ceil_mode in (False, True):
            options = [3] * count, [2] * count, [1] * count
            yield call(f"avg_pool{count}d", *options, ceil_mode), shape
            yield call(f"max_pool{count}d", *options, ceil_mode=ceil_mode), shape
        yield first(call(f"max_pool{count}d_with_indices", [2] * count)), shape
    for stride, padding, extra in ((2, 1, 1), (2, 0, 0), (3, 2, 0), (1, 1, 0)):
        yield call("convolution", None, [stride], [padding], [1], True, [extra], 1), LINE, (4, 2, 4)
    yield call("convolution", None, [2, 1], [1, 0], [1, 1], False, [0, 0], 4), IMAGE, (4, 1, 3, 3)
    yield (
        lambda x: prims._low_memory_max_pool_with_offsets(x, [3, 3], [2, 2], [1, 1], [1, 1], False)[
            0
        ],
        IMAGE,
    )
    yield call("adaptive_avg_pool2d", (3, 3)), IMAGE
    yield call("_adaptive_avg_pool2d", (3, 3)), IMAGE
    for name in tables.UPSAMPLING:
        count, corners = int(name[-2]), [] if "nearest" in name else [False]
        upsample = call(name.removeprefix("aten."), None, *corners, [2.0] * count)
        yield upsample, SPATIAL[count]
    # The kernel for small images ignores a factor that rounds to the same or the double size.
    for factor in (1.02, 2.03):
        upsample = call("upsample_nearest2d", None, [2.0, factor])
        yield upsample, (1, 2, 100, 25)
        yield lambda x, upsample=upsample: upsample(x.permute(0, 3, 1, 2)), (1, 100, 25, 4)
    yield down_and_up, (1, 2, 64), (2, 2, 3)
    yield from gradient_cases()
    yield from cuda_attention_cases()
    yield from product_cases()


def gradient_cases():
    for name in ("_softmax_backward_data", "_log_softmax_backward_data"):
        yield call(name, 1, torch.float32), CUBE, CUBE
    for reduction, shape in ((0, (9,)), (1, ())):

        def loss_gradient(gradient, x, target, reduction=reduction):
            total = x.new_ones(())
            return aten.nll_loss_backward(gradient, x, index(target, 4), None, reduction, 2, total)

        yield loss_gradient, shape, (9, 4), (9,)
    yield lambda x, i: x.scatter(1, index(i, 6), -1.0), CUBE, (5, 1, 7)
    yield lambda x, i, y: x.scatter_add(1, index(i, 6), y), CUBE, (5, 9, 4), (5, 9, 7)
    yield call("select_scatter", 1, 2), CUBE, (5, 7)
    yield call("slice_scatter", 1, 1, 5, 2), CUBE, (5, 2, 7)
    attention = call("_scaled_dot_product_flash_attention_for_cpu_backward", 0.0, True)
    yield first(attention), *[HEADS] * 5, HEADS[:3]


def cuda_attention_cases():
    """With 64 queries, efficient attention does not pad its logsumexp, but would for a piece."""
    long = (3, 4, 64, 8)
    for kernel in ("flash", "cudnn", "efficient"):
        yield partial(attend, kernel), long, HEADS, HEADS
        yield partial(attend, kernel, causal=True), HEADS, FEW_HEADS, FEW_HEADS
        yield partial(attend, kernel), HEADS, HEADS, HEADS, MASK
        yield partial(attention_gradients, kernel), HEADS, HEADS, HEADS


def attention_gradients(kernel, query, key, value):
    """Those of all three, as one tensor."""
    forward, backward = (
        getattr(aten, f"_scaled_dot_product_{kernel}_attention{end}") for end in ("", "_backward")
    )
    settings = () if kernel == "flash" else (None, True)
    out, logsumexp, *_ = forward(query, key, value, *settings, 0.0, True)
    factors, state = (out.cos(), query, key, value), query.new_zeros(2, dtype=torch.int64)
    lengths = None, None, query.shape[2], key.shape[2]
    rest = {
        "flash": (out, logsumexp, *lengths, 0.0, True, state, state),
        "cudnn": (out, logsumexp, state, state, None, *lengths, 0.0, True),
        "efficient": (None, out, logsumexp, state, state, 0.0, [True, True, True, False], True),
    }
    gradients = backward(*factors, *rest[kernel])
    return gradients[0] + 2 * gradients[1] + 3 * gradients[2]


def product_cases():
    yield scaled_product, (21, 32), (64, 32), (21, 1), (1, 64), (64,)
    yield scaled_product, (21, 32), (64, 32), (), ()
    yield partial(grouped_product, ends=(3, 3, 14, 21)), (21, 8), (4, 8, 32)
    yield partial(grouped_product, ends=(8, 8, 16, 32)), (4, 32, 8), (8, 32)
    yield partial(grouped_product, ends=(8, 8, 16, 24)), (32, 24), (24, 32)
    yield grouped_product, (4, 32, 8), (4, 8, 32)

    def int4(x, weight, scales):
        return aten._weight_int4pack_mm_for_cpu(x, index(weight, 256).byte(), 32, scales)

    def dynamic_int4(x, weight, scales):
        packed = aten._dyn_quant_pack_4bit_weight(
            index(weight, 256).byte(), scales, None, 32, 32, 16
        )
        return aten._dyn_quant_matmul_4bit(x, packed, 32, 32, 16)

    yield int4, (9, 32), (16, 16), (1, 16, 2)
    yield dynamic_int4, (9, 32), (16, 16), (16,)
    yield lambda x, w, s: aten._weight_int8pack_mm(x, (9 * w).char(), s), (9, 32), (16, 32), (16,)


def down_and_up(x, weight):
    """Half a coarse row of overlap needs a whole one."""
    coarse = functional.conv1d(x, weight, stride=2, padding=1)
    return functional.conv1d(functional.interpolate(coarse, scale_factor=2), weight, padding=1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("cuda_kernels")
def test_pieces_equal_the_whole_for_every_operator_with_a_rule():
    seen = set()
    for function, *shapes in cases():
        inputs = tuple(map(torch.randn, shapes))
        graph = make_fx(Wrapped(function), tracing_mode="fake", pre_dispatch=True)(*inputs)
        graph.graph.eliminate_dead_code()
        want = function(*inputs)
        for chunked, operators in chunked_forms(graph):
            seen |= operators
            message = lambda text, case=(operators, shapes): f"{case}: {text}"  # noqa: E731
            torch.testing.assert_close(chunked(*inputs), want, msg=message)
    assert axes._RULES.keys() - seen == NO_KERNEL_HERE


@pytest.mark.parametrize(("dropout", "claimed"), [(0.0, [0, 1]), (0.5, [])])
def test_gradient_of_attention_is_not_cut_if_it_draws_its_mask_again(dropout, claimed):
    def gradient(x, logsumexp, state):
        rest = logsumexp, None, None, 7, 7, dropout, False, state, state
        return aten._scaled_dot_product_flash_attention_backward(*[x] * 5, *rest)[0]

    inputs = (torch.empty(shape, device="meta") for shape in (HEADS, HEADS[:3], (2,)))
    assert claimed_axes(gradient, *inputs) == claimed


def test_attention_with_scales_for_each_head_is_not_cut():
    def attend(x, scale):
        return aten._scaled_dot_product_flash_attention.quantized(x, x, x, scale, scale, scale)[0]

    x, scale = (torch.empty(shape, device="meta") for shape in (HEADS, HEADS[:2]))
    assert claimed_axes(attend, x, scale) == []


def convolution_gradients(gradient, x, weight):
    settings = [4], [1, 1], [1, 1], [1, 1], False, [0, 0], 1, [True] * 3
    return aten.convolution_backward(gradient, x, weight, *settings)


def norm_gradients(gradient, x, mean, deviation, weight):
    return aten.native_layer_norm_backward(
        gradient, x, [7], mean, deviation, weight, weight, [True] * 3
    )


@pytest.mark.parametrize(
    ("function", "shapes", "ways"),
    [
        (call("mm"), [(5, 6), (6, 7)], 1),
        (call("bmm"), [CUBE, (5, 7, 4)], 1),
        (call("sum"), [CUBE], 3),
        (call("sum", (0, -1), True), [CUBE], 2),
        (convolution_gradients, [IMAGE, IMAGE, (4, 4, 3, 3)], 1),
        (norm_gradients, [CUBE, CUBE, (5, 6, 1), (5, 6, 1), (7,)], 2),
    ],
)
def test_pieces_add_up_to_the_whole_for_every_sum(function, shapes, ways):
    inputs, found = [torch.randn(shape).double() for shape in shapes], 0
    module = import_graph(make_fx(Wrapped(function), tracing_mode="fake")(*inputs), "eager")
    (binding,) = module.main.bindings
    for follows, summed, axis in module.dialect.sums(binding):
        cuts = {p: f for p, f in zip(binding.operands, follows, strict=True) if f}
        pieces = [
            x.tensor_split(2, cuts[p].axis) if p in cuts else (x, x)
            for p, x in zip(module.main.params, inputs, strict=True)
        ]
        halves = [
            leaves(function(*(x.contiguous() for x in own))) for own in zip(*pieces, strict=True)
        ]
        pairs = enumerate(zip(*halves, strict=True))
        joined = [sum(pair) if i in summed else torch.cat(pair, axis) for i, pair in pairs]
        torch.testing.assert_close(joined, leaves(function(*inputs)))
        found += 1
    assert found == ways
