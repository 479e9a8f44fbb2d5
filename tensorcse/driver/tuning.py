"""Measures plans across budgets, and plans again with what that taught."""

import math
import statistics
import time
from dataclasses import replace

from tensorcse.driver.budget import BudgetSearch
from tensorcse.driver.trials import Trials
from tensorcse.errors import BudgetError
from tensorcse.plan.budget import Budget
from tensorcse.plan.no_harm import allowance
from tensorcse.plan.policies.base import Policy
from tensorcse.report.tuning import Point, Tuning
from tensorcse.support.text import show_bytes
from tensorcse.targets.target import Plan

_SHARES = (0.25, 0.5, 0.35, 0.7, 0.12, 0.18)  # of the original's need, the most telling first
_COMPILED_SHARES = 4  # of those, where each plan has to be compiled
_AROUND = (1.0, 1.15, 0.85)  # of the budget, since predictions err both ways
_SEARCH_SHARE = 0.75  # of the time; the rest is for measuring the best again
_FINALISTS, _REPEATS = 3, 2


class Tuner[P: Plan]:
    """With `may_keep_original`, the original is a choice too, and None stands for it."""

    def __init__(self, trials: Trials[P], policy: Policy, *, may_keep_original: bool) -> None:
        self._trials, self._target, self._policy = trials, trials.target, policy
        self._may_keep_original = may_keep_original and bool(trials.of(None))
        self._incumbent: P | None = None
        self._ran_out_of_time = False
        self.limit = 0

    def tune(self, budget: Budget | None, need: int, deadline: float) -> list[P | None]:
        """The plans that fit, the best first. `need` is the original's."""
        self.limit = int(allowance(need)) if budget is None else self._meet(budget, need)
        self._explore(need, deadline)
        most: float = self.limit
        if budget is not None and self._trials.of(None):
            most = min(most, self._target.ceiling(need))
        if ranked := self._ranked(most, deadline):
            return [*ranked]
        if self._may_keep_original and need <= self.limit:
            return [None]
        if budget is None:  # the plan that a user gets without tuning
            (unplanned,) = self._target.simulate(math.inf, self._policy)
            if self._trials.of(unplanned):
                return [unplanned]
        raise BudgetError(f"no plan that was measured runs within {show_bytes(self.limit)}")

    def fitting(self, limit: int) -> list[P | None]:
        """Of the plans that have been measured already, the fastest first."""
        self.limit = limit
        return [*self._fitting(limit)]

    def result(self, chosen: P | None, *, has_budget: bool) -> Tuning:
        points = {
            key: self._point(p) for key, p in self._trials.plans.items() if self._trials.of(p)
        }
        original = self._point(None) if self._trials.of(None) else None
        if chosen is None and original is not None:
            points[None] = original
        best = points[None if chosen is None else chosen.key]
        limit = self.limit if has_budget else None
        notes = ["The time limit ended the search early."] if self._ran_out_of_time else []
        return Tuning(original, [*points.values()], best, limit, notes=notes)

    def _meet(self, budget: Budget, need: int) -> int:
        """Measure what `optimize` would give, and return the budget in bytes."""
        limit = budget.in_bytes(need)
        try:
            met = BudgetSearch(self._trials, self._policy).meet(budget, need)
        except BudgetError:
            if self._may_keep_original and need <= limit:
                return limit
            raise
        self._incumbent = met.plan
        return limit or int(1.02 * (1 + self._target.noise) * met.need)

    def _explore(self, need: int, deadline: float) -> None:
        """Near the limit and along the front, then both again with a corrected cost model."""
        stop = deadline - (1 - _SEARCH_SHARE) * (deadline - time.monotonic())
        target, trials = self._target, self._trials
        aims = [need * share for share in _SHARES[:_COMPILED_SHARES]]
        if target.plans_cheaply:
            aims = [self.limit * share for share in _AROUND] + [need * share for share in _SHARES]
        trials.measure(target.simulate(math.inf, self._policy))
        for turn in ([*aims, 0], aims):
            for aim in turn:
                if time.monotonic() > stop:
                    self._ran_out_of_time = True
                    return
                trials.on_step("planning")
                trials.measure(
                    target.simulate(aim / self._bias(aim), self._policy, 2 if aim else 1)
                )
            times = {p: self._point(p).latency_ms / 1e3 for p in self._fitting(math.inf)}
            if turn is aims or not target.learn(times):
                return

    def _ranked(self, limit: float, deadline: float) -> list[P]:
        """Only a clear win displaces the plan of `optimize`."""
        held = self._incumbent
        for _ in range(_REPEATS):
            if time.monotonic() < deadline:
                finalists = [*self._fitting(limit)[:_FINALISTS], *filter(None, [held])]
                self._trials.measure(finalists, again=True)
        order = self._fitting(limit)
        if held is not None and any(plan.key == held.key for plan in order):
            best, own = self._point(order[0]), self._point(held)
            if best.latency_ms + best.latency_noise_ms + own.latency_noise_ms > own.latency_ms:
                order.sort(key=lambda plan: plan.key != held.key)
        return order

    def _fitting(self, limit: float) -> list[P]:
        def fits(plan: P) -> bool:
            is_held = self._incumbent is not None and plan.key == self._incumbent.key
            margin = 1 if is_held else 1 + self._target.noise
            return bool(self._trials.of(plan)) and self._trials.need(plan) * margin <= limit

        fitting = filter(fits, self._trials.plans.values())
        return sorted(fitting, key=lambda plan: self._point(plan).latency_ms)

    def _point(self, plan: P | None) -> Point:
        found = self._trials.of(plan)
        peak = max(filter(None, (each.process_peak for each in found)), default=None)
        seconds = [second for each in found for second in each.seconds]
        name = "original" if plan is None else plan.description
        point = Point.of(name, [each.working for each in found], peak, seconds)
        return point if plan is None else replace(point, options=self._target.options(plan))

    def _bias(self, aim: float) -> float:
        """Measured over predicted memory, for the plans nearest to that need."""
        pairs = [(self._trials.need(plan), plan.predicted) for plan in self._fitting(math.inf)]
        nearest = sorted(pairs, key=lambda pair: abs(pair[0] - aim))[:3]
        return statistics.median([*(max(a, 1) / max(b, 1) for a, b in nearest)] or [1])
