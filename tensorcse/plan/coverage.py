"""Whether the pieces of a region make up each of its results.

A piece is the computation on operands that are trimmed at both ends, so it is right for as many
rows as it has. But an unpadded window shortens its result: with `y = conv(x)` of 3 taps, the halves
[0, 31) and [31, 62) of x give rows [0, 29) and [31, 60) of y, and two rows are never made.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tensorcse.ir.axes import Cut, Region
from tensorcse.ir.program import Atom


class CoverageError(Exception):
    """A fault of the planner, which would have given a wrong result."""


def stored(region: Region) -> list[tuple[Atom, Cut]]:
    """The results of which every row has to be in some piece."""
    return [(var, region.cuts[var]) for var in region.outputs if var in region.cuts]


def summed(region: Region) -> Iterator[tuple[Atom, Cut]]:
    """The operands of its sums, of which every row has to be in exactly one piece."""
    sums = {var for var in region.outputs if var not in region.cuts}
    for member in region.members:
        if not sums.isdisjoint(member.defines()):
            pairs = zip(member.operands, region.operand_cuts[member], strict=True)
            yield from ((atom, cut) for atom, cut in pairs if atom and cut)


def require_cover(name: str, spans: Sequence[tuple[int, int]], rows: int, *, once: bool) -> None:
    reached = 0
    for start, stop in spans:
        if not 0 <= start <= reached or (once and start < reached) or not start < stop <= rows:
            break
        reached = max(reached, stop)
    else:
        if reached == rows:
            return
    raise CoverageError(f"the pieces {list(spans)} do not make up the {rows} rows of {name!r}")
