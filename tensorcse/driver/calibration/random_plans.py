"""Random plans, to time a cost model's programs under."""

import math
import random

from tensorcse.plan.decisions import Task
from tensorcse.plan.moves import Reserve
from tensorcse.plan.policies.base import Heuristic, Random
from tensorcse.plan.problem import Problem
from tensorcse.plan.schedule import proposals
from tensorcse.plan.state import State


def log_uniform(rng: random.Random, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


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
