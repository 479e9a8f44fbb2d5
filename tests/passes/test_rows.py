"""Rows that repeat or that nobody reads, in ONNX models."""

import json
import math

import numpy as np
import pytest
from onnx import numpy_helper

import tensorcse
from tensorcse.driver.onnx import job
from tensorcse.ir import sizes
from tensorcse.ir.rows import Place, Range, range_of
from tests.support.onnx_runs import ops, parse, run

WIDTH = 256
B, N = sizes.symbol("b", low=1), sizes.symbol("n", low=1)


def model_of(body, inputs=f"float[b, n, {WIDTH}] x", outputs="y", opset=18):
    """With the weights w and v, and some short vectors of integers."""
    declared = ", ".join(f"float[] {name}" for name in outputs.split())
    model = parse(f"g ({inputs}) => ({declared}) {{ {body} }}", opset)
    rng = np.random.default_rng(0)
    arrays = {name: rng.standard_normal((WIDTH, WIDTH), np.float32) / 16 for name in "wv"}
    arrays |= {"first": np.int64(0), "last": np.int64(-1), "fifth": np.int64(4)}
    arrays |= {"zero": [0], "one": [1], "two": [2], "end": [2**62], "thrice": [3, 1, 1]}
    for name, array in arrays.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    return model


def removed(model, *shapes, **feeds):
    """The share of the arithmetic that went, once the result is seen to be the same."""
    result, report = tensorcse.optimize(model)
    for shape in shapes or [(2, 9)]:
        x = np.random.default_rng(1).standard_normal((*shape, WIDTH), np.float32)
        for got, want in zip(run(result, x=x, **feeds), run(model, x=x, **feeds), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4, strict=True)
    return sum(each.share for each in report.removed_rows)


def test_rows_are_found_again_after_a_reshape():
    tokens = Place(1, N).after_reshape((B, N, 64), (B * N, 64))
    assert tokens == Place(0, N, outer=B)
    assert tokens.after_reshape((B * N, 64), (B, N * 4, 16)) == Place(1, N, inner=4)
    assert Place(0, B * N).after_reshape((B * N, 64), (B, N, 64)) == Place(0, B * N, width=2)
    assert Place(1, 6).after_reshape((4, 6), (3, 8)) is None


def test_a_position_counts_from_the_end_only_where_it_cannot_be_negative():
    assert range_of(N - 1, N, N) == Range(-1, None)
    assert range_of(N - 3, N, N) is None
    assert range_of(0, B, N) is None


HIDDEN = "a = MatMul(x, w) r = Relu(a) h = MatMul(r, v) "


@pytest.mark.parametrize("opset", [11, 13, 18])
@pytest.mark.parametrize(
    "pick",
    ["Gather<axis=1>(h, first)", "Gather<axis=1>(h, last)", "Slice(h, zero, two, one)"],
)
def test_a_pick_moves_up(pick, opset):
    model = model_of(f"{HIDDEN} y = {pick}", opset=opset)
    assert removed(model, (2, 9), (1, 1), (0, 3)) > 0.99


def test_an_index_out_of_range_is_still_refused():
    model = model_of(HIDDEN + "y = Gather<axis=1>(h, fifth)")
    assert removed(model, (2, 5)) > 0.98
    with pytest.raises(Exception, match="out of data bounds"):
        run(tensorcse.optimize(model)[0], x=np.zeros((2, 4, WIDTH), np.float32))


def test_a_slice_past_the_end_is_still_empty():
    model = model_of(HIDDEN + "y = Slice(h, one, two, one)")
    assert removed(model, (2, 9), (2, 1), (2, 0)) > 0.99


def test_an_index_that_is_computed_at_run_time():
    model = model_of(HIDDEN + "y = Gather<axis=1>(h, i)", f"float[b, n, {WIDTH}] x, int64 i")
    assert min(removed(model, i=np.array(i)) for i in (0, 5, -2)) > 0.99


def test_indices_that_may_outnumber_the_rows_stay():
    model = model_of(HIDDEN + "y = Gather<axis=1>(h, i)", f"float[b, n, {WIDTH}] x, int64[k] i")
    assert removed(model, i=np.array([1, 1])) == 0


def test_it_stops_where_the_whole_is_read():
    model = model_of(HIDDEN + "y = Gather<axis=1>(h, first) z = Neg(r)", outputs="y z")
    assert removed(model) == pytest.approx(0.5, abs=0.01)


def test_it_stops_at_a_random_draw():
    body = "a = MatMul(x, w) r = RandomUniformLike<seed=1.0>(a) s = Mul(a, r) h = MatMul(s, v)"
    model = model_of(body + " y = Gather<axis=1>(h, first)")
    assert removed(model) == pytest.approx(0.5, abs=0.01)


def test_a_reader_of_the_shape_is_no_obstacle():
    body = "g = Gather<axis=1>(h, first) s = Shape(h) t = Cast<to=1>(s) m = ReduceSum(t)"
    assert removed(model_of(f"{HIDDEN} {body} y = Mul(g, m)"), (2, 9), (3, 1)) > 0.99


@pytest.mark.parametrize("pick", ["Gather<axis=1>(h, first)", "Gather<axis=1>(h, last)"])
def test_an_operand_that_may_be_stretched(pick):
    inputs = f"float[b, n, {WIDTH}] x, float[b, m, {WIDTH}] z"
    model = model_of(f"a = MatMul(x, w) s = Add(a, z) h = MatMul(s, v) y = {pick}", inputs)
    z = np.random.default_rng(2).standard_normal((2, 9, WIDTH), np.float32)
    assert removed(model, (2, 9), (2, 1), z=z) > 0.99
    assert removed(model, (2, 9), z=z[:, :1]) > 0.99


@pytest.mark.parametrize("copies", ["Tile(x, thrice)", "Concat<axis=0>(x, x, x)"])
def test_copies_are_made_last(copies):
    model = model_of(f"c = {copies} a = MatMul(c, w) r = Relu(a) y = MatMul(r, v)")
    assert removed(model, (2, 9), (0, 3), (1, 0)) == pytest.approx(2 / 3)


def test_as_many_copies_as_another_input_has_rows():
    body = """n = Shape<end=1>(z) ones = Concat<axis=0>(one, one) to = Concat<axis=0>(n, ones)
        c = Expand(x, to) a = MatMul(c, w) s = Add(a, z) y = MatMul(s, v)"""
    model = model_of(body, f"float[1, n, {WIDTH}] x, float[k, 1, {WIDTH}] z")
    for count in (3, 1):
        z = np.random.default_rng(2).standard_normal((count, 1, WIDTH), np.float32)
        assert removed(model, (1, 9), z=z) == pytest.approx(7 / 16)


def test_the_counts_of_an_exported_repeat_interleave_are_known():
    body = """n = Shape<end=1>(z) both = Concat<axis=0>(one, n) three = Constant<value_int=3>()
        hot = OneHot(zero, three, both) counts = Squeeze(hot, zero) c = Tile(x, counts)
        y = MatMul(c, w)"""
    model = model_of(body, f"float[1, n, {WIDTH}] x, float[k] z")
    assert removed(model, (1, 9), z=np.zeros(3, np.float32)) == pytest.approx(7 / 8)


def test_a_move_that_costs_more_than_it_saves_is_not_made():
    inputs = f"float[8, 512, {WIDTH}] x, float[8, 512, {WIDTH}] z"
    model = model_of("h = Add(x, z) y = Slice(h, one, end, one)", inputs)
    assert ops(tensorcse.optimize(model)[0]) == ["Add", "Slice"]


def test_quantized_kernels_keep_their_rows():
    body = """scale = Constant<value_float=0.1>() q = QuantizeLinear(x, scale)
        d = DequantizeLinear(q, scale) h = MatMul(d, w) y = Gather<axis=1>(h, first)"""
    assert removed(model_of(body)) == 0


def test_the_report_says_how_much_went_and_where():
    model = model_of(HIDDEN + "y = Gather<axis=1>(h, first)")
    _, report = tensorcse.optimize(model, input_shapes={"x": (2, 100, WIDTH)})
    (rows,) = report.removed_rows
    assert (rows.kind, rows.first, rows.last, rows.operators) == ("unread", "a", "h", 3)
    assert rows.flops == 2 * 99 * 2 * 2 * WIDTH * WIDTH
    assert "99.0% in unread rows: 3 operators, from a to h" in str(report)


def test_a_plan_of_version_1_still_names_all_rows(tmp_path, monkeypatch):
    body = """t = Transpose<perm=[0, 2, 1]>(x) s = MatMul(x, t) p = Softmax(s) h = MatMul(p, x)
        y = Gather<axis=1>(h, first)"""
    model, path = model_of(body), tmp_path / "plan.json"
    with monkeypatch.context() as patch:
        patch.setattr("tensorcse.passes.rows._WORTH_A_ROUND", math.inf)
        sized = {"input_shapes": {"x": (1, 2048, WIDTH)}, "memory_budget": "50%"}
        planned, _ = tensorcse.optimize(model, **sized, save_plan=path)
    plan = json.loads(path.read_text()) | {"version": 1}
    del plan["removes_rows"]
    path.write_text(json.dumps(plan))
    assert "Loop" in ops(planned) and tensorcse.optimize(model, plan=path)[0] == planned


def test_rows_stay_where_the_result_would_need_more_memory(monkeypatch):
    def harmless(runtime, *rest):
        has_rows = all(binding.op != "Slice" for binding in runtime.module.main.bindings)
        return judge(runtime, *rest) if has_rows else None

    judge = job.harmless
    monkeypatch.setattr(job, "harmless", harmless)
    model = model_of(HIDDEN + "k = MatMul(r, v) s = Add(h, k) y = Gather<axis=1>(s, first)")
    _, report = tensorcse.optimize(model)
    assert report.merged == {"MatMul": 1} and not report.removed_rows
    assert "Wasted rows stay" in report.notes[0]
