"""Writing new ONNX bindings, and the integer arithmetic that computes a symbolic size."""

from collections.abc import Mapping
from fractions import Fraction
from functools import reduce
from typing import Any

from tensorcse.dialects.onnx.forms import integers
from tensorcse.ir import sizes
from tensorcse.ir.constants import Const
from tensorcse.ir.program import Atom, Binding, Var
from tensorcse.ir.sizes import Applied, Factor, Size
from tensorcse.ir.types import UNKNOWN, Type

Number = Atom | int
"""An int64 vector of one element."""
Sources = Mapping[Factor, tuple[Atom, int]]
"""For each symbol, a tensor and the axis of it that has that size."""


class Code:
    """Uses only what opset 11 has."""

    def __init__(self, sources: Sources) -> None:
        self.bindings: list[Binding] = []
        self._sources = sources
        self._known: dict[object, Atom] = {}

    def emit(self, op: str, *operands: Number, type: Type = UNKNOWN, **attrs: Any) -> Atom:
        atoms = tuple(map(self.atom, operands))
        key = op, atoms, tuple(attrs.items())
        if key not in self._known:
            self._known[key] = result = Var(type, op.lower())
            self.bindings.append(Binding(op, atoms, [result], attrs))
        return self._known[key]

    def atom(self, number: Number) -> Atom:
        return self.vector(number) if isinstance(number, int) else number

    def vector(self, *values: int) -> Atom:
        if values not in self._known:
            self._known[values] = integers(values)
        return self._known[values]

    def extent(self, tensor: Atom, axis: int) -> Atom:
        return self.emit("Gather", self.emit("Shape", tensor), axis)

    def add(self, a: Number, b: Number) -> Number:
        return b if a == 0 else a if b == 0 else self.emit("Add", a, b)

    def subtract(self, a: Number, b: Number) -> Number:
        return a if b == 0 else self.emit("Sub", a, b)

    def multiply(self, a: Number, b: Number) -> Number:
        return b if a == 1 else a if b == 1 else self.emit("Mul", a, b)

    def scale(self, a: Number, by: Fraction) -> Number:
        """Rounds toward zero."""
        product = self.multiply(a, by.numerator)
        return product if by.denominator == 1 else self.emit("Div", product, by.denominator)

    def at_least(self, a: Number, b: Number) -> Number:
        return self.emit("Where", self.emit("Less", a, b), b, a)

    def unless_equal(self, a: Number, b: Number, then: Number) -> Number:
        """`a`, or `then` where that equals `b`."""
        return self.emit("Where", self.emit("Equal", a, b), then, a)

    def can_compute(self, size: Size) -> bool:
        return all(map(self._can_compute_factor, sizes.factors(size)))

    def _can_compute_factor(self, factor: Factor) -> bool:
        if not isinstance(factor, Applied):
            return factor in self._sources
        rounds_down = factor.function != "floordiv" or factor.low >= 0
        return rounds_down and all(map(self.can_compute, factor.args))

    def size(self, size: Size) -> Number:
        if isinstance(size, int):
            return size
        total: Number = 0
        for monomial, coefficient in sorted(size.terms.items(), key=lambda t: _order(t[0])):
            parts = (
                f for f, power in sorted(monomial, key=lambda p: _order([p])) for _ in range(power)
            )
            numbers: list[Number] = [coefficient, *map(self._factor, parts)]
            total = self.add(total, reduce(self.multiply, numbers))
        return total

    def _factor(self, factor: Factor) -> Number:
        if not isinstance(factor, Applied):
            return self.extent(*self._sources[factor])
        ordered = factor.args if isinstance(factor.args, tuple) else sorted(factor.args, key=_text)
        return reduce(lambda a, b: self._apply(factor.function, a, b), map(self.size, ordered))

    def _apply(self, function: str, a: Number, b: Number) -> Number:
        if function in ("broadcast", "or_else"):
            return self.unless_equal(a, int(function == "broadcast"), b)
        if function in ("max", "min"):
            return self.emit(
                "Where", self.emit("Less", a, b), *((b, a) if function == "max" else (a, b))
            )
        return self.emit("Div", a, b if isinstance(b, int) else self.unless_equal(b, 0, 1))


def _text(size: Size) -> str:
    return sizes.show(size)


def _order(monomial: Any) -> list[tuple[str, int]]:
    """The same in every run, as a set's order is not."""
    return sorted((_text(sizes.of_factor(factor)), power) for factor, power in monomial)


def scalar(value: bool | int) -> Const:
    return Const.of(value, "bool" if isinstance(value, bool) else "int64")
