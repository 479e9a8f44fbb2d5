"""Planning a forward and a backward pass as one program, with a BOUNDARY between them."""

from __future__ import annotations

import math
from collections.abc import Iterator

from tensorcse.plan import schedules
from tensorcse.plan.planner import Outcome, Planner
from tensorcse.plan.state import State

_OPENINGS = ((0, 1.0), (4, 1.0), (4, 1.3), (8, 1.0), (16, 1.0), (16, 1.3))
"""What the target is divided by to tell wide values, and multiplied by for the search's aim."""
_PATIENCE = 3  # rungs


class TrainingPlanner(Planner):
    spare_rungs = 2

    def openings(self, target: float) -> Iterator[State]:
        """A wide value is made again in the backward pass, so that regions can take both copies.

        That frees nothing by itself, so the search counts it as if it were in pieces already.
        """
        yield (start := self._initial)
        tried = set()
        for divisor, slack in _OPENINGS:
            wide = target / divisor if divisor else math.inf
            key = slack, sum(buffer.nbytes > wide for buffer in start.ends)
            if key not in tried:
                tried.add(key)
                state = schedules.made_again(start, wide)
                yield schedules.search(state, slack * target, wide=wide).take(state)

    def leanest(self) -> list[Outcome]:
        """Down the ladder for as long as that helps: far below the floor, every value is wide."""
        found, rung, stalled = [self.unplanned], 0, 0
        while stalled < _PATIENCE:
            least, rung = min(outcome.predicted for outcome in found), rung + 1
            found += map(self._outcome, self._rung(rung))
            has_gained = min(outcome.predicted for outcome in found) < 0.99 * least
            stalled = 0 if has_gained or least < self._target(rung) else stalled + 1
        return self._by_need(found)
