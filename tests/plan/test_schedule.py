"""The schedule search: its promises on random graphs, and the wins it must find."""

import json
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from random import Random

import pytest

from benchmarks.yardsticks.schedule_score import score
from tensorcse.plan.schedule.dag import Dag, peak, profile
from tensorcse.plan.schedule.reruns import chains, hold, recompute
from tensorcse.plan.schedule.shifts import shift
from tensorcse.plan.schedule.solver import QUICK, search
from tensorcse.plan.schedule.timeline import Timeline


def random_dag(random: Random, count: int) -> Dag:
    def some(share: float) -> frozenset[int]:
        return frozenset(node for node in range(count) if random.random() < share)

    return Dag(
        size=[random.choice([0, 1, 2, 5, 20, 50]) for _ in range(count)],
        cost=[random.choice([0, 1, 2, 10]) for _ in range(count)],
        inputs=[
            [random.randrange(node) for _ in range(random.randint(0, 3) if node else 0)]
            for node in range(count)
        ],
        workspace=[random.choice([0, 0, 10]) for _ in range(count * random.randint(0, 1))],
        kept=some(0.05),
        once=some(0.15),
        fixed=some(0.15),
    )


def baseline_peak(dag: Dag) -> int:
    return peak(dag, range(len(dag.size)))


def cost(dag: Dag, schedule: list[int]) -> float:
    return sum(dag.cost[node] for node in schedule)


def is_valid(dag: Dag, schedule: list[int]) -> bool:
    runs = Counter(schedule)
    return (
        set(runs) == set(range(len(dag.size)))
        and all(set(dag.inputs[node]) <= set(schedule[:at]) for at, node in enumerate(schedule))
        and all(runs[node] == 1 for node in dag.kept | dag.once | dag.fixed)
        and [node for node in schedule if node in dag.fixed] == sorted(dag.fixed)
    )


def all_schedules(dag: Dag, repeats: int, start: tuple[int, ...] = ()) -> Iterator[list[int]]:
    if is_valid(dag, list(start)):
        yield list(start)
        return
    for node, inputs in enumerate(dag.inputs):
        if set(inputs) <= set(start) and (repeats or node not in start):
            yield from all_schedules(dag, repeats - (node in start), (*start, node))


def layers_sharing_a_bias(count: int) -> Dag:
    """Each layer reads a large, cheap bias, and later peaks without it."""
    size, costs, inputs = [1, 30, 40, 10], [1, 1, 1, 1], [[], [0], [1], []]
    for _ in range(count):
        last = len(size) - 1
        size += [10, 50, 50, 10]
        costs += [100] * 4
        inputs += [[last, 2], [last + 1], [last + 2], [last + 3]]
    return Dag(size, costs, inputs, kept=frozenset([len(size) - 1]))


def test_peak_counts_workspace_kept_results_and_recomputation() -> None:
    dag = Dag(size=[8, 1, 4, 2], cost=[1] * 4, inputs=[[], [0], [1], [0, 2]])
    assert profile(dag, [0, 1, 2, 3]) == [8, 9, 13, 14]
    assert profile(dag, [0, 1, 2, 0, 3]) == [8, 9, 5, 12, 14]
    assert peak(replace(dag, workspace=[0, 0, 7, 0]), [0, 1, 2, 3]) == 20
    assert peak(replace(dag, kept=frozenset([1])), [0, 1, 2, 3]) == 15


def test_the_baseline_stays_when_it_fits_or_nothing_is_leaner() -> None:
    assert search(Dag([], [], []), 0) == []
    dag = layers_sharing_a_bias(3)
    assert search(dag, baseline_peak(dag)) == list(range(len(dag.size)))
    assert search(Dag([1, 9, 9], [1] * 3, [[], [], [0, 1]]), 0) == [0, 1, 2]


@pytest.mark.parametrize("seed", range(20))
def test_edits_keep_the_timeline_exact(seed: int) -> None:
    random = Random(seed)
    dag = random_dag(random, 25)
    timeline = Timeline(dag, range(25))
    for _ in range(150):
        run, at = random.choice(timeline.order[:-1]), random.randrange(len(timeline.order))
        use = timeline.next_use(run, at)
        if random.random() < 0.4:
            edit = shift(timeline, run, at, most_moved=5)
        elif timeline.step[run] < at < use:
            found = list(chains(timeline, run, at, use, longest=4))
            edit = recompute(timeline, random.choice(found).nodes, use) if found else None
        else:
            edit = hold(timeline, run)
        if edit is None:
            continue
        edit.apply(timeline)
        assert is_valid(dag, timeline.schedule())
        assert timeline.cost == cost(dag, timeline.schedule())
        # With every run as a node of its own, the plain measure must agree at each step.
        runs = timeline.order
        unrolled = Dag(
            size=[timeline.size[run] for run in runs],
            cost=[0] * len(runs),
            inputs=[[runs.index(source) for source in timeline.sources[run]] for run in runs],
            workspace=[timeline.footprint[run] - timeline.size[run] for run in runs],
        )
        assert timeline.memory.tolist() == profile(unrolled, range(len(runs)))
        assert peak(dag, timeline.schedule()) <= timeline.peak()


@pytest.mark.parametrize("seed", range(40))
def test_schedules_are_valid_repeatable_and_without_needless_repeats(seed: int) -> None:
    random = Random(seed)
    dag = random_dag(random, random.randint(1, 40))
    budget = int(baseline_peak(dag) * random.choice([0, 0.6, 0.8, 0.95]))
    schedule = search(dag, budget, QUICK)
    assert is_valid(dag, schedule)
    assert schedule == search(dag, budget, QUICK)
    assert peak(dag, schedule) < baseline_peak(dag) or schedule == list(range(len(dag.size)))
    limit = max(budget, peak(dag, schedule))
    for at, node in enumerate(schedule):
        if node in schedule[:at]:
            assert peak(dag, schedule[:at] + schedule[at + 1 :]) > limit


@pytest.mark.parametrize("seed", range(20))
def test_tiny_graphs_reach_the_optimum(seed: int) -> None:
    dag = random_dag(Random(seed), 6)
    best = min((peak(dag, each), cost(dag, each)) for each in all_schedules(dag, repeats=1))
    schedule = search(dag, 0)
    assert (peak(dag, schedule), cost(dag, schedule)) <= best


def test_a_shared_value_is_recomputed_from_its_small_source() -> None:
    dag = layers_sharing_a_bias(30)
    schedule = search(dag, 101, QUICK)
    assert peak(dag, schedule) == 101
    assert {node for node, runs in Counter(schedule).items() if runs > 1} <= {0, 1, 2}


def test_a_producer_moves_to_its_user_and_nothing_else_moves() -> None:
    inputs = [[], [], [1], [1], [2, 3], [4], [0, 5]]
    dag = Dag([50, 1, 30, 30, 1, 1, 1], [1] * 7, inputs, once=frozenset(range(7)))
    schedule = search(dag, 70, QUICK)
    assert peak(dag, schedule) <= 70
    assert [node for node in schedule if node] == [1, 2, 3, 4, 5, 6]


def test_the_benchmark_prints_a_schedule_in_the_files_own_numbers(tmp_path: Path) -> None:
    graph = {
        "size": [1, 1, 50, 50, 50],
        "cost": [1] * 5,
        "inputs": [[1, 4], [2], [3], [], []],
        "order": [4, 3, 2, 1, 0],
    }
    (tmp_path / "graph.json").write_text(json.dumps(graph))
    command = [sys.executable, "-m", "benchmarks.remat", tmp_path / "graph.json", "0.8"]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[2])
    needed, extra = score(graph, json.loads(printed))
    assert needed <= 0.8 * 150
    assert extra == 0
