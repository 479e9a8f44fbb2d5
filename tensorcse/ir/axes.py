"""Which operand axes a result axis follows, and regions that can be computed piece by piece."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from tensorcse.ir.program import Atom, Binding, Var
from tensorcse.ir.sizes import Size
from tensorcse.ir.types import Shape

CHUNKED = "chunked"
"""The operator of a binding that stands for a whole `Region`, which is its `origin`."""


class Follow(NamedTuple):
    """Trimming `scale` rows off an end of this operand axis trims one off that end of the result.

    Attributes:
        margin: How many operand rows next to a trimmed end the result's rows there would need.
            Where that is not zero, those rows come out wrong and are cropped later.
        regrouped: The operator is a reshape, so axis and scale follow from the shapes.
        multiple: The kernel takes only a multiple of this many operand rows.
        unbroken: A piece has to be one run of rows, since the call is told where that starts.
    """

    axis: int
    scale: Fraction = Fraction(1)
    margin: int = 0
    regrouped: bool = False
    multiple: int = 1
    unbroken: bool = False


REGROUPED = Follow(0, regrouped=True)
Follows = Sequence[Follow | None]
"""One entry for each operand; None where the whole operand is read, or it only holds sizes."""


class Sum(NamedTuple):
    """On pieces of its operands, the results in `summed` are parts that add up to the whole.

    Any other result is cut along `axis`.
    """

    follows: Follows
    summed: Sequence[int]
    axis: int


def through_broadcast(operands: Sequence[Shape | None], result: Shape, axis: int) -> Follows | None:
    """For operands that are aligned with the result at their last axes."""
    follows: list[Follow | None] = []
    for shape in operands:
        if shape is None:
            return None
        own = axis - len(result) + len(shape)
        if own < 0 or shape[own] == 1:
            follows.append(None)
        elif shape[own] == result[axis]:
            follows.append(Follow(own))
        else:
            return None
    return follows


class Cut(NamedTuple):
    """How a value is trimmed: by `scale` rows of `axis` for each row of the region's output.

    Where `outer` is not 1, the axis is that many runs in a row, and each run is trimmed.
    """

    axis: int
    scale: Fraction = Fraction(1)
    outer: Size = 1


@dataclass(eq=False)
class Region:
    """Pure bindings that lead only to `output`, and run once for each piece of it.

    To compute output rows [start, stop), choose `lead` <= start - halo and `trail` <= the rows
    after stop + halo, both multiples of `alignment` and not negative. Trim lead*scale and
    trail*scale rows off each sliced operand, and off each size argument that gives a cut axis.
    Run the members as they are, and keep rows [start - lead, stop - lead) of what comes out.
    With lead = trail = 0 this is the original computation.

    Attributes:
        members: In the order in which they run; the last defines `output`.
        cuts: For each result of a member.
        operand_cuts: For each member, the cut in which it reads each operand, or None for whole.
        length: The output's rows at the sample.
        piece: The rows in each piece but the last; a multiple of `alignment`.
        results: If given, these leave the region, and `output` only measures its rows. One that
            has no cut is the sum of its pieces. There is no halo then.
    """

    members: list[Binding]
    output: Var
    cuts: dict[Atom, Cut]
    operand_cuts: dict[Binding, tuple[Cut | None, ...]]
    halo: int
    alignment: int
    length: int
    piece: int
    results: Sequence[Var] = ()

    @property
    def outputs(self) -> list[Var]:
        return list(self.results or [self.output])

    @property
    def axis(self) -> int:
        return self.cuts[self.output].axis

    @property
    def trips(self) -> int:
        return -(-self.length // self.piece)

    @property
    def share(self) -> float:
        """The part of each cut value that exists at one time."""
        return min(1.0, (self.piece + 2 * self.halo) / self.length)

    def inputs(self) -> list[tuple[Atom, Cut | None]]:
        """What it reads from outside, and in which cut; each pair once."""
        pairs = (
            (atom, cut)
            for member in self.members
            for atom, cut in zip(member.operands, self.operand_cuts[member], strict=True)
            if atom is not None and atom not in self.cuts
        )
        return list(dict.fromkeys(pairs))

    def as_binding(self) -> Binding:
        operands = tuple(dict.fromkeys(atom for atom, _ in self.inputs()))
        return Binding(CHUNKED, operands, [*self.outputs], origin=self)


def members_of(binding: Binding) -> list[Binding]:
    """Those of the region that it stands for, or else itself."""
    members: list[Binding] = binding.origin.members if binding.op == CHUNKED else [binding]
    return members
