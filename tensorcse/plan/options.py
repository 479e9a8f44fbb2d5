"""The viable regions at a crowded slot, each with the features that a policy judges it by."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from tensorcse.ir.axes import Region
from tensorcse.ir.program import Var
from tensorcse.plan.floods import Flood
from tensorcse.plan.moves import apply_region, is_anchored
from tensorcse.plan.regions import Growth
from tensorcse.plan.runtime import Holding
from tensorcse.plan.state import Bytes, Footprint, State

_LOOKAHEAD = 64  # kernels after the crowded slot at which a region may end
_ENDS, _STARTS, _SEEDS = 8, 6, 3
_SMALLEST_SHARE_OF_TARGET = 1 / 16  # smaller pieces would cost time and free next to nothing
_FINER_TRIPS = 1 / 8  # of the most pieces; more than a target needs may suit the caches
_FEWEST_FINER_TRIPS = 8
_WORTH_FINER = 0.02  # of a region's time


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
    width = _LOOKAHEAD
    while slot < len(live):
        if (found := np.flatnonzero(live[slot : slot + width] > target)).size:
            return slot + int(found[0])
        slot, width = slot + width, 2 * width
    return len(live)


def excess(live: Bytes, target: float) -> float:
    return float(np.maximum(live - target, 0).sum())


def chunkings(state: State, slot: int, target: float, *, to_the_end: bool) -> Iterator[Option]:
    """Regions that span `slot`, each in the fewest pieces that fit the target."""
    if state.problem.is_training:
        yield from _floods(state, slot, target)
        return
    for end in _ends(state, slot, to_the_end):
        (output,) = state.binding(end).defines()
        for axis, length in enumerate(state.problem.sample.shape(output)):
            for region in _regions_to(state, output, axis, slot) if length > 1 else ():
                if option := _chunking(
                    state, region, state.footprint(region), slot, target, apply_region
                ):
                    yield option


def _floods(state: State, slot: int, target: float) -> Iterator[Option]:
    """From the largest values that live within one pass."""
    last, seen = len(state.slots) - 1, set()
    passing = (
        b
        for b in state.alive_at(slot)
        if state.blockers[b.start] == state.blockers[min(state.ends[b], last)]
        and state.ends[b] <= last
    )
    for buffer in islice((b for b in passing if state.users.get(b.value)), _SEEDS):
        for axis, length in enumerate(state.problem.sample.shape(buffer.value)):
            for found in Flood(state, buffer.value, axis) if length > 1 else ():
                region = found.region
                key = tuple((var, region.cuts[var].axis) for var in sorted(region.cuts, key=id))
                if key not in seen and found.first <= slot <= found.last:
                    seen.add(key)
                    if option := _chunking(
                        state, region, found.footprint(state), slot, target, found.apply
                    ):
                        yield option


def _ends(state: State, slot: int, to_the_end: bool) -> list[int]:
    """A region should end where little is live, since its output exists whole."""

    def can_end(end: int) -> bool:
        binding = state.slots[end]
        if binding is None or len(binding.defines()) != 1:
            return False
        step = state.steps[binding]
        own = step.repeatable and step.usage.holding is Holding.OWN
        return own and state.problem.runtime.may_slice(binding.defines()[0])

    def made(end: int) -> int:
        return state.problem.sample.nbytes(state.binding(end).defines()[0])

    def leanest(slots: range, count: int) -> list[int]:
        near = [end for end, _ in zip(filter(can_end, slots), range(_LOOKAHEAD), strict=False)]
        lows = np.minimum.accumulate(state.held[near])
        records = [end for i, end in enumerate(near) if i == 0 or lows[i] < lows[i - 1]]
        waists = [end for end in near if state.held[end] <= 1.05 * made(end)]
        return [
            *records[:count],
            *waists[:count],
            *sorted(near, key=state.held.__getitem__)[:count],
        ]

    ends = leanest(range(slot, len(state.slots)), _ENDS)
    if to_the_end:
        ends += leanest(range(len(state.slots) - 1, slot, -1), 3)
    return list(dict.fromkeys(ends))


def _regions_to(state: State, output: Var, axis: int, slot: int) -> Iterator[Region]:
    yield from (regions := list(_regions(Growth(state, output, axis), slot)))
    # Past a reshape to [batch, 256] a piece is whole sequences, and a small batch has few.
    runtime = state.problem.runtime
    if any(r.alignment > 1 and runtime.most_trips(r) < runtime.most_pieces for r in regions):
        yield from _regions(Growth(state, output, axis, by_rows=True), slot)


def _regions(growth: Growth, slot: int) -> Iterator[Region]:
    """The sizes at which a growing region spans `slot`, and its reads are at a local low."""
    stops = [(count, nbytes) for count, nbytes in growth if growth.first_slot() <= slot]
    narrow = [
        count
        for i, (count, nbytes) in enumerate(stops)
        if nbytes <= stops[max(i - 1, 0)][1] and (i + 1 == len(stops) or nbytes < stops[i + 1][1])
    ]
    picked = narrow[:_STARTS] + [
        narrow[i] for i in range(_STARTS, len(narrow)) if i.bit_count() == 1
    ]
    for count in dict.fromkeys([*picked, *narrow[-1:], *(count for count, _ in stops[-1:])]):
        if is_anchored(region := growth.region(count)):
            yield region


def _chunking(
    state: State,
    region: Region,
    footprint: Footprint,
    slot: int,
    target: float,
    apply: Callable[[State, Region], State],
) -> Option | None:
    room = target - footprint.live[-1] - footprint.fixed
    room = max(room, footprint.joining - footprint.fixed, target * _SMALLEST_SHARE_OF_TARGET)
    rows = room / max(footprint.inner, 1) * region.length - 2 * region.halo
    runtime, length = state.problem.runtime, (region.output.type.shape or ())[region.axis]
    least = runtime.least_rows(length) * region.alignment
    if least >= region.length or (most := runtime.most_trips(region)) < 2:
        return None
    stored = (var for var in region.cuts if state.holding(var) is Holding.OWN)
    widest = max(map(state.problem.sample.nbytes, stored), default=0)
    rows = min(rows, runtime.widest_piece / max(widest, 1) * region.length)
    rows = max(rows, region.halo, least, region.length / most)
    units, step = math.ceil(region.length / region.alignment), region.alignment
    trips = max(2, math.ceil(units / max(1, int(rows // step))))
    trips = trips if most == runtime.most_pieces else min(trips, most)
    region = replace(region, piece=math.ceil(units / trips) * step)
    live, first = footprint.live.copy(), footprint.first
    live[-1] = footprint.peak(region.share)
    peak = max(live[-1], live[slot - first])
    before = state.live[first : first + len(live)]
    relief = excess(before, target) - excess(live, target)
    if relief <= 0 or live[slot - first] >= state.live[slot] or peak >= before.max():
        return None
    timing = state.problem.timing
    whole = sum(timing.seconds(state.steps[member]) for member in region.members)
    seconds = timing.chunking(state, region)
    finest = max(_FEWEST_FINER_TRIPS, runtime.most_pieces * _FINER_TRIPS)
    while (trips := 2 * trips) <= min(most, finest):
        finer = replace(region, piece=math.ceil(units / trips) * step)
        if finer.piece < max(least, region.halo):
            break
        if (faster := timing.chunking(state, finer)) > seconds - _WORTH_FINER * whole:
            break
        region, seconds = finer, faster
    reach = first + first_crowded(live, slot - first, target)
    if reach == (end := first + len(live)):
        reach = first_crowded(state.live, end, target)

    features = Features(seconds, relief, float(peak), reach, end - 1, whole, region.trips)
    return Option(features, lambda state: apply(state, region))
