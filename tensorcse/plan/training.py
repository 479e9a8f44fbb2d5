"""Planning a forward and a backward pass as one program, with a BOUNDARY between them."""

from __future__ import annotations

import math
from collections.abc import Iterator

from tensorcse.plan import schedules
from tensorcse.plan.planner import Planner
from tensorcse.plan.state import State

_OPENINGS = ((0, 1.0), (4, 1.0), (4, 1.3), (8, 1.0), (16, 1.0), (16, 1.3))
"""What the target is divided by to tell wide values, and multiplied by for the search's aim."""


class TrainingPlanner(Planner):
    lowest_rungs = ()  # far below the floor, every value is wide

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
