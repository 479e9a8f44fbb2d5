"""Some rows of a value: where they lie in its shape, and how an operator picks them."""

from collections.abc import Hashable
from typing import NamedTuple

from tensorcse.ir import sizes
from tensorcse.ir.program import Atom
from tensorcse.ir.sizes import Size
from tensorcse.ir.types import Shape


class Place(NamedTuple):
    """An axis of `outer * rows * inner` elements, seen as three.

    The tokens of [batch, length, 64] are at `Place(1, length)`, and once the first two axes are
    merged at `Place(0, length, outer=batch)`. With a `width` of 2, the rows are two whole axes.
    """

    axis: int
    rows: Size
    outer: Size = 1
    inner: Size = 1
    width: int = 1

    @property
    def is_axis(self) -> bool:
        return self.outer == self.inner == self.width == 1

    def covers(self, other: Place) -> bool:
        """Whether the other's rows are a factor of these."""
        parts = (other.outer, self.outer), (other.inner, self.inner)
        divides = all(sizes.exact_quotient(a, b) is not None for a, b in parts)
        return self.axis == other.axis and divides

    def after_reshape(self, before: Shape, after: Shape) -> Place | None:
        """Seen flat, the rows come in a number of runs, at some stride. A reshape keeps both."""
        runs = sizes.product(before[: self.axis]) * self.outer
        stride = sizes.product(before[self.axis + self.width :]) * self.inner
        for width in (1, 2):
            for axis in range(len(after) - width + 1):
                outer = sizes.exact_quotient(runs, sizes.product(after[:axis]))
                inner = sizes.exact_quotient(stride, sizes.product(after[axis + width :]))
                if outer is None or inner is None or (width == 2 and not outer == inner == 1):
                    continue
                if outer * self.rows * inner == sizes.product(after[axis : axis + width]):
                    return Place(axis, self.rows, outer, inner, width)
        return None


class Range(NamedTuple):
    """`x[start:stop]` as in Python, or with `is_index`, `x[start]`."""

    start: int
    stop: int | None
    is_index: bool = False


class Lookup(NamedTuple):
    """Any other choice of rows, which can only be made again in just the same way.

    Attributes:
        kind, arguments: What the dialect needs for that.
        axes: The sizes of the one axis that it picks from, or of two neighbours.
        counts: The sizes that take their place.
    """

    kind: str
    arguments: tuple[Hashable, ...]
    axes: Shape
    counts: Shape


class Pick(NamedTuple):
    """An operator whose result is these rows of `atom`, or which puts `atom` into them."""

    atom: Atom
    axis: int
    rows: Range | Lookup


def range_of(start: Size, stop: Size | None, extent: Size) -> Range | None:
    """`stop` is None for the end. `x[n - 1 : n]` is `x[-1:]`, where n is its length."""
    first, last = _counted(start, extent), None if stop is None else _counted(stop, extent)
    if first is None or (last is None and stop not in (None, extent)):
        return None
    return Range(first, last)


def index_of(index: Size, extent: Size) -> Range | None:
    first = _counted(index, extent)
    return None if first is None else Range(first, first + 1 or None, is_index=True)


def _counted(position: Size, extent: Size) -> int | None:
    """n - 3 is not -3 where n may be 2, since -1 counts from the end once more."""
    if isinstance(position, int):
        return position
    back = position - extent
    if isinstance(back, int) and (back == -1 or (back < 0 and sizes.at_most(0, position))):
        return back
    return None
