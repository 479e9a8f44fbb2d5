"""Rewrites that spare copies and reshapes, against ONNX Runtime."""

from collections import Counter

import numpy as np
import pytest

from tests.support.onnx_runs import ops, optimized, parse, run


def same_results(model, *shape_sets):
    result = optimized(model)
    rng = np.random.default_rng(0)
    for shapes in shape_sets:
        names = [value.name for value in model.graph.input]
        feeds = {n: rng.normal(size=s).astype("f") for n, s in zip(names, shapes, strict=True)}
        for got, want in zip(run(result, **feeds), run(model, **feeds), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6, strict=True)
    assert optimized(result) == result
    return Counter(ops(result))


REGROUPED = """g (float[B,2,3,4] q, float[2,4,5] table) => (float[B,2,3,5] y{extra})
    <int64[3] merged = {{-1, 3, 4}}, int64[4] split = {{-1, 2, 3, 5}}, int64[2] ones = {{1, 1}}> {{
    flat = Reshape(q, merged)
    batch = Shape<end = 1>(q)
    repeats = Concat<axis = 0>(batch, ones)
    tiled = Tile(table, repeats)
    scores = MatMul(flat, tiled)
    weights = Softmax<axis = {axis}>(scores)
    y = Reshape(weights, split)
}}"""


def test_products_run_on_the_grouping_they_start_with():
    model = parse(REGROUPED.format(axis=2, extra=""))
    left = same_results(model, [(1, 2, 3, 4), (2, 4, 5)], [(3, 2, 3, 4), (2, 4, 5)])
    assert left == {"MatMul": 1, "Softmax": 1}


@pytest.mark.parametrize(("axis", "extra"), [(0, ""), (2, ", float[?,3,5] weights")])
def test_a_grouping_that_matters_stays(axis, extra):
    model = parse(REGROUPED.format(axis=axis, extra=extra))
    assert same_results(model, [(3, 2, 3, 4), (2, 4, 5)])["Reshape"] == 2


@pytest.mark.parametrize(("middle", "splits"), [(2, 1), (3, 0)])
@pytest.mark.parametrize("opset", [11, 18])
def test_slices_that_share_out_an_axis_are_one_split(middle, splits, opset):
    text = f"""g (float[N,6] x) => (float[N,2] p, float[N,?] q) <int64[1] zero = {{0}},
        int64[1] two = {{2}}, int64[1] middle = {{{middle}}}, int64[1] end = {{99}},
        int64[1] last = {{-1}}> {{
        q = Slice(x, middle, end, last)
        p = Slice(x, zero, two, last)
    }}"""
    assert same_results(parse(text, opset), [(3, 6)], [(0, 6)])["Split"] == splits


@pytest.mark.parametrize(("value", "pads"), [("0.0", 0), ("1.0", 1)])
def test_zero_padding_moves_into_the_convolution(value, pads):
    text = f"""g (float[1,2,7] x, float[3,2,3] w) => (float[1,3,?] y)
        <int64[6] widths = {{0, 0, 2, 0, 0, 1}}, float value = {{{value}}}> {{
        padded = Pad(x, widths, value)
        y = Conv<pads = [1, 0], strides = [2]>(padded, w)
    }}"""
    assert same_results(parse(text), [(1, 2, 7), (3, 2, 3)])["Pad"] == pads


@pytest.mark.parametrize(("other", "expands"), [("x", 0), ("row", 1)])
def test_an_expand_goes_where_its_user_broadcasts(other, expands):
    text = f"""g (float[N,3] x, float[3] row) => (float[N,3] y) {{
        shape = Shape(x)
        wide = Expand(row, shape)
        y = Sub(wide, {other})
    }}"""
    assert same_results(parse(text), [(4, 3), (3,)], [(0, 3), (3,)])["Expand"] == expands


def test_an_expand_to_a_size_that_is_proven_zero():
    text = """g (float[N,1] x, float[M] other) => (float[N,?] y) <int64[1] zero = {0}> {
        nothing = Slice(other, zero, zero)
        size = Shape(nothing)
        wide = Expand(x, size)
        y = Neg(wide)
    }"""
    assert "Shape" not in same_results(parse(text), [(3, 1), (5,)])


def test_unused_pooling_indices_stay_since_they_decide_about_nan():
    text = """g (float[1,1,2] x) => (float[1,1,1] y) {
        y, unused = MaxPool<kernel_shape = [2]>(x)
    }"""
    x = np.float32([[[np.nan, 1]]])
    np.testing.assert_array_equal(run(optimized(parse(text)), x=x), run(parse(text), x=x))
