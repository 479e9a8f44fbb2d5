"""From a budget to a plan."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from tensorcse.plan.decisions import Decision, Task
from tensorcse.plan.moves import Move, Reserve
from tensorcse.plan.policies.base import Heuristic, Policy
from tensorcse.plan.problem import Problem
from tensorcse.plan.schedule import proposals
from tensorcse.plan.state import State
from tensorcse.support.text import show_bytes, show_shape

LEVEL_RATIO, _MAX_LEVELS, _LOWEST_LEVEL = 0.85, 8, 30  # each target is this share of the one before


@dataclass(eq=False)
class Outcome:
    """A planned program, and the working memory that it is predicted to need."""

    state: State
    predicted: int

    @staticmethod
    def of(state: State) -> Outcome:
        problem = state.problem
        return Outcome(state, problem.runtime.working_memory(state.planned(), problem.sample))

    @property
    def key(self) -> tuple[Move, ...]:
        return self.state.moves

    @property
    def seconds(self) -> float:
        return self.state.seconds

    @property
    def description(self) -> str:
        planned, regions = self.state.planned(), self.state.regions
        parts = []
        if regions:
            parts.append(f"{len(regions)} regions in {sum(r.tiling.trips for r in regions)} pieces")
        if planned.recomputed:
            parts.append(f"{len(planned.recomputed)} recomputed")
        if planned.reserved:
            parts.append("reserved")
        return ", ".join(parts) or ("reordered" if planned.reordered else "simplified")

    def largest_tensor(self) -> str:
        """At the peak, as the end of a message."""
        state = self.state
        for buffer in state.alive_at(int(state.live.argmax())) if state.slots else ():
            shape = show_shape(state.problem.sample.shape(buffer.value))
            return (
                f", set by the tensor {buffer.value.name!r} {shape} of {show_bytes(buffer.nbytes)}"
            )
        return ""


class Planner:
    """Plans for ever lower targets of live bytes, and asks the runtime what each plan needs.

    Each level's target is 15% below the last's. An allocator's waste is too erratic to aim at
    directly. What has been found is remembered, since a budget may take several attempts.
    """

    lowest_levels: tuple[int, ...] = (_LOWEST_LEVEL,)
    """Targets far below any floor, which give the finest pieces."""

    def __init__(self, problem: Problem, policy: Policy) -> None:
        self._problem, self._policy = problem, policy
        self._initial = State.initial(problem)
        self.top: float = self._initial.peak  # the target of level 0
        self._levels = {0: [self._initial]}
        self._hopeless: dict[int, int] = {0: 0}  # by level, how many schedules could not reach it
        self._outcomes: dict[tuple[Move, ...], Outcome] = {}
        self.unplanned = self.outcome(self._initial)

    def within(self, budget: float) -> Outcome:
        """The fastest plan found that is predicted to fit, or else the leanest."""
        if self.unplanned.predicted <= budget:
            return self.unplanned
        best = None
        for states in self._levels_from(budget):
            seconds = math.inf if best is None else best.state.extra_seconds
            hopeful = (s for s in states if s.peak <= budget and s.extra_seconds < seconds)
            outcomes = (outcome for state in hopeful for outcome in self._variants(state))
            found = next((outcome for outcome in outcomes if outcome.predicted <= budget), None)
            if best is not None:  # one more level is tried, for a cheaper way down
                return found or best
            best = found
        return best or self.leanest()[0]

    def promising(self, budget: float, count: int) -> list[Outcome]:
        """The fastest plans that are predicted to fit, with each state at most once."""
        found = [best := self.within(budget)]
        for states in (
            islice(self._levels_from(budget), _MAX_LEVELS // 2) if best.state.moves else ()
        ):
            variants = ((o for o in self._variants(s) if o.predicted <= budget) for s in states)
            found += filter(None, (next(fitting, None) for fitting in variants))
        return sorted(dict.fromkeys(found), key=lambda outcome: outcome.seconds)[:count]

    def leanest(self) -> list[Outcome]:
        """The fastest of the plans at the floor, and then the others by their need."""
        lowest = self.level(_LOWEST_LEVEL)
        floor = min(state.peak for state in lowest)
        states = [
            *lowest,
            *(state for level in self._levels_from(floor / LEVEL_RATIO**2) for state in level),
        ]
        found = [self.unplanned]
        for state in sorted(states, key=lambda state: state.peak):
            if state.peak < min(outcome.predicted for outcome in found):
                found += self._variants(state)
        near = 1.02 * min(outcome.predicted for outcome in found)
        return sorted(found, key=lambda o: (max(o.predicted, near), o.state.extra_seconds))

    def restarts(self, level: int) -> Iterator[State]:
        """Further plans from that level down, too slow to be of use but for the least."""
        yield from ()

    def schedules(self, target: float) -> Iterator[State]:
        return proposals.schedules(self._initial, target)

    def outcome(self, state: State) -> Outcome:
        if state.moves not in self._outcomes:
            self._outcomes[state.moves] = Outcome.of(state)
        return self._outcomes[state.moves]

    def _variants(self, state: State) -> Iterator[Outcome]:
        yield (plain := self.outcome(state))
        for nbytes in self._problem.runtime.reservations(plain.predicted):
            yield self.outcome(Reserve(nbytes).apply(state))

    def _levels_from(self, budget: float) -> Iterator[list[State]]:
        share = max(budget, 1) / max(self.top, 1)
        first = min(max(0, math.ceil(math.log(share, LEVEL_RATIO))), _LOWEST_LEVEL)
        for level in range(first, min(first + _MAX_LEVELS, _LOWEST_LEVEL) + 1):
            yield (states := self.level(level))
            if self.target(level - 2) < min(state.peak for state in states):
                return

    def target(self, level: int) -> float:
        return self.top * LEVEL_RATIO**level

    def level(self, level: int) -> list[State]:
        """The policy's plans for the target, fastest first."""
        if level not in self._levels:
            scouted = self._scout(level)
            states = [end.state for end in scouted]
            if not isinstance(self._policy, Heuristic):
                own = self._policy.finish(scouted[0].task.first()).state
                states = [own, *states] if self._policy.guarded else [own]
            self._levels[level] = sorted(states, key=lambda state: state.extra_seconds)
        return self._levels[level]

    def _scout(self, level: int) -> list[Decision]:
        """The schedules from which the heuristic reaches the target, or comes nearest to it."""
        target = self.target(level)
        hopeless = max(count for higher, count in self._hopeless.items() if higher < level)
        self._hopeless[level] = hopeless
        ends: list[Decision] = []
        ceiling = math.inf
        schedules = self.schedules(target)
        limit = None if self._policy.may_merge is None else 1
        for index, schedule in islice(enumerate(schedules), hopeless, limit):
            end = Heuristic().finish(Task(schedule, target, 2 * ceiling).first())
            if end.state.peak <= target < ceiling:
                self._hopeless[level] = index
            ceiling = min(ceiling, max(target, 1.02 * end.state.peak))
            ends.append(end)
        near = [end for end in ends if end.state.peak <= ceiling]
        near = near or [Heuristic().finish(Task(self._initial, target).first())]
        return sorted(near, key=lambda end: end.state.extra_seconds)
