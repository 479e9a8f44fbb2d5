"""The viable moves at a state, each with the features that a policy judges it by."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tensorcse.ir.axes import Region
from tensorcse.ir.program import Atom, Binding
from tensorcse.plan import scheduling
from tensorcse.plan.moves import Schedule, apply_region, is_anchored
from tensorcse.plan.regions import Growth
from tensorcse.plan.runtime import Holding
from tensorcse.plan.state import Buffer, Bytes, State

_LOOKAHEAD = 64  # kernels after the crowded slot at which a region may end
_ENDS, _STARTS = 8, 6
_SMALLEST_SHARE_OF_TARGET = 1 / 16  # smaller pieces would cost time and free next to nothing
_LONGEST_CHAIN = 48
_MAX_RECOMPUTED_VALUES = 6
_FINER_TRIPS = 1 / 8  # of the most pieces; more than a target needs may suit the caches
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


def _excess(live: Bytes, target: float) -> float:
    return float(np.maximum(live - target, 0).sum())


def chunkings(state: State, slot: int, target: float, *, to_the_end: bool) -> Iterator[Option]:
    """Regions that span `slot`, each in the fewest pieces that fit the target."""
    for end in _ends(state, slot, to_the_end):
        (output,) = _binding(state, end).defines()
        for axis, length in enumerate(state.problem.sample.shape(output)):
            for region in _regions(Growth(state, output, axis), slot) if length > 1 else ():
                if option := _chunking(state, region, slot, target):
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
        return state.problem.sample.nbytes(_binding(state, end).defines()[0])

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


def _chunking(state: State, region: Region, slot: int, target: float) -> Option | None:
    footprint = state.footprint(region)
    room = target - footprint.live[-1] - footprint.fixed
    room = max(room, footprint.joining - footprint.fixed, target * _SMALLEST_SHARE_OF_TARGET)
    rows = room / max(footprint.inner, 1) * region.length - 2 * region.halo
    runtime, length = state.problem.runtime, (region.output.type.shape or ())[region.axis]
    least = runtime.least_rows(length) * region.alignment
    if least >= region.length:
        return None
    rows = max(rows, region.halo, least, region.length / runtime.most_pieces)
    units, step = math.ceil(region.length / region.alignment), region.alignment
    trips = max(2, math.ceil(units / max(1, int(rows // step))))
    region = replace(region, piece=math.ceil(units / trips) * step)
    live, first = footprint.live.copy(), footprint.first
    live[-1] = footprint.peak(region.share)
    peak = max(live[-1], live[slot - first])
    before = state.live[first : first + len(live)]
    relief = _excess(before, target) - _excess(live, target)
    if relief <= 0 or live[slot - first] >= state.live[slot] or peak >= before.max():
        return None
    timing = state.problem.timing
    whole = sum(timing.seconds(state.steps[member]) for member in region.members)
    seconds = timing.chunking(state, region)
    while (trips := 2 * trips) <= runtime.most_pieces * _FINER_TRIPS:
        finer = replace(region, piece=math.ceil(units / trips) * step)
        if finer.piece < max(least, region.halo):
            break
        if (faster := timing.chunking(state, finer)) > seconds - _WORTH_FINER * whole:
            break
        region, seconds = finer, faster
    reach = first + first_crowded(live, slot - first, target)
    if reach == (end := first + len(live)):
        reach = first_crowded(state.live, end, target)

    def take(state: State) -> State:
        apply_region(state, region)
        return state

    features = Features(seconds, relief, float(peak), reach, end - 1, whole, region.trips)
    return Option(features, take)


def openings(state: State, target: float) -> Iterator[State]:
    """As it is; with more and more cheap values recomputed; and in a searched order.

    Recomputing a cheap value frees nothing by itself, but lets regions make their own pieces.
    """
    yield (current := state)
    for _ in range(_MAX_RECOMPUTED_VALUES):
        if (option := recomputation(current, target, cheap_only=True)) is None:
            break
        yield (current := option.take(current))
    if (option := search(state, target)).features.relief > 0:
        yield option.take(state)


def recomputation(state: State, target: float, *, cheap_only: bool) -> Option | None:
    """Give each user its own copy of the value that is held in vain for the most crowded slots."""
    crowded = np.concatenate([[0], np.cumsum(state.live > target)])

    def waste(buffer: Buffer) -> float:
        end = min(state.ends[buffer], len(state.slots) - 1)
        return float(buffer.nbytes * (crowded[end] - crowded[min(buffer.start + 1, end)]))

    kernels, sources = _kernels(state)
    for buffer in sorted(state.ends, key=waste, reverse=True)[:_ENDS]:
        users = [slot for slot in kernels if buffer.start in sources[slot]]
        if not waste(buffer) or state.ends[buffer] == len(state.slots) or len(users) < 2:
            continue
        if chain := _chain(state, buffer, sources, cheap_only):
            order = [
                step
                for slot in kernels
                if slot != buffer.start
                and not (slot in chain and _only_feeds(slot, chain, sources))
                for step in ([*chain, slot] if slot in users else [slot])
            ]
            return _rescheduled(state, order, target)
    return None


def _only_feeds(slot: int, chain: list[int], sources: dict[int, list[int]]) -> bool:
    readers = [reader for reader, read in sources.items() if slot in read]
    return all(r in chain and (r == chain[-1] or _only_feeds(r, chain, sources)) for r in readers)


def _chain(
    state: State, buffer: Buffer, sources: dict[int, list[int]], cheap_only: bool
) -> list[int]:
    """The fewest kernels that make the buffer again from far less than its own size."""
    end = state.ends[buffer]

    def kept_longer(slot: int) -> int:
        buffers = state.buffers_of(_binding(state, slot).defines())
        return sum(b.nbytes for b in buffers if state.ends[b] < end)

    chain: list[int] = []
    leaves, slot = set[int](), buffer.start
    while len(chain) < _LONGEST_CHAIN:
        binding = _binding(state, slot)
        step = state.steps[binding]
        returned = any(len(state.slots) in state.users.get(var, ()) for var in binding.defines())
        if not step.repeatable or step.pinned or returned:
            break
        if cheap_only and state.problem.is_heavy(binding):
            break
        chain.append(slot)
        leaves = (leaves | set(sources[slot])) - set(chain)
        if 3 * sum(map(kept_longer, leaves)) <= buffer.nbytes:
            return sorted(chain)
        slot = max(sorted(leaves), key=kept_longer)
    return []


def search(state: State, target: float) -> Option:
    """Reorder and recompute as far as a short search finds worthwhile."""
    kernels, sources = _kernels(state)
    number = {slot: index for index, slot in enumerate(kernels)}
    bindings = [_binding(state, slot) for slot in kernels]
    steps = [state.steps[binding] for binding in bindings]
    barriers = any(map(state.problem.dialect.is_barrier, bindings))
    dag = scheduling.Dag(
        size=[
            sum(b.nbytes for b in state.buffers_of(x.defines()) if b.start == s)
            for s, x in zip(kernels, bindings, strict=True)
        ],
        cost=list(map(state.problem.timing.seconds, steps)),
        inputs=[[number[source] for source in sources[slot]] for slot in kernels],
        workspace=[step.usage.workspace for step in steps],
        kept=frozenset(number[slot] for slot in sources[len(state.slots)]),
        once=frozenset(i for i, step in enumerate(steps) if not step.repeatable),
        fixed=frozenset(i for i, step in enumerate(steps) if step.pinned or barriers),
    )
    order = scheduling.search(dag, int(target), effort=scheduling.QUICK_EFFORT)
    return _rescheduled(state, [kernels[index] for index in order], target)


def _rescheduled(state: State, order: list[int], target: float) -> Option:
    new = Schedule(tuple(state.steps[_binding(state, slot)].label for slot in order)).apply(state)
    return leading_to(new, state, target)


def leading_to(new: State, old: State, target: float) -> Option:
    relief = _excess(old.live, target) - _excess(new.live, target)
    features = Features(new.extra_seconds - old.extra_seconds, relief, new.peak)
    return Option(features, lambda _: new)


def _binding(state: State, slot: int) -> Binding:
    binding = state.slots[slot]
    assert binding is not None
    return binding


def _kernels(state: State) -> tuple[list[int], dict[int, list[int]]]:
    """The slots that a schedule lists, and those that each reads; the results read as one more."""
    reach: dict[Atom, list[int]] = {}
    sources: dict[int, list[int]] = {}
    for slot in range(len(state.slots)):
        binding = _binding(state, slot)
        step = state.steps[binding]
        read = list(dict.fromkeys(s for atom in binding.uses() for s in reach.get(atom, ())))
        holding = step.usage.holding
        if (
            holding is Holding.OWN
            or step.pinned
            or not step.repeatable
            or (holding is Holding.RESIDENT and read)
        ):
            sources[slot] = read
            read = [slot] if holding in (Holding.OWN, Holding.RESIDENT) else [slot, *read]
        reach.update(dict.fromkeys(binding.defines(), read))
    kernels = list(sources)
    sources[len(state.slots)] = list({s: 0 for atom in state.results for s in reach.get(atom, ())})
    return kernels, sources
