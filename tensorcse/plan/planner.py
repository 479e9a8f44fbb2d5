"""From a budget to a plan."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from tensorcse.ir.axes import CHUNKED
from tensorcse.plan import options
from tensorcse.plan.moves import Move, Reserve
from tensorcse.plan.policy import Heuristic, Policy
from tensorcse.plan.problem import Problem
from tensorcse.plan.state import State
from tensorcse.report import MemoryReport
from tensorcse.report.text import show_bytes, show_shape

_MAX_RECOMPUTED_VALUES = 6
_FLOOR_SHARE = 0.5  # of a peak that cannot be lowered; going lower elsewhere gains nothing
_RUNG, _MAX_RUNGS, _LOWEST_RUNG = 0.85, 8, 30  # each target is this share of the one before


@dataclass(eq=False)
class Outcome:
    """A planned program, and the working memory that it is predicted to need."""

    state: State
    predicted: int

    @staticmethod
    def of(state: State) -> Outcome:
        problem = state.problem
        return Outcome(state, problem.runtime.working_memory(state.planned(), problem.sample))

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
    """Plans for ever lower targets of live bytes, and asks the runtime what each plan needs.

    An allocator's waste is too erratic to aim at directly. What has been found is remembered,
    since a budget may take several attempts.
    """

    def __init__(self, problem: Problem, policy: Policy | None = None) -> None:
        self._problem, self._policy = problem, policy or Heuristic()
        self._initial = State.initial(problem)
        self._top: float = self._initial.peak  # the target of rung 0
        self._rungs = {0: [self._initial]}
        self._hopeless: dict[int, int] = {0: 0}  # by rung, how many openings could not reach it
        self._outcomes: dict[tuple[Move, ...], Outcome] = {}
        self.unplanned = self._outcome(self._initial)

    def within(self, budget: float, *, exact: bool = False) -> Outcome:
        """The fastest plan found that is predicted to fit, or else the leanest.

        With `exact`, for an allocator that wastes nothing, the budget itself is the first target.
        """
        if self.unplanned.predicted <= budget:
            return self.unplanned
        if exact and len(self._rungs) == 1 and 1 <= budget < self._top:
            self._top = 0.999 * budget / _RUNG ** math.ceil(math.log(budget / self._top, _RUNG))
        best = None
        for states in self._ladder(budget):
            seconds = math.inf if best is None else best.state.extra_seconds
            hopeful = (s for s in states if s.peak <= budget and s.extra_seconds < seconds)
            outcomes = (outcome for state in hopeful for outcome in self._variants(state))
            found = next((outcome for outcome in outcomes if outcome.predicted <= budget), None)
            if best is not None:  # one more rung was tried, for a cheaper way down
                return found or best
            best = found
        return best or self.least()

    def least(self) -> Outcome:
        return self.leanest()[0]

    def leanest(self) -> list[Outcome]:
        """The fastest of the plans at the floor, and then the others by their need."""
        lowest = self._rung(_LOWEST_RUNG)
        floor = min(state.peak for state in lowest)
        states = [*lowest, *(state for rung in self._ladder(floor / _RUNG**2) for state in rung)]
        found = [self.unplanned]
        for state in sorted(states, key=lambda state: state.peak):
            if state.peak < min(outcome.predicted for outcome in found):
                found += self._variants(state)
        near = 1.02 * min(outcome.predicted for outcome in found)
        return sorted(found, key=lambda o: (max(o.predicted, near), o.state.extra_seconds))

    def _outcome(self, state: State) -> Outcome:
        if state.moves not in self._outcomes:
            self._outcomes[state.moves] = Outcome.of(state)
        return self._outcomes[state.moves]

    def _variants(self, state: State) -> Iterator[Outcome]:
        yield (plain := self._outcome(state))
        for nbytes in self._problem.runtime.reservations(plain.predicted):
            yield self._outcome(Reserve(nbytes).apply(state))

    def _ladder(self, budget: float) -> Iterator[list[State]]:
        share = max(budget, 1) / max(self._top, 1)
        first = min(max(0, math.ceil(math.log(share, _RUNG))), _LOWEST_RUNG)
        for rung in range(first, min(first + _MAX_RUNGS, _LOWEST_RUNG) + 1):
            yield (states := self._rung(rung))
            if self._target(rung - 2) < min(state.peak for state in states):
                return

    def _target(self, rung: int) -> float:
        return self._top * _RUNG**rung

    def _rung(self, rung: int) -> list[State]:
        """Each opening, finished by chunking, that reaches the target or comes nearest to it."""
        if rung in self._rungs:
            return self._rungs[rung]
        target = self._target(rung)
        hopeless = max(count for higher, count in self._hopeless.items() if higher < rung)
        self._hopeless[rung] = hopeless
        states: list[State] = []
        ceiling = math.inf
        for index, opening in islice(enumerate(self._openings(target)), hopeless, None):
            state = self._chunk(opening.copy(), target, 2 * ceiling)
            if state.peak <= target < ceiling:
                self._hopeless[rung] = index
            ceiling = min(ceiling, max(target, 1.02 * state.peak))
            states.append(state)
        near = [state for state in states if state.peak <= ceiling]
        near = near or [self._chunk(self._initial.copy(), target, math.inf)]
        self._rungs[rung] = sorted(near, key=lambda state: state.extra_seconds)
        return self._rungs[rung]

    def _openings(self, target: float) -> Iterator[State]:
        """Recomputing a cheap value frees nothing by itself, but lets regions make their pieces."""
        state = self._initial
        yield state
        for _ in range(_MAX_RECOMPUTED_VALUES):
            if (option := options.recomputation(state, target, cheap_only=True)) is None:
                break
            yield (state := option.take())
        if (option := options.search(self._initial, target)).features.relief > 0:
            yield option.take()

    def _chunk(self, state: State, target: float, ceiling: float) -> State:
        """From the first crowded slot to the last. Gives up at one that stays above `ceiling`."""
        slot = rounds = 0
        while (crowded := np.flatnonzero(state.live[slot:] > target)).size:
            slot += int(crowded[0])
            rounds += 1
            # Regions that reach the end of the program are costly to find, and rarely appear late.
            found = list(options.chunkings(state, slot, target, to_the_end=rounds.bit_count() == 1))
            choice = self._policy.choose([option.features for option in found], target)
            if choice is not None:
                state = found[choice].take()
            elif state.live[slot] > ceiling:
                break
            else:
                target = max(target, _FLOOR_SHARE * state.live[slot])
                slot = _past_plateau(state, slot)
        return state


def _past_plateau(state: State, slot: int) -> int:
    """What cannot be lowered at one slot is not worth trying at the next, unless that is higher."""
    higher = np.flatnonzero(state.live[slot:] > state.live[slot])
    return slot + int(higher[0]) if higher.size else len(state.slots)
