"""From a budget to a plan."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from tensorcse.ir.regions import CHUNKED
from tensorcse.plan.decisions import Decision, Task
from tensorcse.plan.moves import Move, Reserve
from tensorcse.plan.policies.base import Heuristic, Policy
from tensorcse.plan.problem import Problem
from tensorcse.plan.schedule import proposals
from tensorcse.plan.state import State
from tensorcse.report import MemoryReport
from tensorcse.support.text import show_bytes, show_shape

RUNG, _MAX_RUNGS, _LOWEST_RUNG = 0.85, 8, 30  # each target is this share of the one before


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

    @property
    def seconds(self) -> float:
        return self.state.seconds

    def report(self, budget: int | None, original: int, policy: str) -> MemoryReport:
        planned, problem = self.state.planned(), self.state.problem
        return MemoryReport(
            budget,
            original,
            self.predicted,
            sum(binding.op == CHUNKED for binding in planned.function.bindings),
            len(planned.recomputed),
            self.seconds / problem.timing.unplanned,
            problem.cost.source,
            policy,
        )


class Planner:
    """Plans for ever lower targets of live bytes, and asks the runtime what each plan needs.

    An allocator's waste is too erratic to aim at directly. What has been found is remembered,
    since a budget may take several attempts.
    """

    lowest_rungs: tuple[int, ...] = (_LOWEST_RUNG,)
    """Targets far below any floor, which give the finest pieces."""

    def __init__(self, problem: Problem, policy: Policy) -> None:
        self._problem, self._policy = problem, policy
        self._initial = State.initial(problem)
        self.top: float = self._initial.peak  # the target of rung 0
        self._rungs = {0: [self._initial]}
        self._hopeless: dict[int, int] = {0: 0}  # by rung, how many openings could not reach it
        self._outcomes: dict[tuple[Move, ...], Outcome] = {}
        self.unplanned = self.outcome(self._initial)

    def within(self, budget: float) -> Outcome:
        """The fastest plan found that is predicted to fit, or else the leanest."""
        if self.unplanned.predicted <= budget:
            return self.unplanned
        best = None
        for states in self._ladder(budget):
            seconds = math.inf if best is None else best.state.extra_seconds
            hopeful = (s for s in states if s.peak <= budget and s.extra_seconds < seconds)
            outcomes = (outcome for state in hopeful for outcome in self._variants(state))
            found = next((outcome for outcome in outcomes if outcome.predicted <= budget), None)
            if best is not None:  # one more rung is tried, for a cheaper way down
                return found or best
            best = found
        return best or self.least()

    def promising(self, budget: float, count: int) -> list[Outcome]:
        """The fastest plans that are predicted to fit, with each state at most once."""
        found = [best := self.within(budget)]
        for states in islice(self._ladder(budget), _MAX_RUNGS // 2) if best.state.moves else ():
            variants = ((o for o in self._variants(s) if o.predicted <= budget) for s in states)
            found += filter(None, (next(fitting, None) for fitting in variants))
        return sorted(dict.fromkeys(found), key=lambda outcome: outcome.seconds)[:count]

    def least(self) -> Outcome:
        return self.leanest()[0]

    def leanest(self) -> list[Outcome]:
        """The fastest of the plans at the floor, and then the others by their need."""
        lowest = self.rung(_LOWEST_RUNG)
        floor = min(state.peak for state in lowest)
        states = [*lowest, *(state for rung in self._ladder(floor / RUNG**2) for state in rung)]
        found = [self.unplanned]
        for state in sorted(states, key=lambda state: state.peak):
            if state.peak < min(outcome.predicted for outcome in found):
                found += self._variants(state)
        near = 1.02 * min(outcome.predicted for outcome in found)
        return sorted(found, key=lambda o: (max(o.predicted, near), o.state.extra_seconds))

    def restarts(self, rung: int) -> Iterator[State]:
        """Further plans from that rung down, too slow to be of use but for the least."""
        yield from ()

    def openings(self, target: float) -> Iterator[State]:
        return proposals.openings(self._initial, target)

    def outcome(self, state: State) -> Outcome:
        if state.moves not in self._outcomes:
            self._outcomes[state.moves] = Outcome.of(state)
        return self._outcomes[state.moves]

    def _variants(self, state: State) -> Iterator[Outcome]:
        yield (plain := self.outcome(state))
        for nbytes in self._problem.runtime.reservations(plain.predicted):
            yield self.outcome(Reserve(nbytes).apply(state))

    def _ladder(self, budget: float) -> Iterator[list[State]]:
        share = max(budget, 1) / max(self.top, 1)
        first = min(max(0, math.ceil(math.log(share, RUNG))), _LOWEST_RUNG)
        for rung in range(first, min(first + _MAX_RUNGS, _LOWEST_RUNG) + 1):
            yield (states := self.rung(rung))
            if self.target(rung - 2) < min(state.peak for state in states):
                return

    def target(self, rung: int) -> float:
        return self.top * RUNG**rung

    def rung(self, rung: int) -> list[State]:
        """The policy's plans for the target, fastest first."""
        if rung not in self._rungs:
            scouted = self._scout(rung)
            states = [end.state for end in scouted]
            if not isinstance(self._policy, Heuristic):
                own = self._policy.finish(scouted[0].task.first()).state
                states = [own, *states * self._policy.guarded]
            self._rungs[rung] = sorted(states, key=lambda state: state.extra_seconds)
        return self._rungs[rung]

    def _scout(self, rung: int) -> list[Decision]:
        """The openings from which the heuristic reaches the target, or comes nearest to it."""
        target = self.target(rung)
        hopeless = max(count for higher, count in self._hopeless.items() if higher < rung)
        self._hopeless[rung] = hopeless
        ends: list[Decision] = []
        ceiling = math.inf
        openings = self.openings(target)
        limit = None if self._policy.may_merge is None else 1
        for index, opening in islice(enumerate(openings), hopeless, limit):
            end = Heuristic().finish(Task(opening, target, 2 * ceiling).first())
            if end.state.peak <= target < ceiling:
                self._hopeless[rung] = index
            ceiling = min(ceiling, max(target, 1.02 * end.state.peak))
            ends.append(end)
        near = [end for end in ends if end.state.peak <= ceiling]
        near = near or [Heuristic().finish(Task(self._initial, target).first())]
        return sorted(near, key=lambda end: end.state.extra_seconds)
