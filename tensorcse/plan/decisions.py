"""The decision process that every policy, search and trainer works on.

It walks from the first crowded slot to the last. At each it takes a viable move, or stops there
and leaves the slot as it is.
"""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tensorcse.plan.moves import Move
from tensorcse.plan.options import Option, first_crowded
from tensorcse.plan.state import State

Choice = int | None
"""The index of an option, or None to stop."""

_FLOOR_SHARE = 0.5  # of a peak that cannot be lowered; going lower elsewhere gains nothing
MISS, _PER_MISSED_SHARE = 0.5, 4.0  # in units of the program's time


@dataclass(eq=False)
class Task:
    """Bring the live bytes of `start` down to `goal`. Gives up at a slot above `ceiling`."""

    start: State
    goal: float
    ceiling: float = math.inf
    notes: dict[object, Any] = field(default_factory=dict)
    """What policies have worked out about it."""

    def first(self) -> Decision:
        return Decision(self, self.start, first_crowded(self.start.live, 0, self.goal), self.goal)

    def cost(self, extra_seconds: float, peak: float) -> float:
        """Lower is better: the share of time added, and a penalty for missing the goal."""
        added = extra_seconds / self.start.problem.timing.unplanned
        if peak <= self.goal:
            return added
        return added + MISS + _PER_MISSED_SHARE * math.log(peak / max(self.goal, 1))


class Preview(NamedTuple):
    """Where a choice leads. Paths that meet at one `place` have nearly the same future."""

    slot: int
    missed: float
    cost: float

    @property
    def place(self) -> tuple[int, int]:
        return self.slot, int(self.missed)


@dataclass(eq=False)
class Decision:
    """Attributes:

    slot: The crowded slot to decide about, or the number of slots at the end.
    target: The goal, unless a slot had to be left far above it.
    missed: The most bytes above the goal that were left behind, or zero.
    """

    task: Task
    state: State
    slot: int
    target: float
    missed: float = 0.0
    rounds: int = 1

    @property
    def done(self) -> bool:
        return self.slot == len(self.state.slots)

    @property
    def cost(self) -> float:
        peak = self.state.peak if self.done else self.missed
        return self.task.cost(self.state.extra_seconds, peak)

    @property
    def here(self) -> Preview:
        return Preview(self.slot, self.missed, self.cost)

    @cached_property
    def options(self) -> list[Option]:
        # Regions that reach the end of the program are costly to find, and rarely appear late.
        thorough, place = self.rounds.bit_count() == 1, (self.state, self.slot, self.target)
        return [
            o for kind in Move.__subclasses__() for o in kind.options(*place, thorough=thorough)
        ]

    @property
    def choices(self) -> list[Choice]:
        return [*range(len(self.options)), None]

    def preview(self, choice: Choice) -> Preview:
        """Without the work of taking it."""
        if choice is None:
            seconds, peak, slot = 0.0, float(self.state.live[self.slot]), self._past_plateau()
        else:
            features = self.options[choice].features
            seconds, slot = features.seconds, features.reach
            peak = features.peak if slot == features.last else 0.0  # its own pieces do not fit
        missed = max(self.missed, peak if peak > self.task.goal else 0.0)
        return Preview(slot, missed, self.task.cost(self.state.extra_seconds + seconds, missed))

    def after(self, choice: Choice, *, keep: bool = True) -> Decision:
        """Without `keep`, this decision's state is used up, which saves a copy."""
        slot, missed, _ = self.preview(choice)
        state, target = self.state, self._target_after(choice)
        if choice is not None:
            shared = keep or state is self.task.start
            state = self.options[choice].take(state.copy() if shared else state)
            slot = first_crowded(state.live, self.slot, target)
        return replace(
            self, state=state, slot=slot, target=target, missed=missed, rounds=self.rounds + 1
        )

    def _target_after(self, choice: Choice) -> float:
        left = float(self.state.live[self.slot]) if choice is None else 0.0
        return max(self.target, _FLOOR_SHARE * left)

    def _past_plateau(self) -> int:
        """What cannot be lowered at one slot is not worth trying at the next, unless higher."""
        live = self.state.live
        if live[self.slot] > self.task.ceiling:
            return len(live)
        return first_crowded(live, self.slot, float(np.maximum(live[self.slot], self.target)))
