"""Reading a binding's arguments, whether its opset makes them attributes or operands."""

import math
from typing import Any

from tensorcse.ir import sizes
from tensorcse.ir.constants import Const
from tensorcse.ir.facts import Facts
from tensorcse.ir.program import Atom, Binding, Opaque
from tensorcse.ir.sizes import Size
from tensorcse.ir.types import MAX_CONTENTS, UNKNOWN, Shape, Type, static


class Unproven(Exception):
    """A rule needs something that is not known."""


NO_ANSWER = (Unproven, IndexError, ValueError)
"""What a rule may raise. The last two come from invalid nodes, which the runtime reports."""


class Node:
    __slots__ = ("_defaults", "binding", "facts", "op", "opset")

    def __init__(
        self, binding: Binding, defaults: dict[str, Any], opset: int, facts: Facts
    ) -> None:
        self.binding, self._defaults, self.opset, self.facts = binding, defaults, opset, facts
        self.op = binding.op

    def attr(self, name: str, default: Any = None) -> Any:
        value = self.binding.attrs.get(name, self._defaults.get(name, default))
        if isinstance(value, Opaque):
            raise Unproven
        return value

    def has(self, index: int) -> bool:
        return index < len(self.binding.operands) and self.binding.operands[index] is not None

    def operand(self, index: int = 0) -> Atom:
        atom = self.binding.operands[index]
        if atom is None:
            raise Unproven
        return atom

    def operands(self) -> list[Atom]:
        return [self.operand(index) for index in range(len(self.binding.operands))]

    def dtype(self, index: int = 0) -> str | None:
        return self.operand(index).type.dtype

    def shape(self, index: int = 0) -> Shape:
        return known(self.operand(index).type.shape)

    def result(self) -> Type:
        result = self.binding.results[0]
        return UNKNOWN if result is None else result.type

    def axis(self, name: str = "axis", default: int | None = None) -> int:
        axis = self.attr(name, default)
        if axis is None:
            raise Unproven
        return wrap(axis, len(self.shape()))

    def sizes(self, name: str, index: int) -> Shape | None:
        """An integer argument's elements, or None if it is left out."""
        if self.has(index):
            return known(elements(self.operand(index)))
        value = self.attr(name)
        return None if value is None else tuple(value)

    def ints(self, name: str, index: int) -> tuple[int, ...] | None:
        values = self.sizes(name, index)
        return None if values is None else known(static(values))

    def axes(self, index: int, rank: int) -> list[int] | None:
        axes = self.ints("axes", index)
        return None if axes is None else [wrap(axis, rank) for axis in axes]

    def as_sizes(self, index: int) -> Shape:
        """The elements of an operand that is used as sizes, with a symbol for each unknown one.

        Only such operands get symbols: arithmetic on other integers may overflow.
        """
        atom = self.operand(index)
        if (values := elements(atom)) is None:
            count = math.prod(known(atom.type.static_shape))
            if count > MAX_CONTENTS or isinstance(atom, Const):
                raise Unproven
            values = tuple(sizes.symbol(low=-sizes.INF) for _ in range(count))
            if atom.type.dtype == "int64":
                atom.type = atom.type._replace(contents=values)
        return values

    def at_most(self, a: Size, b: Size) -> bool:
        return a == b or self.facts.nonnegative(b - a) or sizes.at_most(a, b)

    def least(self, a: Size, b: Size) -> Size:
        return a if self.at_most(a, b) else b if self.at_most(b, a) else sizes.minimum(a, b)

    def distance(self, start: Size, stop: Size) -> Size:
        """The length of a range, which is zero if it runs backwards."""
        return stop - start if self.at_most(start, stop) else sizes.maximum(stop - start, 0)


def known[T](value: T | None) -> T:
    if value is None:
        raise Unproven
    return value


def wrap(axis: int, rank: int) -> int:
    return range(rank)[axis]


def elements(atom: Atom) -> Shape | None:
    """The elements of a short integer or boolean tensor."""
    if atom.type.contents is None and isinstance(atom, Const) and atom.readable:
        exact = "float" not in (atom.type.dtype or "")
        if exact and math.prod(atom.type.static_shape or ()) <= MAX_CONTENTS:
            return tuple(map(int, atom.array().ravel()))
    return atom.type.contents
