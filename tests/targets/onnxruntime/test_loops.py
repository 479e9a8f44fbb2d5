"""Regions with several results and sums as ONNX loops, against ONNX Runtime."""

import json

import numpy as np
import onnx
import pytest

import tensorcse
from tensorcse.ir.constants import Const
from tensorcse.onnx_files import writing
from tensorcse.plan.moves import apply_region
from tensorcse.targets.onnxruntime.lowering.loops import RegionLoop
from tests.support.onnx_runs import parse, run
from tests.support.region_cases import CASES, heads, start_of
from tests.support.regions import around, in_pieces
from tests.support.small_models import model_of, weight


def lowered(model, x, seed="h"):
    state, values = start_of(model, x=x)
    state = apply_region(state, in_pieces(around(state, values[seed], 0)[-1], 5))
    result = writing.to_proto(state.problem.export(state))
    onnx.checker.check_model(result, full_check=True)
    return result


def assert_same(result, model, x, tolerance=1e-4):
    for got, want in zip(run(result, x=x), run(model, x=x), strict=True):
        np.testing.assert_allclose(got, want, tolerance, tolerance, strict=True)


@pytest.mark.parametrize("case", CASES)
def test_each_result_is_right_at_any_length(case):
    result = lowered(model := heads(CASES[case], 64), weight(50, 8))
    for rows in (50, 1, 9, 10, 11, 333):
        assert_same(result, model, weight(rows, 8))


@pytest.mark.parametrize("opset", [11, 12, 13])
@pytest.mark.parametrize(("name", "dtype"), [("float", "f4"), ("double", "f8"), ("int64", "i8")])
def test_other_opsets_and_types(opset, name, dtype):
    program = "h = Mul(x, x) y = Add(h, x) z = Sub(h, x) s = ReduceSum(h)"
    outputs = ", ".join(f"{name}[?, ?] {each}" for each in "yzs")
    model = parse(f"g ({name}[n, 8] x) => ({outputs}) {{ {program} }}", opset)
    result = lowered(model, (9 * weight(50, 8)).astype(dtype))
    for rows in (50, 0, 1, 77):
        assert_same(result, model, (9 * weight(rows, 8)).astype(dtype))


def test_a_sum_in_half_precision_is_carried_in_full():
    model = parse("g (float16[n, 1] x) => (float16[1, 1] s) { h = Abs(x) s = ReduceSum(h) }")
    x = np.ones((50, 1), "f2")
    result, long = lowered(model, x), np.full((80_000, 1), 1 / 16, "f2")
    assert run(result, x=long)[0] == 5000  # in float16 it would stall at 2,048


@pytest.mark.parametrize("case", ["two heads", "a head and a sum"])
def test_a_budget_that_needs_such_a_region(case, tmp_path):
    model, plan = heads(CASES[case], 2048), tmp_path / "plan.json"
    result, report = tensorcse.optimize(
        model, memory_budget="10%", inputs={"x": weight(8192, 8)}, save_plan=plan
    )
    assert report.memory.optimized_measured
    assert ("round differently" in str(report)) == ("sum" in case)
    assert tensorcse.optimize(model, plan=plan)[0] == result


def test_a_plan_of_format_version_2_opens(tmp_path):
    model, path = heads(CASES["two heads"]), tmp_path / "plan.json"
    tensorcse.optimize(model, input_shapes={"x": (64, 8)}, save_plan=path)
    move = {"move": "chunk", "members": ["m", "h", "y", "z"], "axis": 0, "piece": 16, "seed": 2}
    changes = {"version": 2, "for_budget": True, "moves": [move]}
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    assert tensorcse.optimize(model, plan=path, check=True)[1].memory.regions == 1


def test_a_region_beside_a_fused_sum_replays(tmp_path):
    program = """m = MatMul(x, w) h = Softmax(m) z = MatMul(h, a) p = MatMul(h, c)
        q = Softmax<axis = 0>(z) r = Add(p, q) y = LayerNormalization(r, g)"""
    weights = {"w": weight(8, 512), "a": weight(512, 4), "c": weight(512, 4) / 2, "g": weight(4)}
    model = model_of(f"g (float[n, 8] x) => (float[n, 4] y) {{ {program} }}", **weights)
    options = {"inputs": {"x": weight(4096, 8)}, "save_plan": tmp_path / "plan.json"}
    result, report = tensorcse.optimize(model, memory_budget="min", **options)
    assert report.memory.regions
    assert tensorcse.optimize(model, plan=tmp_path / "plan.json")[0] == result


@pytest.mark.parametrize("budget", ["10MiB", "min"])
def test_a_sum_that_fails_the_check_gives_way_to_a_plan_without(budget, monkeypatch):
    summed = RegionLoop._summed
    wrong = {"first": Const.of(weight(1, 512))}
    monkeypatch.setattr(RegionLoop, "_summed", lambda *given: summed(*given)._replace(**wrong))
    program = "m = MatMul(x, w) h = Softmax(m) s = ReduceSum(h, zero) y = Softmax(s)"
    text = f"g (float[n, 8] x) => (float[1, 512] y) {{ {program} }}"
    model = model_of(text, w=weight(8, 512), zero=np.int64([0]))
    _, report = tensorcse.optimize(model, memory_budget=budget, inputs={"x": weight(4096, 8)})
    assert report.memory.optimized <= 10 * 2**20
    assert "round differently" not in str(report)
