"""The budget search and the tuner, on a target whose predictions are wrong in a known way."""

import math
import time
from typing import NamedTuple

import pytest

from tensorcse.driver.budget import BudgetSearch
from tensorcse.driver.trials import Trials
from tensorcse.driver.tuning import Tuner
from tensorcse.errors import BudgetError
from tensorcse.plan.budget import Budget
from tensorcse.plan.policies.base import Heuristic
from tensorcse.targets.target import Measured, Target

MIB = 2**20


class Pieces(NamedTuple):
    key: int
    predicted: int
    seconds: float
    description: str = "pieces"


class Table(Target):
    """In n pieces, it is predicted to need 1/n of 1,000 MiB, and needs `bias` times that."""

    def __init__(self, bias, memory=math.inf):
        self.plans = [Pieces(n, 1000 * MIB // n, 1 + n / 100) for n in range(1, 33)]
        self.bias, self.memory, self.measured = bias, memory, []

    def simulate(self, aim, policy, count=1):
        return ([plan for plan in self.plans if plan.predicted <= aim] or self.plans[::-1])[:count]

    def lower(self, plan):
        return (1000 * MIB, 1.0) if plan is None else (self.bias * plan.predicted, plan.seconds)

    def measure(self, plans):
        self.measured += plans
        found = (Measured(int(need), [seconds] * 3) for need, seconds in map(self.lower, plans))
        return [each if each.working <= self.memory else None for each in found]


def meet(target, mib):
    search = BudgetSearch(Trials(target, lambda _: None), Heuristic())
    return search.meet(Budget(mib * MIB), 1000 * MIB)


@pytest.mark.parametrize(("bias", "pieces"), [(1, 4), (1.2, 5), (2, 8), (4, 16)])
def test_the_aim_falls_until_a_measurement_fits(bias, pieces):
    met = meet(target := Table(bias), 250)
    assert (met.plan.key, met.need <= 250 * MIB) == (pieces, True)
    assert len(set(target.measured)) == len(target.measured) <= 3


def test_a_plan_that_runs_out_of_memory_gives_way_to_a_leaner():
    assert meet(Table(2, memory=300 * MIB), 250).plan.key == 8


def test_a_budget_out_of_reach_names_the_least():
    with pytest.raises(BudgetError, match=r"the least is 62\.5 MiB \(measured\)"):
        meet(Table(2), 10)


def test_tuning_finds_a_faster_plan_than_predictions_allow():
    (trials := Trials(Table(0.5), lambda _: None)).original()
    tuner = Tuner(trials, Heuristic(), may_keep_original=True)
    chosen = tuner.tune(Budget(250 * MIB), 1000 * MIB, time.monotonic() + 600)[0]
    assert (chosen.key, tuner.result(chosen, has_budget=True).budget) == (2, 250 * MIB)


@pytest.mark.parametrize("budget", [Budget(4000 * MIB), None])
def test_the_unplanned_program_stays_under_a_loose_budget_or_where_no_plan_is_harmless(budget):
    (trials := Trials(Table(3 if budget else 40), lambda _: None)).original()
    tuner = Tuner(trials, Heuristic(), may_keep_original=False)
    assert tuner.tune(budget, 1000 * MIB, time.monotonic() + 600)[0].key == 1
