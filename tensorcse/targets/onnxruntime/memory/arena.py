"""The allocators: a best-fit arena that never shrinks, and the memory pattern of later runs."""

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


class _Gaps:
    """Free address ranges, merged with their neighbours and found by size."""

    def __init__(self) -> None:
        self._by_size: list[tuple[int, int]] = []
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}

    def take(self, nbytes: int, least_rest: int) -> tuple[int, int] | None:
        """The front of the tightest gap, or all of it if less than `least_rest` would be left."""
        by_size = self._by_size
        index = bisect_left(by_size, (nbytes,))
        if index == len(by_size):
            return None
        size, start = by_size.pop(index)
        end = self._end_of.pop(start)
        if size - nbytes < least_rest:
            del self._start_of[end]
            return start, end
        rest = self._start_of[end] = start + nbytes
        self._end_of[rest] = end
        insort(by_size, (size - nbytes, rest))
        return start, rest

    def add(self, start: int, end: int) -> None:
        by_size, start_of, end_of = self._by_size, self._start_of, self._end_of
        if start in start_of:
            before = start_of.pop(start)
            del by_size[bisect_left(by_size, (start - before, before))]
            start = before
        if end in end_of:
            after = end_of.pop(end)
            del by_size[bisect_left(by_size, (after - end, end))]
            end = after
        insort(by_size, (end - start, start))
        end_of[start], start_of[end] = end, start

    def open_end(self, end: int) -> int:
        """Take out the gap that reaches `end`, if there is one, and say where it began."""
        start = self._start_of.pop(end, end)
        if start != end:
            self._by_size.remove((end - start, start))
            del self._end_of[start]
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
        add, take, write = self._gaps.add, self._gaps.take, self._written.add
        for block in trace:
            if block in held:
                add(*held.pop(block))
            elif nbytes := block.nbytes:
                nbytes += -nbytes % _GRAIN
                least_rest = min(nbytes, _MOST_SLACK)
                while (chunk := take(nbytes, least_rest)) is None:
                    self._grow(nbytes)
                held[block] = chunk
                write((chunk[0], chunk[0] + nbytes))

    def resident(self) -> int:
        """Pages count once they are written, and so does the index that each region has."""
        total, reached = 0, self._lowest
        for start, end in sorted(self._written):
            if end > reached:
                total += end - max(start, reached)
                reached = end
        return total + self.reserved // _GRAIN * _INDEX_BYTES_PER_GRAIN

    def _grow(self, nbytes: int) -> None:
        size = self._next_region
        while size < nbytes:
            size *= 2
        self._next_region = size if size > self._next_region else min(2 * size, _LARGEST_GROWTH)
        self.reserved += size
        self._lowest -= size + _GRAIN  # later mappings lie lower, and regions never merge
        self._gaps.add(self._lowest, self._lowest + size)


def pattern_bytes(trace: Trace) -> int:
    """The size of the one block in which later runs place every patterned tensor."""
    placed: dict[Block, tuple[int, int]] = {}
    gaps, total = _Gaps(), 0
    for block in trace:
        if block in placed:
            gaps.add(*placed.pop(block))
        elif block.patterned and (nbytes := block.nbytes):
            nbytes += -nbytes % _PATTERN_GRAIN
            if (place := gaps.take(nbytes, 1)) is None:
                start = gaps.open_end(total)
                total = start + nbytes
                place = start, total
            placed[block] = place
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
