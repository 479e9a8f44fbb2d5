"""Every axis fact, mechanically: computed in pieces equals computed whole, at any length."""

import numpy as np
import onnx
import pytest

from tensorcse.dialects.onnx import axes, operators
from tensorcse.driver.onnx.program import OnnxProgram
from tensorcse.importers.onnx import import_onnx
from tensorcse.onnx_files import reading, writing
from tensorcse.plan.moves import apply_region
from tensorcse.plan.state import State
from tests.support.onnx_runs import parse, run
from tests.support.regions import in_pieces, upstream

CONSTANTS = {
    "w": np.linspace(-1, 1, 24, dtype="f").reshape(4, 6),
    "kernel": np.linspace(-1, 1, 48, dtype="f").reshape(4, 4, 3),
    "wide": np.linspace(-1, 1, 112, dtype="f").reshape(4, 4, 7),
    "point": np.linspace(-1, 1, 16, dtype="f").reshape(4, 4, 1),
    "four": np.float32([1, 2, 3, 4]),
    "double": np.float32([1, 1, 2]),
    "half": np.float32(0.5),
    "rows": np.int64([[0, 1], [1, 0]]),
    "pads": np.int64([0, 0, 2, 0, 0, 1]),
    "far": np.int64([0, 0, 7, 0, 0, 7]),
    **{name: np.int64([n]) for name, n in {"zero": 0, "one": 1, "two": 2, "any": -1}.items()},
    "axis": np.int64(1),
    "twice": np.int64([1, 2, 1]),
    "heads": np.int64([0, 0, 2, 2]),
    "flat": np.int64([-1, 4]),
}
T = "t = Transpose<perm = [0, 2, 1]>(x)"  # x is [B, N, 4], so t is [B, 4, N]
SHAPE = "s = Shape(x)"
PROGRAMS = [
    "y = Erf(x)",
    "y = Sub(x, four)",
    "c = Less(x, half) y = Where(c, x, half)",
    "c = Cast<to = 11>(x) y = Clip(c)",
    "c = IsNaN(x) d = IsInf(x) e = Or(c, d) y = Cast<to = 1>(e)",
    "y = LayerNormalization(x, four, four)",
    "y = Softmax(x)",
    "y = LogSoftmax<axis = 1>(x)",
    "y = LpNormalization(x)",
    "a, b = Split<axis = 2, num_outputs = 2>(x) y = Mul(a, b)",
    "y, i = TopK(x, two)",
    "y = CumSum(x, axis)",
    "y = Trilu(x)",
    "y = ReduceMean(x, any)",
    "y = ReduceMax<keepdims = 0>(x, zero)",
    "i = ArgMax<axis = 2>(x) y = GatherElements<axis = 2>(x, i)",
    "y = MatMul(x, w)",
    f"{T} a = MatMul(x, t) p = Softmax(a) y = MatMul(p, x)",
    f"{T} y = MatMul(x, t)",
    'y = Einsum<equation = "bnd,bmd->bnm">(x, x)',
    f"{SHAPE} f = Reshape(x, flat) g = Gemm(f, w) h = Gemm<transB = 1>(g, w) y = Reshape(h, s)",
    "h = Reshape(x, heads) t = Transpose<perm = [0, 2, 1, 3]>(h) y = Softmax(t)",
    "f = Flatten<axis = 2>(x) y = Exp(f)",
    "u = Unsqueeze(x, two) e = Exp(u) y = Squeeze(e, two)",
    f"{SHAPE} m = ReduceMax(x, any) y = Expand(m, s)",
    f"{SHAPE} c = ConstantOfShape<value = float[1] {{2}}>(s) y = Concat<axis = 2>(c, x)",
    "y = Tile(x, twice)",
    "y = Slice(x, zero, two, any)",
    "y = Gather<axis = 2>(x, rows)",
    "i = ArgMax<axis = 2>(x) y = Gather(w, i)",
    f"{T} y = InstanceNormalization(t, four, four)",
    f"{T} y = BatchNormalization(t, four, four, four, four)",
    f"{T} y = GlobalMaxPool(t)",
    f'{T} y = Pad<mode = "edge">(t, pads)',
    f"{T} y = Pad(t, far)",
    f'{T} y = Pad<mode = "reflect">(t, far)',
    f"{T} y = Conv<pads = [7, 7]>(t, kernel)",
    f"{T} c = Conv<pads = [1, 1]>(t, kernel) y = Add(c, t)",
    f"{T} c = Conv<pads = [3, 3], strides = [2]>(t, wide) y = Conv<pads = [2, 0]>(c, kernel)",
    f"{T} c = Conv<pads = [2, 2], dilations = [2]>(t, kernel) y = Conv<strides = [3]>(c, point)",
    f"{T} p = Pad(t, pads) y = Conv(p, kernel)",
    f"{T} y = ConvTranspose<strides = [2], pads = [1, 1]>(t, wide)",
    f"{T} y = MaxPool<kernel_shape = [3], strides = [2], pads = [1, 1]>(t)",
    f"{T} y = AveragePool<kernel_shape = [3], pads = [1, 1]>(t)",
    f"{T} y = AveragePool<kernel_shape = [2], strides = [2], ceil_mode = 1>(t)",
    f'{T} y = Resize(t, "", double)',
    f"""{T} c = Conv<pads = [1, 1], strides = [2]>(t, kernel)
        y = Resize<mode = "linear">(c, "", double)""",
]
CRASH_WHEN_EMPTY = ("BatchNormalization", "Einsum", "GlobalMaxPool", "InstanceNormalization")
SAMPLE = (4, 48, 4)
OTHER_SHAPES = [SAMPLE, (1, 1, 4), (3, 5, 4), (5, 37, 4), (2, 101, 4), (0, 7, 4), (2, 0, 4)]


def chunked_variants(model):
    """The whole program as one region, along each axis that allows it."""
    problem = OnnxProgram(import_onnx(reading.from_proto(model))).problem({"x": SAMPLE})
    (output,) = problem.function.results
    for axis, length in enumerate(problem.sample.shape(output)):
        for region in upstream(start := State.initial(problem), output, axis)[-1:]:
            for count in (3, length):
                state = apply_region(start.copy(), in_pieces(region, count))
                yield writing.to_proto(problem.export(state))


def assert_same_at_every_shape(model, variants):
    assert variants
    for shape in OTHER_SHAPES:
        if 0 in shape and any(node.op_type in CRASH_WHEN_EMPTY for node in model.graph.node):
            continue
        x = np.random.default_rng(0).normal(size=shape).astype("f")
        try:
            (want,) = run(model, x=x)
        except Exception:  # the original refuses this shape
            continue
        for variant in variants:
            np.testing.assert_allclose(run(variant, x=x)[0], want, 1e-5, 1e-5, strict=True)


def model_of(program, opset=18):
    model = parse(f"g (float[B,N,4] x) => (y) {{ {program} }}", opset)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in CONSTANTS.items())
    return onnx.shape_inference.infer_shapes(model)


@pytest.mark.parametrize("program", PROGRAMS)
def test_pieces_equal_the_whole(program):
    model = model_of(program)
    variants = list(chunked_variants(model))
    for variant in variants:
        onnx.checker.check_model(variant, full_check=True)
    assert_same_at_every_shape(model, variants)


@pytest.mark.parametrize("opset", [11, 12, 13])
def test_opsets_whose_loops_carry_no_sequence(opset):
    model = model_of(f"{T} a = MatMul(x, t) p = Softmax<axis = 2>(a) y = MatMul(p, x)", opset)
    assert_same_at_every_shape(model, list(chunked_variants(model)))


def test_a_size_argument_that_depends_on_data():
    model = model_of(
        """i = NonZero(x) f = Cast<to = 1>(i) k = ReduceMax<keepdims = 0>(f, zero)
        u = Unsqueeze(k, one) m = ReduceMax(x, zero) r = ReduceMax<keepdims = 0>(m, two)
        a = Mul(u, r) found = Shape(k) columns = Shape<start = 1, end = 2>(x)
        count = Mul(found, columns) tall = Concat<axis = 0>(count, one)
        filled = ConstantOfShape(tall) line = Flatten<axis = 2>(a)
        both = Concat<axis = 1>(line, filled) p = ReduceMax(both, one)
        s = Concat<axis = 0>(found, columns)
        b = Reshape<allowzero = 1>(p, s) y = Add(b, r)"""
    )
    assert_same_at_every_shape(model, list(chunked_variants(model)))


def test_every_rule_is_tried():
    tried = {rule for op, rule in axes.RULES.items() if any(f"= {op}" in p for p in PROGRAMS)}
    assert tried == set(axes.RULES.values())
    assert not operators.RANDOM & axes.RULES.keys()
