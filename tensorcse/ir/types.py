"""What is proven about a value."""

from collections.abc import Hashable
from typing import NamedTuple

from tensorcse.ir.sizes import Size

Shape = tuple[Size, ...]

MAX_CONTENTS = 16
"""The most elements that an integer tensor may have for them to be tracked as sizes."""


class Type(NamedTuple):
    """None stands for unknown. A value that is no tensor, such as a sequence, has no dtype.

    Attributes:
        dtype: NumPy's name where it has one, such as "float32", else the framework's.
        shape: Sizes that the runtime cannot contradict; the file's own claims never enter.
        contents: The elements of a small integer tensor, in row-major order.
        layout: Whatever else must be equal for one value to stand in for another, such as
            device and strides.
    """

    dtype: str | None = None
    shape: Shape | None = None
    contents: Shape | None = None
    layout: Hashable = None

    @property
    def static_shape(self) -> tuple[int, ...] | None:
        return static(self.shape)


UNKNOWN = Type()


def static(sizes: Shape | None) -> tuple[int, ...] | None:
    """The same sizes, if every one is a number."""
    if sizes is None:
        return None
    numbers = tuple(size for size in sizes if isinstance(size, int))
    return numbers if len(numbers) == len(sizes) else None
