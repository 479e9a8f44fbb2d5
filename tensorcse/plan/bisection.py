"""The plan for a budget, chosen so that a tighter budget never needs more than a looser one.

A plan may fall far below its target, so "the first level that fits" is not enough: a budget of 80
could get a plan of 40, and one of 70 a plan of 65. Here every budget walks the same tree of plans,
and each plan in it divides the budgets: those that it fits get at least its need, the others less.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import count

from tensorcse.plan.planner import LEVEL_RATIO, Outcome, Planner

_STRIDE = 4  # levels, which about halve the need
_TIE = 1.01  # of two needs
_WORTH_REPLANNING = 1.05  # of two times


class Bisection:
    """The planners are for programs with the same results, the original first."""

    def __init__(self, planners: Sequence[Planner]) -> None:
        self._planners = planners
        for planner in planners:
            planner.top = planners[0].top
        self._plans = {0: planners[0].unplanned}

    def within(self, budget: float) -> Outcome:
        """The fastest plan on the way that is predicted to fit, or else the least."""
        if self._plans[0].predicted <= budget:
            return self._plans[0]
        for level in self._descent():
            if self._plan(level).predicted <= budget:
                return self._faster(level, budget)
        floor = self._floor()
        fitting = (plan for plan in floor if plan.predicted <= budget)
        return min(fitting, key=lambda plan: plan.seconds, default=floor[0])

    def reaches(self, budget: float) -> bool:
        """Without the search near the floor, which takes longest."""
        levels = self._descent()
        return self._plans[0].predicted <= budget or any(
            self._plan(level).predicted <= budget for level in levels
        )

    def _descent(self) -> Iterator[int]:
        """In strides, until one is far from its target."""
        for level in count(_STRIDE, _STRIDE):
            yield level
            target = self._planners[0].target(level)
            if self._plan(level).state.peak > target / LEVEL_RATIO**2 or target < 1:
                return

    def _faster(self, level: int, budget: float) -> Outcome:
        """Among the levels that the last stride passed over."""
        best, loose, tight = self._plan(level), level - _STRIDE, level
        while tight - loose > 1:
            plan = self._plan(middle := (loose + tight) // 2)
            divides = plan.predicted >= best.predicted and plan.seconds < best.seconds
            if divides and plan.predicted > budget:
                loose = middle
            else:
                best, tight = plan if divides else best, middle
        return best

    def _floor(self) -> list[Outcome]:
        """The least, and then the other plans near it."""
        planner, levels = self._planners[0], [0, *self._descent()]
        need = min(self._plan(level).predicted for level in levels)
        near = math.ceil(math.log(max(need, 1) / max(planner.top, 1), LEVEL_RATIO))
        levels += [*range(max(near - 1, 1), max(near + 3, levels[-1])), *planner.lowest_levels]
        plans = [self._plan(level) for level in levels]
        plans += (planner.outcome(s) for s in planner.restarts(near) if s.peak < need)
        least = _leanest(plans)
        return [least, *(plan for plan in plans if plan.predicted > least.predicted)]

    def _plan(self, level: int) -> Outcome:
        if level not in self._plans:
            states = [(s, planner) for planner in self._planners for s in planner.level(level)]
            states.sort(key=lambda pair: pair[0].seconds)
            target, seen = self._planners[0].target(level), []
            enough = max(target, _TIE * min(state.peak for state, _ in states))
            for state, planner in states:
                if state.peak <= enough / LEVEL_RATIO:
                    seen.append(planner.outcome(state))
                    if seen[-1].predicted <= 1.02 * target:
                        break
            best = _leanest(seen)
            for planner in self._planners:
                best = _aimed_lower(planner, level, best)
            self._plans[level] = best
        return self._plans[level]


def _aimed_lower(planner: Planner, level: int, best: Outcome) -> Outcome:
    """A fast plan that the runtime puts over its target may still win, with smaller pieces."""
    enough, lower = 1.02 * planner.target(level), level
    while lower <= level + _STRIDE:
        state = planner.level(lower)[0]
        if state.peak > planner.target(lower) or _WORTH_REPLANNING * state.seconds > best.seconds:
            break
        if (outcome := planner.outcome(state)).predicted <= enough:
            return outcome
        lower += math.ceil(math.log(enough / outcome.predicted, LEVEL_RATIO))
    return best


def _leanest(plans: Sequence[Outcome]) -> Outcome:
    near = _TIE * min(plan.predicted for plan in plans)
    return min(plans, key=lambda plan: (max(plan.predicted, near), plan.seconds))
