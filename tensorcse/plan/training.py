"""Planning a forward and a backward pass as one program, with a BOUNDARY between them."""

import math
from collections import Counter
from collections.abc import Iterator

from tensorcse.plan.decisions import Task
from tensorcse.plan.planner import Planner
from tensorcse.plan.policies.base import Heuristic
from tensorcse.plan.schedule import proposals
from tensorcse.plan.state import State

_SLACK = 1.3
_SEARCHES = ((0, 1.0), (4, 1.0), (4, _SLACK), (8, 1.0), (16, 1.0), (16, _SLACK))
"""What the target is divided by to tell wide values, and multiplied by for the search's aim."""
_RESTARTS = 9  # one for each level, down to a quarter of the need
_JUST_BELOW = 0.9


class TrainingPlanner(Planner):
    lowest_levels = ()  # far below the floor, every value is wide

    def restarts(self, level: int) -> Iterator[State]:
        """Wide from the size that holds most bytes. The search's results scatter with its aim."""
        counts = Counter(buffer.nbytes for buffer in self._initial.ends)
        wide = _JUST_BELOW * max(counts, key=lambda nbytes: nbytes * counts[nbytes], default=0)
        state = proposals.made_again(self._initial, wide)
        for target in map(self.target, range(level, level + _RESTARTS)):
            schedule = proposals.search(state, _SLACK * target, wide=wide).take(state)
            yield Heuristic().finish(Task(schedule, target).first()).state

    def schedules(self, target: float) -> Iterator[State]:
        """A wide value is made again in the backward pass, so that regions can take both copies.

        That frees nothing by itself, so the search counts it as if it were in pieces already.
        """
        yield (start := self._initial)
        tried = set()
        for divisor, slack in _SEARCHES:
            wide = target / divisor if divisor else math.inf
            key = slack, sum(buffer.nbytes > wide for buffer in start.ends)
            if key not in tried:
                tried.add(key)
                state = proposals.made_again(start, wide)
                yield proposals.search(state, slack * target, wide=wide).take(state)
