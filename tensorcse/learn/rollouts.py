"""What a worker does: episodes on one task with frozen weights. Results depend on the job alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tensorcse.cost.kernels import Kernel
from tensorcse.cost.network import Vector
from tensorcse.cost.roofline import CostModel
from tensorcse.learn.corpus import Graph
from tensorcse.plan.decisions import Choice, Decision, Preview, Task
from tensorcse.plan.policies.base import Heuristic
from tensorcse.plan.policies.features import slot_rows
from tensorcse.plan.policies.learned import Weights
from tensorcse.plan.problem import Problem
from tensorcse.plan.schedule import proposals
from tensorcse.plan.state import State

_KEPT_DECISIONS = 400  # for each task; finding their options is most of the work
_EXPLORING_SHARE = 0.05


class Step(NamedTuple):
    """`rows` and `previews` have one entry for each choice, and `chosen` indexes them."""

    here: Preview
    rows: Vector
    previews: list[Preview]
    chosen: int


class Episode(NamedTuple):
    steps: list[Step]
    cost: float
    reached: bool

    @property
    def choices(self) -> list[Choice]:
        return [None if s.chosen == len(s.rows) - 1 else s.chosen for s in self.steps]


class Rollouts(NamedTuple):
    """`greedy` has an episode for each of the job's weights, and `slots` is for the value."""

    heuristic: Episode
    greedy: list[Episode]
    drawn: list[Episode]
    slots: tuple[Vector, Vector]


@dataclass(frozen=True, eq=False)
class Job:
    """Bring a graph to `share` of its peak. `draws` episodes are sampled from the first weights."""

    graph: Graph
    share: float
    cost: CostModel
    weights: Sequence[Weights]
    draws: int
    seed: tuple[int, ...]


def best_task(problem: Problem, share: float) -> Task:
    """From the schedule with which the heuristic does best."""
    start = State.initial(problem)
    tasks = (
        Task(state, share * start.peak) for state in proposals.schedules(start, share * start.peak)
    )
    return min(tasks, key=lambda task: Heuristic().finish(task.first()).cost)


class _Tree:
    def __init__(self, task: Task) -> None:
        self.task = task
        self._decisions: dict[tuple[int, ...], Decision] = {(): task.first()}

    def walk(self, weights: Weights, choose: Callable[[Decision, Vector], int]) -> Episode:
        path: tuple[int, ...] = ()
        decision, steps = self._decisions[path], []
        while not decision.done:
            rows = weights.rows(decision)
            path += (chosen := choose(decision, rows),)
            previews = [decision.preview(choice) for choice in decision.choices]
            steps.append(Step(decision.here, rows, previews, chosen))
            # Inserted anew, so that the least recently used comes first.
            known = self._decisions.pop(path, None)
            decision = self._decisions[path] = known or decision.after(decision.choices[chosen])
        for old in [path for path in self._decisions if path][:-_KEPT_DECISIONS]:
            del self._decisions[old]
        self.task.notes.pop(weights.slots, None)
        return Episode(steps, decision.cost, decision.state.peak <= self.task.goal)


@dataclass(frozen=True)
class _Key:
    graph: Graph
    share: float
    probe: tuple[float, ...]
    cost: CostModel = field(compare=False)


@lru_cache(64)
def _tree(key: _Key) -> _Tree:
    problem = key.graph.problem()
    problem.cost = key.cost
    return _Tree(best_task(problem, key.share))


def roll_out(job: Job) -> Rollouts:
    # A cost model arrives as a new object each time, so it is known by what it predicts.
    probe = tuple(job.cost.seconds([Kernel(("call",)), Kernel(("call",), 1e9)]).tolist())
    tree = _tree(_Key(job.graph, job.share, probe, job.cost))
    rng, first = np.random.default_rng(job.seed), job.weights[0]

    def draw(decision: Decision, rows: Vector) -> int:
        mixed = (1 - _EXPLORING_SHARE) * first.probabilities(rows) + _EXPLORING_SHARE / len(rows)
        return int(rng.choice(len(rows), p=mixed))

    def greedily(weights: Weights) -> Episode:
        episode = tree.walk(weights, lambda _, rows: int(weights.moves(rows).argmax()))
        return episode if weights is first else episode._replace(steps=[])

    return Rollouts(
        tree.walk(first, lambda d, _: d.choices.index(Heuristic().choose(d))),
        list(map(greedily, job.weights)),
        [tree.walk(first, draw) for _ in range(job.draws)],
        slot_rows(tree.task),
    )
