"""What timing a program has in common across runtimes."""

from __future__ import annotations

import math
import random
import statistics
import time
from collections.abc import Callable, Sequence

from tensorcse.plan.decisions import Task
from tensorcse.plan.moves import Reserve
from tensorcse.plan.policies.base import Heuristic, Random
from tensorcse.plan.problem import Problem
from tensorcse.plan.schedule import proposals
from tensorcse.plan.state import State

_ENOUGH_SECONDS, _MOST_ROUNDS = 0.01, 31


def log_uniform(rng: random.Random, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def interleaved(calls: Sequence[Callable[[], object]], rounds: int) -> list[list[float]]:
    """The seconds of each call in each round, after two that warm it up."""

    def seconds(call: Callable[[], object]) -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    warm = [min(seconds(call), seconds(call)) for call in calls]
    rounds = max(rounds, min(_MOST_ROUNDS, int(_ENOUGH_SECONDS / sum(warm))))
    times: list[list[float]] = [[] for _ in calls]
    for turn in range(rounds):
        for offset in range(len(calls)):
            index = (turn + offset) % len(calls)
            times[index].append(seconds(calls[index]))
    return times


def typical(times: list[list[float]]) -> list[float]:
    """Each round is scaled by its own pace, since a machine's speed drifts."""
    paces = [statistics.geometric_mean(turn) for turn in zip(*times, strict=True)]
    pace = statistics.median(paces)
    return [
        pace * statistics.median(t / p for t, p in zip(own, paces, strict=True)) for own in times
    ]


def some_plan(problem: Problem, rng: random.Random) -> State:
    """Good or bad, at any target: a cost model has to tell them apart."""
    start = State.initial(problem)
    target = start.peak * log_uniform(rng, 0.05, 0.9)
    if rng.random() < 0.3 and (option := proposals.recomputation(start, target, cheap_only=True)):
        start = option.take(start)
    policy = Heuristic() if rng.random() < 0.5 else Random(rng.getrandbits(32))
    state = policy.finish(Task(start, target).first()).state
    reservations = problem.runtime.reservations(2 * state.peak) if rng.random() < 0.3 else []
    return Reserve(rng.choice(reservations)).apply(state) if reservations else state
