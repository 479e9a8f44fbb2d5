"""From a budget to a plan."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tensorcse.ir.axes import CHUNKED
from tensorcse.plan import options
from tensorcse.plan.policy import Heuristic, Policy
from tensorcse.plan.problem import Problem
from tensorcse.plan.state import State
from tensorcse.report import MemoryReport
from tensorcse.report.text import show_bytes, show_shape

_MAX_RECOMPUTED_VALUES = 6
_MAX_TARGETS = 8


@dataclass
class Outcome:
    """`predicted` is the working memory; `target` bounded the live bytes, which are fewer."""

    state: State
    predicted: int
    target: float

    def shortfall(self, budget: int, least: str) -> str:
        """Why a budget cannot be met. `least` says what can be reached, and how that is known."""
        state = self.state
        message = f"the memory budget of {show_bytes(budget)} cannot be met: the least is {least}"
        for buffer in state.alive_at(int(state.live.argmax()))[:1] if state.slots else ():
            shape = show_shape(state.problem.sample.shape(buffer.value))
            message += (
                f", set by the tensor {buffer.value.name!r} {shape} of {show_bytes(buffer.nbytes)}"
            )
        return message

    def report(self, budget: int | None, original: int) -> MemoryReport:
        planned = self.state.planned()
        regions = sum(binding.op == CHUNKED for binding in planned.function.bindings)
        return MemoryReport(budget, original, self.predicted, regions, len(planned.recomputed))


class Planner:
    """Remembers what it has found, since a budget may take several attempts."""

    def __init__(self, problem: Problem, policy: Policy | None = None) -> None:
        self._problem, self._policy = problem, policy or Heuristic()
        self._initial = State.initial(problem)
        self._least: Outcome | None = None
        self.unplanned = self.outcome(self._initial, self._initial.peak)

    def outcome(self, state: State, target: float) -> Outcome:
        problem = self._problem
        return Outcome(
            state, problem.runtime.working_memory(state.planned(), problem.sample), target
        )

    def within(self, budget: float) -> Outcome:
        """The fastest plan found that is predicted to fit, or else the leanest."""
        best = self.unplanned
        if best.predicted <= budget:
            return best
        target = best.state.peak * budget / best.predicted
        for _ in range(_MAX_TARGETS):
            latest = self.toward(target)
            best = min(best, latest, key=lambda outcome: outcome.predicted)
            if latest.predicted <= budget:
                return latest
            if latest.state.peak > 1.5 * target:
                break
            target = min(target, latest.state.peak) * min(0.9, max(0.6, budget / latest.predicted))
        return min(best, self.least(), key=lambda outcome: outcome.predicted)

    def least(self) -> Outcome:
        """Find the floor, then plan for it: going lower anywhere else would only cost time."""
        if self._least is None:
            lowest = self.toward(self._initial.peak / 128)
            found = [self.toward(lowest.state.peak * slack) for slack in (1.1, 0.7)]
            found += [lowest, self.unplanned]
            floor = min(outcome.predicted for outcome in found)
            near = (outcome for outcome in found if outcome.predicted <= 1.02 * floor)
            self._least = min(near, key=lambda outcome: outcome.state.extra_seconds)
        return self._least

    def toward(self, target: float) -> Outcome:
        """The best of several openings, each finished by chunking."""

        def rank(state: State) -> tuple[float, float]:
            return max(state.peak, target), state.extra_seconds

        best = None
        for opening in self._openings(target):
            if (
                best is not None
                and best.peak <= target
                and opening.extra_seconds >= best.extra_seconds
            ):
                continue
            state = self._chunk(opening.copy(), target)
            # Recomputing has to pay for itself, and rounding is no payment.
            if best is None or (
                rank(state) < rank(best) and not target < 0.98 * best.peak < state.peak
            ):
                best = state
        assert best is not None
        return self.outcome(best, target)

    def _openings(self, target: float) -> Iterator[State]:
        """Recomputing a cheap value frees nothing by itself, but lets each region make its piece."""
        state = self._initial
        yield state
        for _ in range(_MAX_RECOMPUTED_VALUES):
            if (option := options.recomputation(state, target, cheap_only=True)) is None:
                break
            yield (state := option.take())
        if (option := options.search(self._initial, target)).features.relief > 0:
            yield option.take()

    def _chunk(self, state: State, target: float) -> State:
        slot = rounds = 0
        while (crowded := np.flatnonzero(state.live[slot:] > target)).size:
            slot += int(crowded[0])
            rounds += 1
            # Regions that reach the end of the program are costly to find, and rarely appear late.
            found = list(options.chunkings(state, slot, target, to_the_end=rounds.bit_count() == 1))
            choice = self._policy.choose([option.features for option in found], target)
            if choice is None:
                slot = _past_plateau(state, slot)
            else:
                state = found[choice].take()
        return state


def _past_plateau(state: State, slot: int) -> int:
    """What cannot be lowered at one slot is not worth trying at the next, unless that is higher."""
    higher = np.flatnonzero(state.live[slot:] > state.live[slot])
    return slot + int(higher[0]) if higher.size else len(state.slots)
