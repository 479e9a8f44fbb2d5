"""The regions that are worth weighing at a crowded slot, and the size of their pieces."""

import math
from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np

from tensorcse.ir.program import Var
from tensorcse.ir.regions import has_sums
from tensorcse.plan.options import Features, excess, first_crowded
from tensorcse.plan.regions.candidate import Candidate
from tensorcse.plan.regions.finder import Finder
from tensorcse.plan.regions.footprint import footprint
from tensorcse.plan.runtime import Holding
from tensorcse.plan.state import State

_LOOKAHEAD = 64  # kernels after the crowded slot at which a region may end
_ENDS, _STARTS, _SEEDS = 8, 6, 3
_SMALLEST_SHARE_OF_TARGET = 1 / 16  # smaller pieces would cost time and free next to nothing
_FINER_TRIPS = 1 / 8  # of the most pieces; more than a target needs may suit the caches
_FEWEST_FINER_TRIPS = 8
_WORTH_FINER = 0.02  # of a region's time

Proposal = tuple[Features, Candidate]


def proposals(state: State, slot: int, target: float, *, to_the_end: bool) -> list[Proposal]:
    """Regions that span `slot`, each in the fewest pieces that fit the target.

    In training nearly every value has two readers, so no region would get far upstream.
    """

    def sized(regions: Iterable[Candidate]) -> list[Proposal]:
        return [found for region in regions if (found := _sized(state, region, slot, target))]

    def fits(found: list[Proposal]) -> bool:
        return any(features.peak <= target for features, _ in found)

    if state.problem.is_training:
        return sized(_around_widest(state, slot, _SEEDS))
    found = sized(
        region
        for end in _ends(state, slot, to_the_end)
        for region in _ending_in(state, state.binding(end).defines()[0], slot)
    )
    if not fits(found):
        wider = list(_around_widest(state, slot, 1))

        def gaining(regions: Iterable[Candidate]) -> list[Proposal]:
            """A long one may lower a later, higher peak, and keep better regions out of it."""
            return [proposal for proposal in sized(regions) if proposal[0].peak < state.live[slot]]

        found += gaining(region for region in wider if region.outputs[1:] and not has_sums(region))
        # Last, since a sum in pieces rounds differently.
        if state.problem.may_sum and not fits(found):
            found += gaining(filter(has_sums, wider))
    return found


def _around_widest(state: State, slot: int, seeds: int) -> Iterator[Candidate]:
    """From the largest values that live within one pass."""
    last, seen = len(state.slots) - 1, set()
    passing = (
        b
        for b in state.alive_at(slot)
        if state.ends[b] <= last and state.blockers[b.start] == state.blockers[state.ends[b]]
    )
    for buffer in islice((b for b in passing if state.users.get(b.value)), seeds):
        for axis, length in enumerate(state.problem.sample.shape(buffer.value)):
            for region in Finder(state, buffer.value, axis).around() if length > 1 else ():
                key = frozenset((var, cut.axis) for var, cut in region.cuts.items())
                if key not in seen and region.slots[0] <= slot <= region.slots[-1]:
                    seen.add(key)
                    yield region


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


def _ending_in(state: State, output: Var, slot: int) -> Iterator[Candidate]:
    runtime = state.problem.runtime
    for axis, length in enumerate(state.problem.sample.shape(output)):
        if length < 2:
            continue
        yield from (regions := _upstream(Finder(state, output, axis), slot))
        # Past a reshape to [batch, 256] a piece is whole sequences, and a small batch has few.
        coarse = (region for region in regions if region.tiling.alignment > 1)
        if any(runtime.most_trips(region) < runtime.most_pieces for region in coarse):
            yield from _upstream(Finder(state, output, axis), slot, by_rows=True)


def _upstream(finder: Finder, slot: int, *, by_rows: bool = False) -> list[Candidate]:
    """Those that span `slot`, and begin where their inputs are at a local low."""
    stops = [stop for stop in finder.upstream(by_rows=by_rows) if stop.slot <= slot]
    sizes = [math.inf, *(stop.input_bytes for stop in stops), math.inf]
    narrow = [stop for i, stop in enumerate(stops) if sizes[i] >= sizes[i + 1] < sizes[i + 2]]
    picked = [stop for i, stop in enumerate(narrow) if i < _STARTS or i.bit_count() == 1]
    regions = map(finder.from_stop, dict.fromkeys([*picked, *narrow[-1:], *stops[-1:]]))
    return list(filter(None, regions))


def _sized(state: State, region: Candidate, slot: int, target: float) -> Proposal | None:
    runtime, timing = state.problem.runtime, state.problem.timing
    size, length, _, halo, step = region.tiling
    least = runtime.least_rows(size) * step
    if least >= length or (most := runtime.most_trips(region)) < 2:
        return None
    needs = footprint(state, region)
    room = target - needs.live[-1] - needs.fixed
    room = max(room, needs.joining - needs.fixed, target * _SMALLEST_SHARE_OF_TARGET)
    rows = room / max(needs.inner, 1) * length - 2 * halo
    stored = (var for var in region.cuts if state.holding(var) is Holding.OWN)
    widest = max(map(state.problem.sample.nbytes, stored), default=0)
    rows = min(rows, runtime.widest_piece / max(widest, 1) * length)
    rows = max(rows, halo, least, length / most)
    units = math.ceil(length / step)
    trips = max(2, math.ceil(units / max(1, int(rows // step))))
    trips = trips if most == runtime.most_pieces else min(trips, most)
    region = region.in_pieces_of(math.ceil(units / trips) * step)
    live, first = needs.live.copy(), region.slots[0]
    live[-1] = needs.peak(region.tiling.share)
    peak = max(live[-1], live[slot - first])
    before = state.live[first : first + len(live)]
    relief = excess(before, target) - excess(live, target)
    if relief <= 0 or live[slot - first] >= state.live[slot] or peak >= before.max():
        return None
    whole = sum(timing.seconds(state.steps[member]) for member in region.members)
    seconds = timing.chunking(state, region)
    finest = max(_FEWEST_FINER_TRIPS, runtime.most_pieces * _FINER_TRIPS)
    while (trips := 2 * trips) <= min(most, finest):
        finer = region.in_pieces_of(math.ceil(units / trips) * step)
        if finer.tiling.piece < max(least, halo):
            break
        if (faster := timing.chunking(state, finer)) > seconds - _WORTH_FINER * whole:
            break
        region, seconds = finer, faster
    reach = first + first_crowded(live, slot - first, target)
    if reach == (end := first + len(live)):
        reach = first_crowded(state.live, end, target)
    return Features(
        seconds, relief, float(peak), reach, end - 1, whole, region.tiling.trips
    ), region
