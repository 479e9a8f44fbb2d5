"""Regions that can be computed piece by piece, found from the dialect's axis facts alone."""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator, Set
from fractions import Fraction

from tensorcse.ir.axes import Cut, Region
from tensorcse.ir.program import Atom, Binding, Var
from tensorcse.plan import passages
from tensorcse.plan.runtime import Holding
from tensorcse.plan.state import State


class Growth:
    """Grows a region back from its output, latest binding first.

    A binding joins when only the region reads its results, and all in one cut.
    """

    def __init__(
        self,
        state: State,
        output: Var,
        axis: int,
        only: Set[str] | None = None,
        *,
        by_rows: bool = False,
    ) -> None:
        """With `by_rows`, a piece has to be free to start at any row."""
        self._by_rows = by_rows
        self._state, self._output, self._only = state, output, only
        self._length = state.problem.sample.shape(output)[axis]
        self._members: list[Binding] = []
        self._cuts: dict[Atom, Cut] = {}
        self._operand_cuts: dict[Binding, tuple[Cut | None, ...]] = {}
        self._reads: dict[Atom, list[Cut | None]] = defaultdict(list)
        self._margins: dict[Atom, Fraction | int] = {}  # in rows of the output
        self._limits: list[tuple[Fraction | int, int]] = [(0, 1)]  # halo and alignment so far
        self._unsliceable: set[Atom] = set()
        self._pending = [-state.place[output]]
        self._queued = set(self._pending)
        self._first_cut = state.problem.cuts.setdefault(Cut(axis), Cut(axis))
        self._input_bytes = 0

    def __iter__(self) -> Iterator[tuple[int, int]]:
        """Each size at which it is a valid region, with the bytes that it then reads."""
        state = self._state
        last = state.place[self._output]
        while self._pending:
            slot = -heapq.heappop(self._pending)
            binding = state.slots[slot]
            if binding is None or state.blockers[slot] != state.blockers[last]:
                return
            if self._join(binding):
                if not self._unsliceable:
                    yield len(self._members), self._input_bytes
            elif not self._unsliceable.isdisjoint(binding.defines()):
                return

    def first_slot(self) -> int:
        return self._state.place[self._members[-1].defines()[0]]

    def region(self, count: int) -> Region:
        """As it was with `count` members, in one piece."""
        members = self._members[:count][::-1]
        cuts: dict[Atom, Cut] = {var: self._cuts[var] for b in members for var in b.defines()}
        margin, alignment = self._limits[count]
        halo = math.ceil(margin / alignment) * alignment
        length = self._length
        return Region(
            members, self._output, cuts, self._operand_cuts, halo, alignment, length, length
        )

    def _join(self, binding: Binding) -> bool:
        state, step = self._state, self._state.steps[binding]
        if not step.repeatable or step.usage.holding is Holding.RESIDENT:
            return False
        if self._only is not None and step.label not in self._only:
            return False
        results = binding.defines()
        cut = self._common_cut(results) if self._members else self._first_cut
        if cut is None:
            return False
        if (passage := passages.passage(state.problem, step, cut)) is None:
            return False
        if self._by_rows and passage.alignment > 1:
            return False
        halo, alignment = self._limits[-1]
        own = max(self._margins.get(var, 0) for var in results)
        own = own and math.ceil(own * cut.scale) / cut.scale  # part of a row takes all of it
        if own or passage.widest or passage.alignment > 1:
            halo, alignment = (
                max(halo, own + passage.widest),
                math.lcm(alignment, passage.alignment),
            )
            if 2 * (halo + alignment) > self._length + 2 * (not halo):
                return False
        may_slice = state.problem.runtime.may_slice
        for atom, operand, margin in zip(
            binding.operands, passage.cuts, passage.margins, strict=True
        ):
            if atom is not None and operand is not None:
                if own or margin:
                    self._margins[atom] = max(self._margins.get(atom, 0), own + margin)
                if operand.outer != 1 or not may_slice(atom):
                    self._unsliceable.add(atom)
        self._limits.append((halo, alignment))
        self._record(binding, cut, passage.cuts)
        return True

    def _record(self, binding: Binding, cut: Cut, operand_cuts: tuple[Cut | None, ...]) -> None:
        state, nbytes = self._state, self._state.problem.sample.nbytes
        self._members.append(binding)
        self._operand_cuts[binding] = operand_cuts
        for var in binding.defines():
            self._cuts[var] = cut
            self._unsliceable.discard(var)
            self._input_bytes -= nbytes(var) if self._reads[var] else 0
        for atom, operand in zip(binding.operands, operand_cuts, strict=True):
            if atom is None or state.holding(atom) is Holding.RESIDENT:
                continue
            self._input_bytes += 0 if self._reads[atom] else nbytes(atom)
            self._reads[atom].append(operand)
            if -state.place[atom] not in self._queued:
                self._queued.add(-state.place[atom])
                heapq.heappush(self._pending, -state.place[atom])

    def _common_cut(self, results: list[Var]) -> Cut | None:
        if any(len(self._reads[var]) != len(self._state.users.get(var, ())) for var in results):
            return None
        first, *others = (cut for var in results for cut in self._reads[var])
        return first if all(cut is first for cut in others) else None
