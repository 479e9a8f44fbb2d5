"""Regions with several results, some of them sums over the pieces, as a backward pass needs.

A flood spreads from one large value to its producer and all its users, and on through their largest
values, so that none of those ever exists whole.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tensorcse.ir import sizes
from tensorcse.ir.axes import Cut, Region
from tensorcse.ir.program import Atom, Binding, Var
from tensorcse.ir.sizes import Size
from tensorcse.plan import passages
from tensorcse.plan.coverage import stored, summed
from tensorcse.plan.moves import Chunk, is_anchored
from tensorcse.plan.problem import Step
from tensorcse.plan.runtime import Holding, Usage
from tensorcse.plan.state import Footprint, State, coverage

_MOST_MEMBERS, _LONGEST_LIFE = 100, 120  # the second in slots; a value held longer stays whole
_SMALLEST_SHARE = 1 / 16  # of the seed's size, for a value to be worth taking in
_GROWTH = 1.6  # among values of one size, how much larger each region is than the one before


class _Cuts(NamedTuple):
    """Of one member. A result that is left out is a sum."""

    results: dict[Atom, Cut]
    operands: tuple[Cut | None, ...]


@dataclass
class Flooded:
    """A region in the slots from `first` to `last`. `tail` are others that must wait for it."""

    region: Region
    first: int
    last: int
    tail: list[Binding]

    def footprint(self, state: State) -> Footprint:
        """Only the region's own step is estimated; `apply` counts the others again."""
        region, nbytes, count = self.region, state.problem.sample.nbytes, self.last - self.first + 1
        moved = [*region.members, *self.tail]
        made = {var for binding in moved for var in binding.defines()}
        read = set(state.buffers_of(atom for binding in moved for atom in binding.uses()))
        live = np.zeros(count)
        spans = []
        for buffer, end in state.ends.items():
            if buffer.value in region.cuts:
                spans.append((buffer.start, min(end, self.last), buffer.nbytes))
            elif buffer.value not in made and buffer.start <= self.last:
                live[-1] += buffer.nbytes * (end > self.last or buffer in read)
        offsets = [_slot(state, member) - self.first for member in region.members]
        scratch = [state.scratch(_slot(state, member), member) for member in region.members]
        inner = float((coverage(spans, self.first, count)[offsets] + scratch).max())
        inner += sum(nbytes(v) for v in region.outputs if state.holding(v) is Holding.FUSED)
        fixed = sum(nbytes(var) * (1 + (var not in region.cuts)) for var in region.outputs)
        fixed += sum(nbytes(a) for a, _ in region.inputs() if state.holding(a) is Holding.FUSED)
        return Footprint(self.first, live, live, inner, fixed, 0)

    def apply(self, state: State, region: Region) -> State:
        """`region` is this one, cut into pieces."""
        footprint, nbytes = self.footprint(state), state.problem.sample.nbytes
        workspace = footprint.fixed + footprint.inner * region.share
        usage = Usage(workspace=int(workspace) - sum(map(nbytes, region.outputs)))
        binding, moved = region.as_binding(), {*region.members, *self.tail}
        span = state.slots[self.first : self.last + 1]
        order = [*(b for b in span if b is not None and b not in moved), binding, *self.tail]
        slots = state.slots.copy()
        slots[self.first : self.last + 1] = [*[None] * (len(span) - len(order)), *order]
        step = Step(binding, state.steps[region.members[-1]].label, usage)
        new = State(state.problem, slots, state.results, {**state.steps, binding: step})
        new.moves, new.originals = (*state.moves, Chunk.of(region, state)), state.originals
        new.extra_seconds = state.extra_seconds + state.problem.timing.chunking(state, region)
        return new


class Flood:
    def __init__(self, state: State, seed: Var, axis: int) -> None:
        self._state, self._seed = state, seed
        self._members: dict[Binding, _Cuts] = {}
        cut = state.problem.cuts.setdefault(Cut(axis), Cut(axis))
        self._pending: list[tuple[float, int, Atom, Cut]] = [(-math.inf, 0, seed, cut)]
        self._seen: set[Atom] = {seed}

    def __iter__(self) -> Iterator[Flooded]:
        """Ever larger regions: whenever smaller values are next, and now and then between."""
        offered, seed = 0, self._state.problem.sample.nbytes(self._seed)
        level = float(seed)
        while True:
            size, count = -self._pending[0][0] if self._pending else 0, len(self._members)
            is_last = count >= _MOST_MEMBERS or size <= seed * _SMALLEST_SHARE
            is_due = is_last or size < 0.7 * level or count > _GROWTH * offered + 8
            if is_due and count > offered and (is_last or size < math.inf):
                if not self._close():
                    return
                offered = len(self._members)
                yield from filter(None, [self._flooded()])
            if is_last:
                return
            level = min(level, size)
            self._absorb(*heapq.heappop(self._pending)[2:])

    def _absorb(self, value: Atom, cut: Cut) -> None:
        """All that make or read the value join, or none does."""
        state = self._state
        if value not in state.place or len(state.slots) in state.users.get(value, ()):
            return
        slots = [state.place[value], *state.users.get(value, ())]
        if state.blockers[slots[0]] != state.blockers[max(slots)]:
            return
        if self._members and max(slots) - slots[0] > _LONGEST_LIFE:
            return
        new = {
            b: self._cuts_for(b, value, cut)
            for b in map(state.binding, slots)
            if b not in self._members
        }
        self._add(new)

    def _close(self) -> bool:
        """Whatever lies on a path from one member to another has to join too."""
        for binding in self._between(self._members):
            makers = ((atom, self._state.producer(atom)) for atom in binding.uses())
            atom, maker = next(
                (atom, each) for atom, each in makers if each and each in self._members
            )
            cut = self._members[maker].results.get(atom)
            if cut is None or not self._add({binding: self._cuts_for(binding, atom, cut)}):
                return False
        return True

    def _add(self, candidates: dict[Binding, _Cuts | None]) -> bool:
        state = self._state
        new = {binding: cuts for binding, cuts in candidates.items() if cuts is not None}
        if len(new) < len(candidates):
            return False
        members = self._members | new
        if not all(self._agrees(binding, members) for binding in new):
            return False
        self._members = members
        for binding, cuts in new.items():
            for atom, own in (
                *cuts.results.items(),
                *zip(binding.operands, cuts.operands, strict=True),
            ):
                if atom is not None and own is not None and atom not in self._seen:
                    self._seen.add(atom)
                    is_view = atom in cuts.results and state.holding(atom) is Holding.VIEW
                    size = math.inf if is_view else state.problem.sample.nbytes(atom)
                    heapq.heappush(self._pending, (-size, len(self._seen), atom, own))
        return True

    def _span(self, members: Collection[Binding]) -> list[Binding]:
        slots = [_slot(self._state, member) for member in members]
        return list(filter(None, self._state.slots[min(slots) : max(slots) + 1]))

    def _between(self, members: Collection[Binding]) -> list[Binding]:
        """The others on a path from one member to another."""
        made: set[Atom] = set()
        after = []
        for binding in self._span(members):
            if binding in members or not made.isdisjoint(binding.uses()):
                made.update(binding.defines())
                after.append(binding)
        needed: set[Atom] = set()
        found = []
        for binding in reversed(after):
            if binding in members or not needed.isdisjoint(binding.defines()):
                needed.update(binding.uses())
                found += [binding] * (binding not in members)
        return found[::-1]

    def _cuts_for(self, binding: Binding, value: Atom, cut: Cut) -> _Cuts | None:
        """How it runs on pieces, if it is to make or read the value in that cut."""
        problem, step = self._state.problem, self._state.steps[binding]
        if not step.repeatable or step.usage.holding is Holding.RESIDENT:
            return None
        if not problem.runtime.may_cut(step.binding, cut):
            return None
        tensors = [var for var in binding.defines() if var.type.shape is not None]
        index = None if value in tensors else binding.operands.index(value)

        def like(axis: int) -> Cut:
            return problem.cuts.setdefault(new := cut._replace(axis=axis), new)

        for own in [cut] if index is None else passages.onward(problem, step, index, cut):
            through = passages.passage(problem, step, own)
            if through and not through.widest and (index is None or through.cuts[index] is cut):
                return _Cuts(dict.fromkeys(tensors, own), through.cuts)
        for follows, totals, axis in problem.dialect.sums(step.binding):
            operands = tuple(follow and like(follow.axis) for follow in follows)
            kept = [v for i, v in enumerate(binding.results) if v in tensors and i not in totals]
            results: dict[Atom, Cut] = {var: like(axis) for var in kept if var}
            if (results.get(value) if index is None else operands[index]) is cut:
                return _Cuts(results, operands)
        return None

    def _agrees(self, binding: Binding, members: dict[Binding, _Cuts]) -> bool:
        """Members read each other's results only in the cut in which those are made."""
        state = self._state
        readers = (
            state.slots[s]
            for v in binding.defines()
            for s in state.users.get(v, ())
            if s < len(state.slots)
        )
        for reader in (
            binding,
            *(each for each in readers if each is not None and each in members),
        ):
            for atom, cut in zip(reader.operands, members[reader].operands, strict=True):
                maker = atom and state.producer(atom)
                if (
                    atom
                    and maker
                    and maker in members
                    and (cut is None or members[maker].results.get(atom) is not cut)
                ):
                    return False
        return True

    def _tail(self, members: Collection[Binding]) -> list[Binding] | None:
        """The others among the members that need their results; None if one cannot wait."""
        made: set[Atom] = set()
        tail = []
        for binding in self._span(members):
            step, waits = self._state.steps[binding], not made.isdisjoint(binding.uses())
            if step.blocks or (waits and step.pinned):
                return None
            if waits or binding in members:
                made.update(binding.defines())
                tail += [binding] * (binding not in members)
        return tail

    def _flooded(self) -> Flooded | None:
        state, members = self._state, dict(self._members)

        def readers(var: Var) -> list[Binding | None]:
            slots = state.users.get(var, ())
            return [state.slots[slot] if slot < len(state.slots) else None for slot in slots]

        for binding in sorted(members, key=lambda member: -_slot(state, member)):
            is_view = state.steps[binding].usage.holding is Holding.VIEW
            if is_view and not any(r in members for v in binding.defines() for r in readers(v)):
                del members[binding]
        for binding in sorted(members, key=lambda member: _slot(state, member)):
            is_view = state.steps[binding].usage.holding is Holding.VIEW
            if is_view and not any(state.producer(atom) in members for atom in binding.uses()):
                del members[binding]  # it can be sliced as well as its base, and in more ways
        if state.producer(self._seed) not in members:
            return None
        ordered = sorted(members, key=lambda member: _slot(state, member))
        results = (var for member in ordered for var in member.defines())
        outputs = [var for var in results if not all(r in members for r in readers(var))]
        cuts = {var: cut for own in members.values() for var, cut in own.results.items()}
        operand_cuts = {member: own.operands for member, own in members.items()}
        used = {*cuts.values(), *(cut for own in operand_cuts.values() for cut in own if cut)}
        alignment = math.lcm(*(cut.scale.denominator for cut in used))
        unmeasured = Region(ordered, self._seed, cuts, operand_cuts, 0, alignment, 0, 0, outputs)
        if not outputs or (region := self._measured(unmeasured)) is None:
            return None
        crossing = [*region.inputs(), *((var, cuts.get(var)) for var in outputs)]
        may_slice = state.problem.runtime.may_slice
        if not all(cut is None or (cut.outer == 1 and may_slice(atom)) for atom, cut in crossing):
            return None
        if any(state.holding(var) is Holding.VIEW for var in outputs):
            return None
        if (tail := self._tail(members)) is None or not is_anchored(region):
            return None
        return Flooded(region, _slot(state, ordered[0]), _slot(state, ordered[-1]), tail)

    def _measured(self, region: Region) -> Region | None:
        """With its rows counted on a value whose pieces lead to all rows of each result.

        After an unpadded window that is not the seed, but the shorter value that follows it.
        """
        problem = self._state.problem
        for ruler in (self._seed, *reversed(region.cuts)):
            cut = region.cuts[ruler]
            if not isinstance(ruler, Var) or cut != Cut(cut.axis):
                continue
            if problem.runtime.may_slice(ruler) and _tiles(region, _rows(ruler, cut)):
                length = problem.sample.shape(ruler)[cut.axis]
                return replace(region, output=ruler, length=length, piece=length)
        return None


def _rows(atom: Atom, cut: Cut) -> Size:
    return (atom.type.shape or ())[cut.axis]


def _tiles(region: Region, length: Size) -> bool:
    """Whether at every size, the pieces of that many rows leave no gap and add nothing twice."""
    units = sizes.floordiv(length, region.alignment)

    def cut_into(cut: Cut) -> Size:
        return units * int(cut.scale * region.alignment) * cut.outer

    def reaches(atom: Atom, cut: Cut) -> bool:
        unaligned = length * cut.scale.numerator * cut.outer
        return sizes.at_most(cut_into(cut), _rows(atom, cut)) or sizes.at_most(
            unaligned, _rows(atom, cut) * cut.scale.denominator
        )

    return all(reaches(*pair) for pair in stored(region)) and all(
        _rows(atom, cut) == cut_into(cut) for atom, cut in summed(region)
    )


def _slot(state: State, binding: Binding) -> int:
    return state.place[binding.defines()[0]]
