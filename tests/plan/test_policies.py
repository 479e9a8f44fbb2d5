"""Every policy on the one decision process."""

import json
import random

import pytest

import tensorcse
from tensorcse.driver.calibration import onnx_blocks
from tensorcse.driver.onnx.program import problem_of as onnx_problem
from tensorcse.learn.rollouts import best_task
from tensorcse.onnx_files.reading import from_proto
from tensorcse.plan.planner import Planner
from tensorcse.plan.policies import DEFAULT, NAMES, find_policy
from tensorcse.plan.policies.beam import Beam
from tensorcse.plan.policies.learned import Learned, Weights
from tensorcse.plan.state import State
from tests.support.attention import attention, feeds
from tests.support.onnx_runs import ops
from tests.support.small_models import model_of, weight


def problem_of(seed, layers=1):
    model, inputs = onnx_blocks.layers(random.Random(seed), 0.02, layers)
    return onnx_problem(from_proto(model), inputs)


@pytest.mark.parametrize("name", NAMES)
def test_every_policy_meets_a_budget(name):
    _, report = tensorcse.optimize(
        attention(), memory_budget="60%", inputs=feeds(1, 2048), policy=name
    )
    assert report.memory.optimized <= report.memory.budget
    assert report.memory.policy == name
    assert report.checked


@pytest.mark.parametrize("seed", range(6))
def test_nothing_beats_the_exact_solver_and_the_default_comes_near(seed):
    task = best_task(problem_of(seed), 0.6)
    costs = {name: find_policy(name).finish(task.first()).cost for name in NAMES}
    assert costs["exact"] == pytest.approx(min(costs.values()))
    assert costs[DEFAULT] <= costs["exact"] + 0.02


@pytest.mark.parametrize("seed", range(6))
def test_what_a_move_promises_is_what_a_new_count_of_its_result_gives(seed):
    decision = best_task(problem_of(seed, 2), 0.4).first()
    before, timing = decision.state, decision.state.problem.timing
    assert decision.options
    for option in decision.options:
        taken, promised = option.take(before.copy()), option.features
        counted = State(taken.problem, taken.slots, taken.results, taken.steps)
        filled = [slot for slot, binding in enumerate(taken.slots) if binding]
        assert taken.live[filled] == pytest.approx(counted.live[filled], abs=1)
        seconds = [
            taken.problem.cost.seconds([kernel for kernel, _ in runs]) @ [n for _, n in runs]
            for runs in map(timing.runs, (before, taken))
        ]
        assert promised.seconds == pytest.approx(seconds[1] - seconds[0], abs=1e-9)
        assert counted.live[filled].max() <= max(before.peak, promised.peak + 1)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", [Learned, Beam])
def test_even_perverse_weights_miss_no_budget_that_the_heuristic_meets(seed, kind):
    good, problem = Learned().weights, problem_of(seed, 2)
    bad = Weights(*(net.with_weights(-net.weights) for net in (good.moves, good.slots)))
    least = Planner(problem, find_policy("heuristic")).leanest()[0].predicted
    assert Planner(problem, kind(bad)).within(1.2 * least).predicted <= 1.2 * least


def twins(rows):
    filler = " ".join(f"v{i + 1} = Sin(v{i})" for i in range(120))
    return model_of(
        f"""g (float[{rows}, 64] x) => (float[{rows}, 64] y) {{
            a = MatMul(x, w) v0 = Neg(a) {filler} b = MatMul(x, w) c = MatMul(x, w)
            y = Sum(v120, b, c) }}""",
        w=weight(64, 64),
    )


@pytest.mark.parametrize(
    ("name", "small", "large"), [("always-merge", 1, 1), ("never-merge", 3, 3), ("1MiB", 1, 3)]
)
def test_fixed_rules_for_merging(tmp_path, name, small, large):
    for rows, products in ((16, small), (8192, large)):
        result, _ = tensorcse.optimize(twins(rows), policy=name, save_plan=tmp_path / "plan.json")
        assert ops(result).count("MatMul") == products
        assert tensorcse.optimize(twins(rows), policy=tmp_path / "plan.json")[0] == result


def test_the_same_input_gives_the_same_plan():
    first, second = (Planner(problem_of(3, 2), find_policy(None)).leanest()[0] for _ in range(2))
    assert first.state.moves == second.state.moves != ()


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        ("fastest", "there are heuristic"),
        ("replay", "--plan"),
        ("random:x.json", "no weights"),
        (3, "a name"),
    ],
)
def test_bad_policies_are_refused(policy, cause):
    with pytest.raises(tensorcse.InputError, match=cause):
        tensorcse.optimize(attention(), policy=policy)


def test_a_damaged_policy_is_named(tmp_path):
    (path := tmp_path / "p.json").write_text('{"format": "tensorcse policy", "version": 1}')
    with pytest.raises(tensorcse.InputError, match=r"p\.json: the policy is damaged"):
        tensorcse.optimize(attention(), policy=path)


def test_a_policy_of_format_version_1_opens(tmp_path):
    moves, slots = ({"widths": [n, 1], "weights": [0.5] * (n + 3)} for n in (14, 12))
    stored = {"format": "tensorcse policy", "version": 1, "moves": moves, "slots": slots}
    (tmp_path / "policy.json").write_text(json.dumps(stored))
    assert find_policy(tmp_path / "policy.json").weights.to_data()["moves"]["weights"] == [0.5] * 17
