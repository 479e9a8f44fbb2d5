"""A move that a policy may take at a crowded slot, with the features that it is judged by."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorcse.plan.state import Bytes, State


class Features(NamedTuple):
    """What a move would do.

    Attributes:
        seconds: The time that it adds.
        relief: By how much the bytes above the target fall, summed over all slots.
        peak: The most bytes that are then live at the slots that the move is about.
        reach: The first slot that is then still crowded, or the number of slots.
        last: The last slot that it changes.
        replaced: The time of the work that it changes.
        trips: How many times it runs that work.
    """

    seconds: float
    relief: float
    peak: float
    reach: int = 0
    last: int = 0
    replaced: float = 0.0
    trips: int = 1


@dataclass
class Option:
    """`take` gets the state that the option was found in, or a copy, and may change it."""

    features: Features
    take: Callable[[State], State]


def first_crowded(live: Bytes, slot: int, target: float) -> int:
    """From `slot` on; the number of slots if there is none."""
    width = 64
    while slot < len(live):
        if (found := np.flatnonzero(live[slot : slot + width] > target)).size:
            return slot + int(found[0])
        slot, width = slot + width, 2 * width
    return len(live)


def excess(live: Bytes, target: float) -> float:
    return float(np.maximum(live - target, 0).sum())
