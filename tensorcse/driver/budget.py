"""Meeting a budget in the real runtime: simulate, measure, and aim lower if that was too much."""

import math
from collections.abc import Hashable
from typing import NamedTuple

from tensorcse.driver.trials import Trials
from tensorcse.errors import BudgetError
from tensorcse.plan.budget import Budget
from tensorcse.plan.policies.base import Heuristic, Policy
from tensorcse.support.text import show_bytes
from tensorcse.targets.target import Plan

_MAX_ATTEMPTS, _LEANEST_MEASURED, _LEANEST_SEEN = 6, 10, 100
_WORTH_MEASURING = 0.9  # of the least need so far
_HOPELESS = 1.3  # times the budget; the leanest plans differ by less
_MEASURED_IF_HOPELESS = 3


def shortfall(budget: int, least: str) -> str:
    """`least` says what can be reached, and how that is known."""
    return f"the memory budget of {show_bytes(budget)} cannot be met: the least is {least}"


class Met[P: Plan](NamedTuple):
    plan: P
    need: int
    policy: Policy


class BudgetSearch[P: Plan]:
    def __init__(self, trials: Trials[P], policy: Policy) -> None:
        trials.on_step("planning")
        self._trials, self._target = trials, trials.target
        self._policies = [policy, Heuristic()] if policy.guarded else [policy]
        self._tried: dict[Hashable, P] = {}
        self._rejected: set[Hashable] = set()

    def meet(self, budget: Budget, original: int) -> Met[P]:
        """Raises BudgetError if no plan does, with room for noise."""
        limit, margin = budget.in_bytes(original), 1 + self._target.noise
        safe = min(limit / margin, self._target.ceiling(original))
        for policy in self._policies:  # measurements steer each down its own path
            need = self._need(best := self._best(policy, safe))
            if budget.is_least or not safe < need < _HOPELESS * safe:
                break
        if need == math.inf:
            least = "more than this machine has"
        elif need * margin > limit and not budget.is_least:
            how = "measured, with room for noise" if margin > 1 else "measured"
            how = how if self._trials.measures else "predicted"
            least = f"{show_bytes(int(need * margin))} ({how})"
        else:
            return Met(best, int(need), policy)
        raise BudgetError(shortfall(limit, least) + self._target.obstacle(best))

    def reject(self, plan: P) -> None:
        self._rejected.add(plan.key)

    def _best(self, policy: Policy, safe: float) -> P:
        """The fastest plan found within `safe`, or else the leanest."""
        aim, simulate = safe, self._target.simulate
        for _ in range(_MAX_ATTEMPTS if safe else 0):
            (plan,) = simulate(aim, policy)
            if (need := self._need(plan)) <= safe:
                return plan
            if plan.predicted > aim:
                break
            aim = plan.predicted * min(0.97, max(0.5, safe / need))
        leanest = [p for p in simulate(0, policy, _LEANEST_SEEN) if p.key not in self._rejected]
        candidates = [*simulate(math.inf, policy), *self._tried.values()]
        for index, plan in enumerate(leanest[:_LEANEST_MEASURED]):
            least = min(map(self._need, candidates))
            if index >= _MEASURED_IF_HOPELESS and 0 < _HOPELESS * safe < least:
                break
            if plan.predicted < _WORTH_MEASURING * least:
                candidates.append(plan)
        enough = safe or 1.02 * min(map(self._need, candidates))
        return min(candidates, key=lambda plan: (max(self._need(plan), enough), plan.seconds))

    def _need(self, plan: P) -> float:
        self._tried.setdefault(plan.key, plan)
        return math.inf if plan.key in self._rejected else self._trials.need(plan)
