"""Neither simplifying nor a loose budget raises working memory in the real ONNX Runtime."""

import math
from itertools import count

import numpy as np
import pytest

import tensorcse
from tensorcse.importers.onnx import import_onnx
from tensorcse.onnx_files import reading
from tensorcse.passes.lifting import lift, snapshot
from tensorcse.passes.simplify import simplify
from tensorcse.plan.no_harm import allowance
from tensorcse.targets.onnxruntime import no_harm
from tensorcse.targets.onnxruntime.lowering.runtime import OnnxRuntime
from tensorcse.targets.onnxruntime.problem import sample_of
from tensorcse.targets.onnxruntime.rewrites import OnnxRewrites
from tensorcse.targets.onnxruntime.running import measuring
from tensorcse.targets.onnxruntime.source import as_loaded
from tensorcse.targets.onnxruntime.target import OnnxTarget
from tensorcse.targets.target import Measured
from tests.support.onnx_outputs import check_outputs
from tests.support.onnx_runs import ops, run
from tests.support.random_onnx import generate
from tests.support.random_onnx.branches import WIDTH, branches
from tests.support.random_onnx.builder import run_all
from tests.support.small_models import model_of, save, weight

MIB = 1 << 20
KEPT = "left as it is"

needs_linux = pytest.mark.skipif(not measuring.can_measure(), reason="reads /proc")


@pytest.fixture
def needs(tmp_path):
    """Of an original, and of each of its results."""

    def measure(feeds, original, *results):
        before = measuring.working_memory(save(original, tmp_path / "in.onnx"), feeds)
        paths = (save(result, tmp_path / "out.onnx") for result in results)
        after = [measuring.working_memory(path, feeds).beyond(before.loaded) for path in paths]
        return before.working, *after

    return measure


def unjudged(model, monkeypatch, index=0):
    """The candidate of that number, whatever it needs; the original if there are fewer."""
    numbers = count()
    with monkeypatch.context() as patch:
        patch.setattr(no_harm._Judge, "accepts", lambda *_: next(numbers) == index)
        return tensorcse.optimize(model)


def rows(batch, length):
    return {"x": np.ones((batch, length, WIDTH), "float32")}


@needs_linux
@pytest.mark.parametrize(
    ("seed", "batch", "length", "simpler"),
    [(6, 1, 4096, True), (42, 8, 1024, True), (5, 1, 16384, False)],
)
def test_a_harmful_layout_gives_way(needs, monkeypatch, seed, batch, length, simpler):
    monkeypatch.setattr("tensorcse.passes.rows._WORTH_A_ROUND", math.inf)  # Concat(x, x) is wide
    model = branches(seed)
    result, report = tensorcse.optimize(model)
    plain, _ = unjudged(model, monkeypatch)
    before, harmed, after = needs(rows(batch, length), model, plain, result)
    assert after <= allowance(before) < harmed
    assert (report.nodes_after < report.nodes_before) == simpler
    assert (KEPT in str(report)) == (result == model) == (not simpler)


@needs_linux
def test_a_reshape_to_another_values_shape_takes_its_names(needs):
    """So the original reuses buffers, and needs an eighth more than it would without."""
    model = branches(30)
    module = import_onnx(reading.from_proto(model))
    lift(module)
    original = snapshot(module.main)
    simplify(module, OnnxRewrites(module))
    runtime, sample = OnnxRuntime(module), sample_of(module, {"x": (1, 8192, WIDTH)})
    predicted = runtime.unplanned_memory(as_loaded(original, runtime), sample)
    assert (predicted,) == pytest.approx(needs(rows(1, 8192), model), rel=0.03)


def relative_attention():
    """Each layer spreads the same indices over the batch, and adds what they pick to its scores."""
    lines = ["at = Cast<to = 7>(positions) h0 = Neg(x)"]
    for layer in range(3):
        lines.append(
            """t# = Transpose<perm = [0, 2, 1]>(h#) scaled# = Div(t#, two)
            scores# = MatMul(h#, scaled#)
            batch# = Shape<end = 1>(h#) square# = Shape(at)
            target# = Concat<axis = 0>(batch#, square#) wide# = Expand(at, target#)
            picked# = GatherElements<axis = -1>(h#, wide#)
            sum# = Add(scores#, picked#) p# = Softmax(sum#)
            hnext = MatMul(p#, h#)""".replace("#", str(layer)).replace("next", str(layer + 1))
        )
    inputs = "float[batch, length, 8] x, float[length, length] positions"
    text = f"g ({inputs}) => (float[batch, length, 8] h3) {{ {' '.join(lines)} }}"
    return model_of(text, two=np.float32(2))


def tokens(batch, length):
    positions = np.random.default_rng(0).integers(-8, 8, (length, length)).astype("float32")
    return {"x": weight(batch, length, 8), "positions": positions}


@needs_linux
def test_shared_indices_do_no_harm(needs, monkeypatch):
    model = relative_attention()
    result, _ = tensorcse.optimize(model)
    plain, _ = unjudged(model, monkeypatch)
    before, harmed, after = needs(tokens(8, 2048), model, plain, result)
    assert after <= allowance(before) < harmed
    assert "Loop" not in ops(result)
    for sizes in [(1, 1), (3, 37), (0, 5)]:
        got, want = (run(version, **tokens(*sizes))[0] for version in (result, model))
        np.testing.assert_allclose(got, want, 1e-5, 1e-5, strict=True)


@pytest.mark.parametrize("seed", range(12))
def test_every_candidate_gives_the_same_results(monkeypatch, seed):
    case = generate(seed)
    expected = run_all(case.model, case.feeds)
    for index in (1, 2, 4, 8, 9, 12):
        result, _ = unjudged(case.model, monkeypatch, index)
        if not case.random:
            check_outputs(case, result, expected)


@pytest.mark.parametrize(
    "condition", [", bool c) => (float[b, n, 8] y)", ") => (float[b, n, 8] y) <bool c = {1}>"]
)
def test_a_branch_of_the_original_is_not_taken_for_free(condition):
    model = model_of(
        f"""g (float[b, n, 8] x{condition} {{
            y = If(c) <
                then_branch = a () => (float[b, n, 8] mixed) {{
                    t = Transpose<perm = [0, 2, 1]>(x) s = MatMul(x, t)
                    p = Softmax(s) q = Softmax(s) r = Add(p, q) mixed = MatMul(r, x)
                }},
                else_branch = b () => (float[b, n, 8] negated) {{ negated = Neg(x) }}
            >
        }}"""
    )
    assert tensorcse.optimize(model)[1].merged == {"Softmax": 1}


@needs_linux
@pytest.mark.parametrize("budget", ["200%", "10GiB"])
def test_a_loose_budget_needs_no_more_than_the_original(needs, budget):
    model, feeds = relative_attention(), tokens(2, 1024)
    result, _ = tensorcse.optimize(model, memory_budget=budget, inputs=feeds)
    before, after = needs(feeds, model, result)
    assert after <= 1.02 * before + MIB


@needs_linux
def test_the_original_is_kept_and_replayed_where_no_plan_is_as_lean(tmp_path, monkeypatch):
    def measure(target, plans):
        return [Measured((50 if plan is None else 500) * MIB, [1.0]) for plan in plans]

    monkeypatch.setattr(OnnxTarget, "measure", measure)
    model, plan = branches(0), tmp_path / "plan.json"
    for budget in ("min", "100%", "10GiB"):
        result, report = tensorcse.optimize(
            model, memory_budget=budget, inputs=rows(1, 256), save_plan=plan
        )
        assert result == model
        assert (report.merged, report.memory.optimized) == ({}, report.memory.original)
    assert tensorcse.optimize(model, plan=plan)[0] == model
