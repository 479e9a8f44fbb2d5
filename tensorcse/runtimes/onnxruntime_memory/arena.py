"""The allocators: a best-fit arena that never shrinks, and the memory pattern of later runs."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass

from tensorcse.ir.program import Atom

_GRAIN = 256
_FIRST_REGION = 1 << 20
_LARGEST_GROWTH = 1 << 30
_MOST_SLACK = 128 << 20
_INDEX_BYTES_PER_GRAIN = 8
_PATTERN_GRAIN = 64


@dataclass(eq=False, slots=True)
class Block:
    """One allocation. Only the main graph's intermediates are `patterned`.

    Its size is that of the tensor that it is `like`, or else the same at every shape.
    """

    nbytes: int
    patterned: bool = False
    like: Atom | None = None


Trace = Sequence[Block]
"""The allocations of one run. A block's first mention allocates it, and its second frees it."""


def _round_up(nbytes: int, grain: int) -> int:
    return -(-nbytes // grain) * grain


class _Gaps:
    """Free address ranges, merged with their neighbours and found by size."""

    def __init__(self) -> None:
        self._by_size: list[tuple[int, int]] = []
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}

    def best_fit(self, nbytes: int) -> tuple[int, int] | None:
        index = bisect_left(self._by_size, (nbytes,))
        if index == len(self._by_size):
            return None
        size, start = self._by_size[index]
        return start, start + size

    def add(self, start: int, end: int) -> tuple[int, int]:
        """Returns the gap that the range has become a part of."""
        if (before := self._start_of.get(start)) is not None:
            self.remove(before, start)
            start = before
        if (after := self._end_of.get(end)) is not None:
            self.remove(end, after)
            end = after
        insort(self._by_size, (end - start, start))
        self._end_of[start], self._start_of[end] = end, start
        return start, end

    def remove(self, start: int, end: int) -> None:
        del self._by_size[bisect_left(self._by_size, (end - start, start))]
        del self._end_of[start], self._start_of[end]

    def open_end(self, end: int) -> int:
        """Take out the gap that reaches `end`, if there is one, and say where it began."""
        start = self._start_of.get(end, end)
        if start != end:
            self.remove(start, end)
        return start


class Arena:
    def __init__(self) -> None:
        self.reserved = 0
        self._next_region = _FIRST_REGION
        self._lowest = 0
        self._gaps = _Gaps()
        self._written: set[tuple[int, int]] = set()

    def run(self, trace: Trace) -> None:
        held: dict[Block, tuple[int, int]] = {}
        for block in trace:
            if block in held:
                self._gaps.add(*held.pop(block))
            elif block.nbytes:
                held[block] = self._take(_round_up(block.nbytes, _GRAIN))

    def resident(self) -> int:
        """Pages count once they are written, and so does the index that each region has."""
        total, reached = 0, self._lowest
        for start, end in sorted(self._written):
            total += max(0, end - max(start, reached))
            reached = max(reached, end)
        return total + self.reserved // _GRAIN * _INDEX_BYTES_PER_GRAIN

    def _take(self, nbytes: int) -> tuple[int, int]:
        start, end = self._gaps.best_fit(nbytes) or self._grow(nbytes)
        self._gaps.remove(start, end)
        if end - start - nbytes >= min(nbytes, _MOST_SLACK):
            self._gaps.add(start + nbytes, end)
            end = start + nbytes
        self._written.add((start, start + nbytes))
        return start, end

    def _grow(self, nbytes: int) -> tuple[int, int]:
        size = self._next_region
        while size < nbytes:
            size *= 2
        self._next_region = size if size > self._next_region else min(2 * size, _LARGEST_GROWTH)
        self.reserved += size
        self._lowest -= size + _GRAIN  # later mappings lie lower, and regions never merge
        return self._gaps.add(self._lowest, self._lowest + size)


def pattern_bytes(trace: Trace) -> int:
    """The size of the one block in which later runs place every patterned tensor."""
    placed: dict[Block, tuple[int, int]] = {}
    gaps, total = _Gaps(), 0
    for block in trace:
        if block in placed:
            gaps.add(*placed.pop(block))
        elif block.patterned and block.nbytes:
            nbytes = _round_up(block.nbytes, _PATTERN_GRAIN)
            if gap := gaps.best_fit(nbytes):
                start, end = gap
                gaps.remove(start, end)
                if start + nbytes < end:
                    gaps.add(start + nbytes, end)
            else:
                start = gaps.open_end(total)
                total = start + nbytes
            placed[block] = start, start + nbytes
    return total


def after_three_runs(trace: Trace, *, with_pattern: bool) -> Arena:
    """The first run records the pattern. The others take its block on top of what that left."""
    arena = Arena()
    arena.run(trace)
    if with_pattern:
        pattern = Block(pattern_bytes(trace))
        trace = [pattern, *(block for block in trace if not block.patterned), pattern]
    reserved = arena.reserved
    arena.run(trace)
    if arena.reserved != reserved:  # else the third run repeats the second
        arena.run(trace)
    return arena
