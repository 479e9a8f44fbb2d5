"""Which rows of its operands a binding needs, for some rows of its results."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tensorcse.ir import sizes
from tensorcse.ir.axes import Follow
from tensorcse.ir.dialect import Dialect
from tensorcse.ir.program import Atom, Binding, shape_of
from tensorcse.ir.rows import Lookup, Pick, Place, Range
from tensorcse.ir.sample import Sample
from tensorcse.ir.sizes import Size
from tensorcse.ir.types import Shape

ONE_COPY = Lookup("one copy", (), (), (1,))
"""One of several rows that are all the same."""


class Span(NamedTuple):
    """Rows [start, stop), as far as they exist. Each end is a number, or the length less one."""

    start: Size
    stop: Size

    def range_within(self, outer: Span) -> Range:
        def counted(position: Size) -> int:
            number = position - (outer.start if isinstance(position, int) else outer.stop)
            assert isinstance(number, int)
            return number

        return Range(counted(self.start), None if self.stop == outer.stop else counted(self.stop))


class Demand(NamedTuple):
    place: Place
    rows: Span | Lookup

    @property
    def counts(self) -> Shape:
        if isinstance(self.rows, Lookup):
            return self.rows.counts
        (start, stop), length = self.rows, self.place.rows
        if start == 0 or stop == length:
            return (sizes.minimum(stop - start, length),)
        return (sizes.minimum(stop, length) - sizes.maximum(start, 0),)

    def share(self, sample: Sample) -> float:
        return sample.size(sizes.product(self.counts)) / max(sample.size(self.place.rows), 1)

    def piece_shape(self, whole: Shape) -> Shape:
        axis, _, outer, inner, width = self.place
        own = (*self.counts, 1)[:2] if width == 2 else (outer * sizes.product(self.counts) * inner,)
        return (*whole[:axis], *own, *whole[axis + width :])

    def hull(self, other: Demand) -> Demand | None:
        """What serves both, unless that is the whole."""
        if self == other:
            return self
        if self.place != other.place:
            return None
        if not (isinstance(self.rows, Span) and isinstance(other.rows, Span)):
            return None
        start = sizes.minimum(self.rows.start, other.rows.start)
        stop = sizes.maximum(self.rows.stop, other.rows.stop)
        length = self.place.rows
        span = Span(
            start if _is_end(start, length) else 0, stop if _is_end(stop, length) else length
        )
        return None if span == (0, length) else Demand(self.place, span)


class Member(NamedTuple):
    """A binding that runs on fewer rows.

    Attributes:
        demand: What it then makes of each result. Within a halo, those rows are wrong.
        operands: None for one that is read whole.
        summed: The results that are sums over the rows, and so stay whole.
        as_run: The call that it becomes, if that is another.
        vanishes: Those rows are one of its operands.
    """

    binding: Binding
    demand: Demand
    operands: Sequence[Demand | None]
    is_reshape: bool = False
    summed: Sequence[int] = ()
    as_run: Binding | None = None
    vanishes: bool = False

    def reads(self) -> Iterator[tuple[Atom, Demand]]:
        pairs = zip(self.binding.operands, self.operands, strict=True)
        return ((atom, demand) for atom, demand in pairs if atom and demand)


class Seed(NamedTuple):
    """A pick. For a range, `exact` is what it asks for, and `demand` may be more."""

    binding: Binding
    pick: Pick
    demand: Demand
    exact: Span | None = None


@dataclass
class Shrinking:
    """A region that runs on fewer rows, in the order of the program.

    Attributes:
        kind: What the other rows are.
        seeds: The picks that read its unread rows, or that scatter the rows between its zeros.
        saved: The seconds, roughly.
    """

    kind: Literal["unread", "repeated", "zero"]
    members: list[Member]
    saved: float
    seeds: list[Seed] = field(default_factory=list)


def seed_of(binding: Binding, pick: Pick, whole: Shape) -> Seed | None:
    """None where the pick may be empty though `whole` is not, or may be the larger."""
    if isinstance(rows := pick.rows, Lookup):
        length, count = sizes.product(rows.axes), sizes.product(rows.counts)
        is_few = isinstance(count, int) or sizes.at_most(count, length) or rows.kind == "slice"
        is_part = sizes.exact_quotient(length, count) is not None
        if not (is_part or (is_few and sizes.at_most(1, count))):
            return None
        return Seed(binding, pick, Demand(Place(pick.axis, length, width=len(rows.axes)), rows))
    length = whole[pick.axis]
    if (spans := _spans(rows, length)) is None or spans[1] == (0, length):
        return None
    return Seed(binding, pick, Demand(Place(pick.axis, length), spans[1]), spans[0])


def _spans(rows: Range, length: Size) -> tuple[Span, Span] | None:
    """The rows as asked for, and a span around them that is empty only if the axis is.

    `x[5:10]` of a length that may be less than 10 is `x[:10][5:10]`.
    """
    start, stop, is_index = rows
    if isinstance(length, int):
        taken = range(length)[start:stop]
        is_valid = taken and not (is_index and not -length <= start < length)
        return (Span(taken.start, taken.stop),) * 2 if is_valid else None
    exact = Span(
        start if start >= 0 else length + start,
        length if stop is None else stop if stop >= 0 else length + stop,
    )
    if not sizes.at_most(exact.start + 1, exact.stop):
        return None
    if isinstance(exact.stop, int):
        return exact, exact if sizes.at_most(exact.stop, length) else Span(0, exact.stop)
    return exact, exact if sizes.at_most(0, exact.start) else Span(exact.start, length)


def _is_end(position: Size, length: Size) -> bool:
    return isinstance(position, int) or isinstance(position - length, int)


def upstream(dialect: Dialect, binding: Binding, demand: Demand) -> Member | None:
    """How it gives at least those rows of its results."""
    place, rows = demand
    is_last = place.is_axis and rows == Span(place.rows - 1, place.rows)
    as_run = dialect.for_last_row(binding, place.axis) if is_last else None
    follows = dialect.follows(as_run or binding, place.axis)
    if follows is None:
        return None
    if isinstance(rows, Lookup) and rows != ONE_COPY and not any(follows):
        return None  # nothing would read the indices, and refuse one that is out of range
    result = shape_of(binding.defines()[0])
    if follows and follows[0] and follows[0].regrouped:
        moved = place.after_reshape(result, shape_of(binding.operands[0]))
        operand = moved and _valid(Demand(moved, rows))
        return operand and Member(binding, demand, [operand, *[None] * len(follows[1:])], True)
    if place.width == 2:
        expected = [follow and follow._replace(axis=follow.axis + 1) for follow in follows]
        if list(dialect.follows(binding, place.axis + 1) or ()) != expected:
            return None
    if isinstance(rows, Span) and place.is_axis:
        if (span := _with_halo(rows, place.rows, list(filter(None, follows)))) is None:
            return None
        demand = Demand(place, span)
    operands: list[Demand | None] = []
    for atom, follow in zip(binding.operands, follows, strict=True):
        operand = follow and _followed(demand, follow, shape_of(atom), result)
        if follow and not operand:
            return None
        operands.append(operand)
    return Member(binding, demand, operands, as_run=as_run)


def downstream(dialect: Dialect, binding: Binding, index: int, demand: Demand) -> Member | None:
    """How it runs on just those rows of that operand, each of which gives one of its results."""
    if not binding.defines():
        return None
    before, after = shape_of(binding.operands[index]), shape_of(binding.defines()[0])
    place = demand.place
    for axis in range(len(after)):
        follows = dialect.follows(binding, axis)
        if not follows or not (follow := follows[index]):
            continue
        if follow.regrouped:
            moved = place.after_reshape(before, after)
        elif follow.axis != place.axis:
            continue
        else:
            moved = place._replace(axis=axis, rows=after[axis] if follow.stretched else place.rows)
        wanted = moved and _valid(Demand(moved, demand.rows))
        member = wanted and upstream(dialect, binding, wanted)
        if member and member.demand == wanted and member.operands[index] == demand:
            return member
    return None


def _valid(demand: Demand) -> Demand | None:
    """Only a lookup can pick from two axes at once."""
    is_lookup = isinstance(demand.rows, Lookup) and demand.rows != ONE_COPY
    return demand if is_lookup or demand.place.width == 1 else None


def _with_halo(span: Span, length: Size, follows: Sequence[Follow]) -> Span | None:
    """Wide enough for the wanted rows to be right, and trimmed by whole rows of each operand."""
    halo = max((math.ceil(each.margin / each.scale) for each in follows), default=0)
    halo += halo > 0  # margins count on a piece of two rows
    step = math.lcm(*(each.scale.denominator for each in follows))

    def widened(trimmed: Size) -> Size | None:
        if isinstance(trimmed, int):
            return max(trimmed - halo, 0) // step * step
        options = (trimmed - halo - more for more in range(step))
        return next((n for n in options if sizes.exact_quotient(n, step) is not None), None)

    lead, trail = widened(span.start), widened(length - span.stop)
    if lead is None or trail is None or lead == trail == 0:
        return None
    return Span(lead, length - trail)


def _followed(demand: Demand, follow: Follow, operand: Shape, result: Shape) -> Demand | None:
    place, rows = demand
    if follow.multiple > 1 or follow.unbroken:
        return None
    extents = operand[follow.axis : follow.axis + place.width]
    is_alike = extents == result[place.axis : place.axis + place.width]
    if is_alike and follow.scale == 1 and not follow.margin:
        return Demand(place._replace(axis=follow.axis), rows)
    if not place.is_axis:
        return None
    own = Place(follow.axis, length := extents[0])
    if isinstance(rows, Lookup):
        return Demand(own, rows) if follow.stretched and rows == ONE_COPY else None
    if follow.stretched:  # its one row is both its first and its last
        if not isinstance(count := rows.stop - rows.start, int):
            return None
        ends = Range(0, count) if rows.start == 0 else Range(-count, None)
        spans = _spans(ends, length) if rows.start == 0 or rows.stop == place.rows else None
        return spans and Demand(own, spans[1])
    lead, trail = (
        sizes.exact_quotient(trimmed * follow.scale.numerator, follow.scale.denominator)
        for trimmed in (rows.start, place.rows - rows.stop)
    )
    if lead is None or trail is None:
        return None
    span = Span(lead, length - trail)
    if not all(_is_end(end, length) for end in span) or not sizes.at_most(lead + 1, span.stop):
        return None
    return Demand(own, span)
