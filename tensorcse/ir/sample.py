"""The sizes that a plan is made for."""

import math
import re
from collections.abc import Mapping
from functools import cache

from tensorcse.ir import sizes
from tensorcse.ir.program import Atom
from tensorcse.ir.sizes import Factor, Size

_MOST_ELEMENTS = 1 << 62  # no runtime has more, and sums of such sizes stay within a float


class Sample:
    """A number for each size symbol. A size that depends on any other symbol counts as one."""

    def __init__(self, values: Mapping[Factor, int]) -> None:
        self.values = values
        self._sizes: dict[Size, int] = {}
        self._bytes: dict[Atom, int] = {}

    def size(self, size: Size) -> int:
        if isinstance(size, int):
            return size
        if size not in self._sizes:
            number = sizes.substitute(size, self.values)
            self._sizes[size] = max(number, 0) if isinstance(number, int) else 1
        return self._sizes[size]

    def shape(self, atom: Atom) -> tuple[int, ...]:
        shape = tuple(map(self.size, atom.type.shape or ()))
        if math.prod(filter(None, shape)) > _MOST_ELEMENTS:
            return _MOST_ELEMENTS, *[1] * (len(shape) - 1)
        return shape

    def nbytes(self, atom: Atom) -> int:
        """As a dense tensor; zero where its type is not known."""
        if atom not in self._bytes:
            known = atom.type.shape is not None
            self._bytes[atom] = known * math.prod(self.shape(atom)) * _bits(atom.type.dtype) // 8
        return self._bytes[atom]


@cache
def _bits(dtype: str | None) -> int:
    width = re.search(r"\d+", dtype or "")
    return int(width[0]) if width else 8 * (dtype == "bool")
