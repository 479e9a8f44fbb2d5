"""Grows regions from one value that is cut along one axis.

A binding joins if it can run on pieces, and reads the other members' results in the cuts in which
they are made. Whatever is read outside becomes a result. Growth takes one of two directions:

    h = Relu(x @ w)      `upstream` from a takes in the producers that only the region reads.
    a = h @ u            That is `h @ u` alone, since b needs h too.
    b = h @ v            `around` h takes in its producer and all its readers: h is never whole.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from fractions import Fraction
from typing import NamedTuple

from tensorcse.ir.axes import Cut
from tensorcse.ir.program import Atom, Binding, Var
from tensorcse.ir.regions import Tiling, covers, is_exact, rows_of
from tensorcse.plan.regions.candidate import Candidate
from tensorcse.plan.regions.slicing import Slicing, making, touching
from tensorcse.plan.runtime import Holding
from tensorcse.plan.state import State

_MOST_MEMBERS, _LONGEST_LIFE = 100, 120  # the second in slots; a value held longer stays whole
_SMALLEST_SHARE = 1 / 16  # of the seed's size, for a value to be worth taking in
_GROWTH = 1.6  # among values of one size, how much larger each region is than the one before


class Stop(NamedTuple):
    """A place at which a region that grows upstream can begin."""

    members: int
    slot: int
    input_bytes: int


class Finder:
    """Serves one growth. With `only`, just the bindings of those labels may join, and views."""

    def __init__(self, state: State, seed: Var, axis: int, only: Set[str] | None = None) -> None:
        self._state, self._seed, self._axis, self._only = state, seed, axis, only
        self._first_cut = state.problem.cuts.setdefault(Cut(axis), Cut(axis))
        self._members: dict[Binding, Slicing] = {}
        self._made: dict[Atom, Cut | None] = {}
        self._reads: dict[Atom, list[Cut | None]] = defaultdict(list)
        self._halos: dict[Binding, Fraction | int] = {}
        self._margins: dict[Atom, Fraction | int] = {}  # in rows of the region
        self._frontier: list[tuple[float, int, Atom, Cut]] = [(-math.inf, 0, seed, self._first_cut)]
        self._seen: set[Atom] = {seed}

    def upstream(self, *, by_rows: bool = False) -> Iterator[Stop]:
        """The latest producer first. With `by_rows`, a piece has to be free to start at any row."""
        state, problem = self._state, self._state.problem
        last, length = state.place[self._seed], problem.sample.shape(self._seed)[self._axis]
        pending, queued, unsliceable = [-last], {last}, set[Atom]()
        input_bytes, alignment = 0, 1
        while pending:
            binding = state.slots[slot := -heapq.heappop(pending)]
            if binding is None or state.blockers[slot] != state.blockers[last]:
                return
            slicing, results = self._as_producer(binding), binding.defines()
            wider = math.lcm(alignment, slicing.alignment) if slicing else 0
            if (
                not slicing
                or (by_rows and wider > 1)
                or not self._widen(binding, slicing, wider, length)
            ):
                if unsliceable.isdisjoint(results):
                    continue
                return
            alignment = wider
            unsliceable.difference_update(results)
            input_bytes -= sum(problem.sample.nbytes(var) for var in results if self._reads[var])
            for atom in dict.fromkeys(binding.uses()):
                if not self._reads[atom] and state.holding(atom) is not Holding.RESIDENT:
                    input_bytes += problem.sample.nbytes(atom)
                    if (source := state.place[atom]) not in queued:
                        queued.add(source)
                        heapq.heappush(pending, -source)
            for operand, cut in zip(binding.operands, slicing.operands, strict=True):
                if operand is not None and cut is not None and not self._may_slice(operand, cut):
                    unsliceable.add(operand)
            self._join(binding, slicing)
            if not unsliceable:
                yield Stop(len(self._members), slot, input_bytes)

    def from_stop(self, stop: Stop) -> Candidate | None:
        return self._region([*self._members][stop.members - 1 :: -1])

    def around(self) -> Iterator[Candidate]:
        """The largest value first. Offers a region before smaller ones, and now and then."""
        offered, seed = 0, self._state.problem.sample.nbytes(self._seed)
        threshold = float(seed)
        while True:
            size, count = -self._frontier[0][0] if self._frontier else 0, len(self._members)
            is_last = count >= _MOST_MEMBERS or size <= seed * _SMALLEST_SHARE
            is_due = is_last or size < 0.7 * threshold or count > _GROWTH * offered + 8
            if is_due and count > offered and (is_last or size < math.inf):
                if not self._close():
                    return
                offered = len(self._members)
                yield from filter(None, [self._region(self._without_outer_views())])
            if is_last:
                return
            threshold = min(threshold, size)
            self._take_in(*heapq.heappop(self._frontier)[2:])

    def all_around(self) -> Candidate | None:
        """As far as `only` allows, which finds a stored region again."""
        while self._frontier:
            self._take_in(*heapq.heappop(self._frontier)[2:])
            if self._members and not self._frontier:
                # A view that is not listed could put others on a path between two members.
                self._members = {b: self._members[b] for b in self._without_outer_views()}
                if not self._members or not self._close():
                    return None
        return self._region(self._without_outer_views())

    def _may_join(self, binding: Binding, *, any_view: bool = False) -> bool:
        step = self._state.steps[binding]
        is_listed = self._only is None or step.label in self._only
        is_wanted = is_listed or (any_view and step.usage.holding is Holding.VIEW)
        return is_wanted and step.repeatable and step.usage.holding is not Holding.RESIDENT

    def _may_slice(self, atom: Atom, cut: Cut) -> bool:
        return cut.outer == 1 and self._state.problem.runtime.may_slice(atom)

    def _join(self, binding: Binding, slicing: Slicing) -> None:
        self._members[binding] = slicing
        self._made.update(zip(binding.defines(), slicing.results, strict=True))
        for atom, cut in zip(binding.operands, slicing.operands, strict=True):
            if atom is not None:
                self._reads[atom].append(cut)

    def _as_producer(self, binding: Binding) -> Slicing | None:
        """How it runs, if only members read its results, and all in one cut."""
        state, results = self._state, binding.defines()
        if not self._may_join(binding):
            return None
        cut: Cut | None = self._first_cut
        if self._members:
            if any(len(self._reads[var]) != len(state.users.get(var, ())) for var in results):
                return None
            cut, *others = (each for var in results for each in self._reads[var])
            if any(other is not cut for other in others):
                return None
        return cut and making(state.problem, state.steps[binding], cut)

    def _widen(self, binding: Binding, slicing: Slicing, alignment: int, length: int) -> bool:
        """Add its margins to the halo, unless two pieces would then no longer fit."""
        own = max(self._margins.get(var, 0) for var in binding.defines())
        if own and (cut := slicing.results[0]) and own.denominator * cut.scale.denominator > 1:
            own = math.ceil(own * cut.scale) / cut.scale  # part of a row takes all of it
        if not (own or slicing.widest_margin or slicing.alignment > 1):
            return True
        halo = max(own + slicing.widest_margin, next(reversed(self._halos.values()), 0))
        if 2 * (halo + alignment) > length + 2 * (not halo):
            return False
        self._halos[binding] = halo
        for atom, operand, margin in zip(
            binding.operands, slicing.operands, slicing.margins, strict=True
        ):
            if atom is not None and operand is not None:
                self._margins[atom] = max(self._margins.get(atom, 0), own + margin)
        return True

    def _take_in(self, value: Atom, cut: Cut) -> None:
        """All that make or read the value join, or none does."""
        state = self._state
        if value not in state.place or len(state.slots) in state.users.get(value, ()):
            return
        slots = [state.place[value], *state.users.get(value, ())]
        is_long_lived = max(slots) - slots[0] > _LONGEST_LIFE and self._only is None
        if state.blockers[slots[0]] == state.blockers[max(slots)] and not (
            self._members and is_long_lived
        ):
            self._spread(
                [b for b in map(state.binding, slots) if b not in self._members], value, cut
            )

    def _close(self) -> bool:
        """Whatever lies on a path from one member to another has to join too."""
        needed: set[Atom] = set()
        between = []
        for binding in reversed(self._dependents(self._members)):
            if binding in self._members or not needed.isdisjoint(binding.defines()):
                needed.update(binding.uses())
                if binding not in self._members:
                    between.append(binding)
        for binding in reversed(between):
            atom = next(atom for atom in binding.uses() if atom in self._made)
            if (cut := self._made[atom]) is None or not self._spread([binding], atom, cut):
                return False
        return True

    def _spread(self, bindings: Iterable[Binding], value: Atom, cut: Cut) -> bool:
        """Join those that make or read the value in that cut, and queue their other values."""
        state, joining = self._state, {}
        for binding in bindings:
            may_join, step = self._may_join(binding, any_view=True), state.steps[binding]
            if not may_join or not (slicing := touching(state.problem, step, binding, value, cut)):
                return False
            joining[binding] = slicing
        if not self._agree(joining):
            return False
        for binding, slicing in joining.items():
            self._join(binding, slicing)
            atoms = (*binding.defines(), *binding.operands)
            for atom, own in zip(atoms, (*slicing.results, *slicing.operands), strict=True):
                if atom is not None and own is not None and atom not in self._seen:
                    self._seen.add(atom)
                    is_view = atom in binding.results and state.holding(atom) is Holding.VIEW
                    size = math.inf if is_view else state.problem.sample.nbytes(atom)
                    heapq.heappush(self._frontier, (-size, len(self._seen), atom, own))
        return True

    def _agree(self, joining: Mapping[Binding, Slicing]) -> bool:
        """Members read each other's results only in the cut in which those are made."""
        made: dict[Atom | None, Cut | None] = {}
        reads: list[tuple[Atom | None, Cut | None]] = []
        for binding, slicing in joining.items():
            made.update(zip(binding.defines(), slicing.results, strict=True))
            reads += zip(binding.operands, slicing.operands, strict=True)
            reads += ((var, cut) for var in binding.defines() for cut in self._reads[var])
        made.update((a, self._made[a]) for a, _ in reads if a is not None and a in self._made)
        return all(cut is not None and cut is made[atom] for atom, cut in reads if atom in made)

    def _slot(self, member: Binding) -> int:
        return self._state.place[member.defines()[0]]

    def _dependents(self, members: Collection[Binding]) -> list[Binding]:
        """The members, and the others between them that need their results."""
        slots = list(map(self._slot, members))
        made: set[Atom] = set()
        found = []
        for binding in filter(None, self._state.slots[min(slots) : max(slots) + 1]):
            if binding in members or not made.isdisjoint(binding.uses()):
                made.update(binding.defines())
                found.append(binding)
        return found

    def _without_outer_views(self) -> list[Binding]:
        """A view at either edge can be sliced as well as its base, and in more ways."""
        state = self._state
        kept = {self._slot(member): member for member in self._members}
        views = sorted(s for s in kept if state.steps[kept[s]].usage.holding is Holding.VIEW)
        for slot in reversed(views):
            if not any(s in kept for v in kept[slot].defines() for s in state.users.get(v, ())):
                del kept[slot]
        for slot in views:
            if slot in kept and not any(state.place.get(a) in kept for a in kept[slot].uses()):
                del kept[slot]
        return [kept[slot] for slot in sorted(kept)] if state.place[self._seed] in kept else []

    def _region(self, ordered: list[Binding]) -> Candidate | None:
        """Of these members, in one piece. None unless it can run and covers its results."""
        state, members = self._state, {member: self._members[member] for member in ordered}
        slots = list(map(self._slot, ordered))
        made: dict[Atom, Cut | None] = {}
        inputs: dict[tuple[Atom, int], tuple[Atom, Cut | None]] = {}
        outputs: list[tuple[Var, Cut | None]] = []
        inside, alignment = set(slots), 1
        for member, slicing in members.items():
            alignment = math.lcm(alignment, slicing.alignment)
            for atom, cut in zip(member.operands, slicing.operands, strict=True):
                if atom is not None and atom not in made:
                    inputs[atom, id(cut)] = atom, cut
            for var, cut in zip(member.defines(), slicing.results, strict=True):
                made[var] = cut
                if not inside.issuperset(state.users.get(var, ())):
                    if cut is None and not slicing.sums:  # a number, which has no pieces
                        return None
                    outputs.append((var, cut))
        sliced = [(atom, cut) for atom, cut in inputs.values() if cut]
        stored = [(var, cut) for var, cut in outputs if cut]
        if not sliced or not outputs or state.blockers[slots[0]] != state.blockers[slots[-1]]:
            return None
        if not all(self._may_slice(*pair) for pair in (*sliced, *stored)):
            return None
        if any(state.holding(var) is Holding.VIEW and var is not self._seed for var, _ in outputs):
            return None
        tail = []
        if any(state.place[var] != slots[-1] for var, _ in outputs):
            tail = [binding for binding in self._dependents(members) if binding not in members]
        if any(state.steps[binding].pinned for binding in tail):
            return None
        alignment = math.lcm(alignment, *(cut.scale.denominator for _, cut in stored))
        margin = max(self._halos.get(member, 0) for member in members) if self._halos else 0
        cuts = {var: cut for var, cut in made.items() if cut}
        unmeasured = Tiling(0, 0, 0, math.ceil(margin / alignment) * alignment, alignment)
        given = cuts, list(inputs.values()), outputs, tail, unmeasured
        return self._measured(Candidate(members, slots, self._seed, self._axis, *given))

    def _measured(self, region: Candidate) -> Candidate | None:
        """With its rows counted on a value whose pieces lead to all rows of each result.

        After an unpadded window that is not the seed, but the shorter value that follows it.
        """
        problem, results = self._state.problem, [var for var, _ in region.outputs]
        stored = [(var, cut) for var, cut in region.outputs if cut]
        terms = [
            (atom, cut)
            for member, slicing in region.members.items()
            if slicing.sums and any(v in results and v not in region.cuts for v in member.defines())
            for atom, cut in zip(member.operands, slicing.operands, strict=True)
            if atom and cut
        ]
        for ruler in (self._seed, *reversed(region.cuts)):
            cut = region.cuts.get(ruler)
            if cut is None or cut.scale != 1 or not self._may_slice(ruler, cut):
                continue
            rows, crossing = rows_of(ruler, cut), (*region.inputs, *stored)
            # Pieces that are concatenated may not overlap, and are counted on an input.
            may_differ = results == [ruler] or not problem.runtime.copies_pieces
            if (
                may_differ or all(is_exact(rows, atom, own) for atom, own in crossing if own)
            ) and covers(rows, region.tiling.alignment, stored, terms):
                length = problem.sample.shape(ruler)[cut.axis]
                region.tiling = region.tiling._replace(rows=rows, length=length, piece=length)
                return region if length else None
        return None
