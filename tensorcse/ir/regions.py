"""A region: the operator that runs its body once for each piece of its operands.

    h = Relu(x)                y, s = chunked(x, w, piece=64) with the body (x cut(0), w):
    y = MatMul(h, w)     ->        h cut(0) = Relu(x)
    s = ReduceSum(h)               y cut(0) = MatMul(h, w)
                                   s = ReduceSum(h)

An operand is read whole or in pieces. A result with a cut is stored piece by piece, and one
without is the sum over the pieces. So `h` never exists whole.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

from tensorcse.ir import sizes
from tensorcse.ir.axes import Cut
from tensorcse.ir.program import Atom, Binding, Function, Var
from tensorcse.ir.sizes import Size

CHUNKED, BODY = "chunked", "body"
"""The operator, and the role of its body."""


class CoverageError(Exception):
    """The pieces do not make up a result: a fault of ours, which would have given a wrong one."""


class Tiling(NamedTuple):
    """How a region's rows are shared out.

    To compute rows [start, stop), choose `lead` <= start - halo and `trail` <= the rows after
    stop + halo, both multiples of `alignment` and not negative. Trim lead*scale and trail*scale
    rows off each cut operand, and off each size argument that gives a cut axis. Run the body as
    it is, and keep rows [start - lead, stop - lead) of what comes out. With lead = trail = 0 this
    is the original computation, so padding needs no rewriting.

    Attributes:
        length: `rows` at the sizes that it was planned for.
        piece: The rows in each piece but the last; a multiple of `alignment`.
        halo: The rows next to a trimmed end that come out wrong, as after a convolution.
    """

    rows: Size
    length: int
    piece: int
    halo: int = 0
    alignment: int = 1

    @property
    def trips(self) -> int:
        return -(-self.length // self.piece)

    @property
    def share(self) -> float:
        """The part of each cut value that exists at one time."""
        return min(1.0, (self.piece + 2 * self.halo) / self.length)


class Tiled(Protocol):
    """A region from outside: what it reads and gives, each with its cut."""

    @property
    def tiling(self) -> Tiling: ...

    @property
    def inputs(self) -> Sequence[tuple[Atom, Cut | None]]: ...

    @property
    def outputs(self) -> Sequence[tuple[Var, Cut | None]]: ...


class Region(Binding):
    """Its attributes are the fields of a `Tiling`, and its one body is closed and pure."""

    __slots__ = ()

    @property
    def body(self) -> Function:
        return self.bodies[0].function

    @property
    def tiling(self) -> Tiling:
        return Tiling(**self.attrs)

    @property
    def inputs(self) -> list[tuple[Atom, Cut | None]]:
        return [(a, param.cut) for a, param in zip(self.uses(), self.body.params, strict=True)]

    @property
    def outputs(self) -> list[tuple[Var, Cut | None]]:
        return [(v, cut_of(a)) for v, a in zip(self.defines(), self.body.results, strict=True)]

    def terms(self) -> Iterator[tuple[Atom, Cut]]:
        """The operands of its sums, of which every row has to be in exactly one piece."""
        summed = {atom for atom in self.body.results if cut_of(atom) is None}
        for binding in self.body.bindings:
            if not summed.isdisjoint(binding.defines()):
                yield from ((atom, cut) for atom in binding.uses() if (cut := cut_of(atom)))

    def fault(self) -> str:
        """What makes it malformed, if anything does."""
        numbers = (value for name, value in self.attrs.items() if name != "rows")
        if self.attrs.keys() != {*Tiling._fields} or any(type(n) is not int for n in numbers):
            return "has not the attributes of a tiling"
        rows, length, piece, halo, alignment = self.tiling
        if not isinstance(rows, int | sizes.Expr) or min(length, piece, alignment, halo + 1) < 1:
            return "has a size that is out of range"
        if piece % alignment or halo % alignment:
            return "has pieces that are not aligned"
        if [(body.role, body.captures) for body in self.bodies] != [(BODY, ())]:
            return "needs one closed body"
        return self._body_fault() or self._coverage_fault()

    def _body_fault(self) -> str:
        body = self.body
        for outer, inner in ((self.operands, body.params), (self.results, body.results)):
            if [atom and atom.type for atom in outer] != [atom.type for atom in inner]:
                return "does not fit the types of its body"
        read = {atom for binding in body.bindings for atom in binding.uses()}
        if any(v.cut is None and v in read for b in body.bindings for v in b.defines()):
            return "reads a sum before it is complete"
        for atom in (*read, *body.results):
            if (cut := cut_of(atom)) and not 0 <= cut.axis < len(atom.type.shape or ()):
                return "cuts an axis that is not there"
        crossing = [cut for _, cut in (*self.inputs, *self.outputs) if cut]
        if not any(cut for _, cut in self.inputs) or any(cut.outer != 1 for cut in crossing):
            return "cannot slice its operands or store its results"
        return ""

    def _coverage_fault(self) -> str:
        if self.tiling.halo and [cut and cut.scale for _, cut in self.outputs] != [1]:
            return "has a halo, and other results than its own rows"
        stored = ((var, cut) for var, cut in self.outputs if cut)
        is_covered = covers(self.tiling.rows, self.tiling.alignment, stored, self.terms())
        return "" if is_covered else "leaves rows out, or adds some twice"


def cut_of(atom: Atom | None) -> Cut | None:
    return atom.cut if isinstance(atom, Var) else None


def has_sums(region: Tiled) -> bool:
    return any(cut is None for _, cut in region.outputs)


def rows_of(atom: Atom, cut: Cut) -> Size:
    return (atom.type.shape or ())[cut.axis]


def is_exact(rows: Size, atom: Atom, cut: Cut) -> bool:
    """Whether the value has just the rows that its cut asks of a region of `rows`."""
    return rows * cut.scale.numerator * cut.outer == rows_of(atom, cut) * cut.scale.denominator


def covers(
    rows: Size,
    alignment: int,
    stored: Iterable[tuple[Atom, Cut]],
    terms: Iterable[tuple[Atom, Cut]],
) -> bool:
    """Whether at every size, the pieces of `rows` leave no gap and add no term twice.

    With `y = conv(x)` of 3 taps and no padding, the halves [0, 31) and [31, 62) of x give rows
    [0, 29) and [31, 60) of y, and two rows are never made.
    """

    def aligned(cut: Cut) -> Size:
        return sizes.floordiv(rows, alignment) * int(cut.scale * alignment) * cut.outer

    def reaches(atom: Atom, cut: Cut) -> bool:
        own, unaligned = rows_of(atom, cut), rows * cut.scale.numerator * cut.outer
        return (
            is_exact(rows, atom, cut)
            or sizes.at_most(aligned(cut), own)
            or sizes.at_most(unaligned, own * cut.scale.denominator)
        )

    return all(reaches(*pair) for pair in stored) and all(
        rows_of(atom, cut) == aligned(cut) for atom, cut in terms
    )
