"""Plans forced on random graphs, against ONNX Runtime. TENSORCSE_SEEDS=start:stop runs others."""

import os
import random
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx.helper import make_tensor_type_proto

import tensorcse
from tensorcse.driver.onnx.program import problem_of
from tensorcse.ir.verify import verify
from tensorcse.onnx_files import reading, writing
from tensorcse.plan import stored
from tensorcse.plan.moves import Reserve, Schedule, apply_region
from tensorcse.plan.runtime import Holding
from tensorcse.plan.state import State
from tests.support.onnx_runs import parse
from tests.support.random_onnx import generate
from tests.support.random_onnx.builder import run_all, session
from tests.support.random_onnx.stacks import generate_stack
from tests.support.regions import around, upstream

SEEDS = range(*map(int, os.environ.get("TENSORCSE_SEEDS", "0:24").split(":")))
FOLDS_A_COMPUTED_VALUE = 352  # a seed


@pytest.fixture(autouse=True)
def every_value_is_large(monkeypatch):
    monkeypatch.setattr("tensorcse.targets.onnxruntime.problem._LARGE_BYTES", 1)


def rescheduled(state, rng):
    """Some kernels run again, at any later point."""
    steps = [state.steps[binding] for binding in state.slots]
    order = [s for s in steps if s.usage.holding is Holding.OWN or s.pinned or not s.repeatable]
    for _ in range(3 if order else 0):
        index = rng.randrange(len(order))
        if order[index].repeatable and not order[index].pinned:
            order.insert(rng.randint(index + 1, len(order)), order[index])
    return Schedule(tuple(step.label for step in order)).apply(state)


def chunk_all(state, rng, grow=upstream):
    """From the last binding to the first, grow a region from each that allows one."""
    for slot in reversed(range(len(state.slots))):
        binding = state.slots[slot]
        if binding is None or len(binding.defines()) != 1:
            continue
        (value,) = binding.defines()
        if state.holding(value) is not Holding.OWN or not state.problem.sample.nbytes(value):
            continue
        axes = range(len(value.type.shape))
        if regions := [region for axis in axes for region in grow(state, value, axis)[-2:]]:
            _, length, _, _, alignment = (region := rng.choice(regions)).tiling
            rows = alignment * rng.randint(1, max(1, length // 8))
            state = apply_region(state, region.in_pieces_of(rows))
    return state


def forced_plans(problem, rng):
    yield chunk_all(State.initial(problem).copy(), rng)
    yield (state := rescheduled(State.initial(problem), rng))
    yield chunk_all(state.copy(), rng, around)
    yield (state := chunk_all(state.copy(), rng, rng.choice([upstream, around])))
    if reservations := problem.runtime.reservations(1 << 21):
        yield Reserve(rng.choice(reservations)).apply(state)


def agree(got, want):
    return len(got) == len(want) and all(
        (a.dtype, a.shape) == (b.dtype, b.shape)
        and (np.allclose(a, b, 1e-4, 1e-5, True) if a.dtype.kind == "f" else np.array_equal(a, b))
        for a, b in zip(got, want, strict=True)
    )


def is_valid(model):
    try:
        onnx.checker.check_model(model, full_check=True)
    except onnx.checker.ValidationError, onnx.shape_inference.InferenceError:
        return False
    return True


def check_plans(model, feeds, seed, plan_file, *, compare=True):
    expected = run_all(model, feeds)
    if not expected:
        pytest.skip("ONNX Runtime refuses the original")
    # ONNX Runtime's own rewrites have faults; we answer only where they spare the original.
    by_default = run_all(model, feeds, default=True)
    spared = [key for key in expected if agree(by_default.get(key, []), expected[key])]
    sample = feeds[min(expected)]
    problem = problem_of(reading.from_proto(model), sample)
    for state in forced_plans(problem, random.Random(seed)):
        verify(replace(problem.runtime.module, main=state.planned().function))
        planned = writing.to_proto(problem.export(state))
        if is_valid(model):
            onnx.checker.check_model(planned, full_check=True)
        for default, keys in ((False, expected), (True, spared)):
            runner = keys and session(planned, default=default)
            for key in keys:
                got = runner.run(None, feeds[key])
                assert agree(got, expected[key]) or not compare, (default, key, state.moves)

        plan_file.write_text(stored.Plan("", {}, state.moves, for_budget=True).to_json())
        again = problem_of(reading.from_proto(model), sample)
        replayed = again.export(stored.load(plan_file).replay(again))
        assert writing.to_proto(replayed).SerializeToString() == planned.SerializeToString()


@pytest.mark.parametrize("seed", sorted({*SEEDS, FOLDS_A_COMPUTED_VALUE}))
def test_random_graph(seed, tmp_path):
    case = generate(seed)
    runs = run_all(case.model, case.feeds).values()
    for output, *arrays in zip(case.model.graph.output, *runs, strict=True):
        if len(ranks := {array.ndim for array in arrays}) == 1:  # the checker demands a rank
            shape = [None] * ranks.pop()
            output.type.CopyFrom(make_tensor_type_proto(output.type.tensor_type.elem_type, shape))
    check_plans(case.model, case.feeds, seed, tmp_path / "plan.json", compare=not case.random)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_stack(seed, tmp_path):
    check_plans(*generate_stack(seed), seed, tmp_path / "plan.json")


@pytest.mark.parametrize(
    ("opset", "program"),
    [
        *(
            (21, f"a = Abs(x) b = Cast<to = {to}>(a) c = Transpose(b) y = Cast<to = 1>(c)")
            for to in (onnx.TensorProto.BFLOAT16, onnx.TensorProto.INT4, onnx.TensorProto.STRING)
        ),
        (8, "t = Transpose(x) a = Add(x, t) s = Shape(a) y = Expand(x, s)"),
    ],
)
@pytest.mark.parametrize("seed", range(2))
def test_what_a_loop_cannot_express(opset, program, seed, tmp_path):
    model = parse(f"g (float[n, m] x) => (float[?, ?] y) {{ {program} }}", opset)
    shapes = [(8, 8), (1, 5), (3, 3), (6, 1)]
    feeds = {key: {"x": np.ones(shape, "f").cumsum(1) % 3} for key, shape in enumerate(shapes)}
    check_plans(model, feeds, seed, tmp_path / "plan.json")


@pytest.mark.parametrize(
    ("opset", "shape", "advice"), [(9, "[n, m]", "needs opset 11"), (18, "[]", "the rank of 'x'")]
)
def test_a_missed_budget_names_what_stops_planning(opset, shape, advice):
    model = parse(f"g (float{shape} x) => (float[?, ?] y) {{ a = Exp(x) y = Add(a, w) }}", opset)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((64, 64), "f"), "w"))
    with pytest.raises(tensorcse.BudgetError, match=advice):
        tensorcse.optimize(model, memory_budget=1, inputs={"x": np.ones((64, 64), "f")})
