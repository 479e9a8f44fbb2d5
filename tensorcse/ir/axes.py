"""Which operand axes a result axis follows, and how a value is cut into pieces."""

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from tensorcse.ir.sizes import Size
from tensorcse.ir.types import Shape


class Follow(NamedTuple):
    """Trimming `scale` rows off an end of this operand axis trims one off that end of the result.

    Attributes:
        margin: How many operand rows next to a trimmed end the result's rows there would need.
            Where that is not zero, those rows come out wrong and are cropped later.
        regrouped: The operator is a reshape, so axis and scale follow from the shapes.
        multiple: The kernel takes only a multiple of this many operand rows.
        unbroken: A piece has to be one run of rows, since the call is told where that starts.
        stretched: Nothing proves that the operand is as long as the result: it may have one row.
    """

    axis: int
    scale: Fraction = Fraction(1)
    margin: int = 0
    regrouped: bool = False
    multiple: int = 1
    unbroken: bool = False
    stretched: bool = False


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
        elif isinstance(shape[own], int) and isinstance(result[axis], int):
            return None
        else:
            follows.append(Follow(own, stretched=True))
    return follows


class Cut(NamedTuple):
    """How a value is trimmed: by `scale` rows of `axis` for each row of its region.

    Where `outer` is not 1, the axis is that many runs in a row, and each run is trimmed: a piece
    of [batch, length] along the length is, once flattened, `Cut(0, outer=batch)`.
    """

    axis: int
    scale: Fraction = Fraction(1)
    outer: Size = 1
