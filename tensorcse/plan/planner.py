"""From a budget to a plan."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tensorcse.ir.axes import CHUNKED
from tensorcse.plan import options
from tensorcse.plan.moves import Reserve
from tensorcse.plan.policy import Heuristic, Policy
from tensorcse.plan.problem import Problem
from tensorcse.plan.state import State
from tensorcse.report import MemoryReport
from tensorcse.report.text import show_bytes, show_shape

_MAX_RECOMPUTED_VALUES = 6
_RUNG, _MAX_RUNGS, _LOWEST_RUNG = 0.85, 8, 30  # each target is this share of the one before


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
        self._rungs: dict[int, list[Outcome]] = {}
        self.unplanned = self.outcome(self._initial, self._initial.peak)

    def outcome(self, state: State, target: float) -> Outcome:
        problem = self._problem
        return Outcome(
            state, problem.runtime.working_memory(state.planned(), problem.sample), target
        )

    def within(self, budget: float) -> Outcome:
        """The fastest plan found that is predicted to fit, or else the leanest."""
        if self.unplanned.predicted <= budget:
            return self.unplanned
        for outcomes in self._ladder(budget):
            if fitting := [outcome for outcome in outcomes if outcome.predicted <= budget]:
                return fitting[0]
        return self.least()

    def least(self) -> Outcome:
        """The fastest of the plans near the floor: going lower anywhere else only costs time."""
        floor = self._rung(_LOWEST_RUNG)[0].state.peak
        found = [self.unplanned, *self._rung(_LOWEST_RUNG)]
        found += (outcome for outcomes in self._ladder(floor / _RUNG) for outcome in outcomes)
        lowest = min(outcome.predicted for outcome in found)
        near = (outcome for outcome in found if outcome.predicted <= 1.02 * lowest)
        return min(near, key=lambda outcome: outcome.state.extra_seconds)

    def _ladder(self, budget: float) -> Iterator[list[Outcome]]:
        """Ever lower targets for the live bytes, since an allocator's waste is erratic."""
        share = max(budget, 1) / max(self._initial.peak, 1)
        first = min(max(0, math.ceil(math.log(share, _RUNG))), _LOWEST_RUNG)
        for rung in range(first, min(first + _MAX_RUNGS, _LOWEST_RUNG) + 1):
            yield (outcomes := self._rung(rung))
            if outcomes[0].target < _RUNG**2 * outcomes[0].state.peak:
                return

    def _rung(self, rung: int) -> list[Outcome]:
        """The plan for one target, and then the same with each reservation."""
        if rung not in self._rungs:
            plain = self.toward(self._initial.peak * _RUNG**rung) if rung else self.unplanned
            sizes = self._problem.runtime.reservations(plain.predicted)
            reserving = (self.outcome(Reserve(n).apply(plain.state), plain.target) for n in sizes)
            self._rungs[rung] = [plain, *sorted(reserving, key=lambda outcome: outcome.predicted)]
        return self._rungs[rung]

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
