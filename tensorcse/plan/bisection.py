"""The plan for a budget, chosen so that a tighter budget never needs more than a looser one.

A plan may fall far below its target, so "the first rung that fits" is not enough: a budget of 80
could get a plan of 40, and one of 70 a plan of 65. Here every budget walks the same tree of plans,
and each plan in it divides the budgets: those that it fits get at least its need, the others less.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import count

from tensorcse.plan.planner import RUNG, Outcome, Planner

_STRIDE = 4  # rungs, which about halve the need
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
        for rung in self._descent():
            if self._plan(rung).predicted <= budget:
                return self._faster(rung, budget)
        floor = self._floor()
        fitting = (plan for plan in floor if plan.predicted <= budget)
        return min(fitting, key=lambda plan: plan.seconds, default=floor[0])

    def reaches(self, budget: float) -> bool:
        """Without the search near the floor, which takes longest."""
        rungs = self._descent()
        return self._plans[0].predicted <= budget or any(
            self._plan(rung).predicted <= budget for rung in rungs
        )

    def _descent(self) -> Iterator[int]:
        """In strides, until one is far from its target."""
        for rung in count(_STRIDE, _STRIDE):
            yield rung
            target = self._planners[0].target(rung)
            if self._plan(rung).state.peak > target / RUNG**2 or target < 1:
                return

    def _faster(self, rung: int, budget: float) -> Outcome:
        """Among the rungs that the last stride passed over."""
        best, loose, tight = self._plan(rung), rung - _STRIDE, rung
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
        planner, rungs = self._planners[0], [0, *self._descent()]
        need = min(self._plan(rung).predicted for rung in rungs)
        near = math.ceil(math.log(max(need, 1) / max(planner.top, 1), RUNG))
        rungs += [*range(max(near - 1, 1), max(near + 3, rungs[-1])), *planner.lowest_rungs]
        plans = [self._plan(rung) for rung in rungs]
        plans += (planner.outcome(s) for s in planner.restarts(near) if s.peak < need)
        least = _leanest(plans)
        return [least, *(plan for plan in plans if plan.predicted > least.predicted)]

    def _plan(self, rung: int) -> Outcome:
        if rung not in self._plans:
            states = [(s, planner) for planner in self._planners for s in planner.rung(rung)]
            states.sort(key=lambda pair: pair[0].seconds)
            target, seen = self._planners[0].target(rung), []
            enough = max(target, _TIE * min(state.peak for state, _ in states))
            for state, planner in states:
                if state.peak <= enough / RUNG:
                    seen.append(planner.outcome(state))
                    if seen[-1].predicted <= 1.02 * target:
                        break
            best = _leanest(seen)
            for planner in self._planners:
                best = _aimed_lower(planner, rung, best)
            self._plans[rung] = best
        return self._plans[rung]


def _aimed_lower(planner: Planner, rung: int, best: Outcome) -> Outcome:
    """A fast plan that the runtime puts over its target may still win, with smaller pieces."""
    enough, lower = 1.02 * planner.target(rung), rung
    while lower <= rung + _STRIDE:
        state = planner.rung(lower)[0]
        if state.peak > planner.target(lower) or _WORTH_REPLANNING * state.seconds > best.seconds:
            break
        if (outcome := planner.outcome(state)).predicted <= enough:
            return outcome
        lower += math.ceil(math.log(enough / outcome.predicted, RUNG))
    return best


def _leanest(plans: Sequence[Outcome]) -> Outcome:
    near = _TIE * min(plan.predicted for plan in plans)
    return min(plans, key=lambda plan: (max(plan.predicted, near), plan.seconds))
