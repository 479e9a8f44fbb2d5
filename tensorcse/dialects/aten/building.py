"""Builds calls, and the integers that dynamic sizes stand for."""

import functools
from collections.abc import Sequence
from typing import Any

from tensorcse.dialects.aten import layouts
from tensorcse.ir import sizes
from tensorcse.ir.program import Binding, Body, Slot, Var
from tensorcse.ir.sizes import Factor, Size, Symbol
from tensorcse.ir.types import UNKNOWN, Type

Number = int | Var

_FUNCTIONS = {"floordiv": "operator.floordiv", "min": "torch.sym_min", "max": "torch.sym_max"}


class Builder:
    """Appends to `bindings`, in a function that has these parameters."""

    def __init__(self, params: Sequence[Var]) -> None:
        self.bindings: list[Binding] = []
        self._numbers: dict[Size, Number] = {}
        self._calls: dict[tuple[str, Number, Number], Var] = {}
        self._holders: dict[Factor, tuple[Var, int]] = {}
        for param in params:
            for axis, size in enumerate(param.type.contents or param.type.shape or ()):
                if not isinstance(size, int) and isinstance(size.factor, Symbol):
                    self._holders.setdefault(size.factor, (param, axis))
                    if param.type.contents:
                        self._numbers[size] = param

    def call(
        self, op: str, type: Type = UNKNOWN, bodies: Sequence[Body] = (), /, **arguments: Any
    ) -> Var:
        operands: list[Var] = []

        def encode(value: Any) -> Any:
            if isinstance(value, Var):
                operands.append(value)
                return Slot(len(operands) - 1)
            return tuple(map(encode, value)) if isinstance(value, tuple | list) else value

        attrs, result = {name: encode(value) for name, value in arguments.items()}, Var(type)
        self.bindings.append(Binding(op, tuple(operands), [result], attrs, bodies))
        return result

    def can_compute(self, size: Size) -> bool:
        return all(
            factor in self._holders
            if isinstance(factor, Symbol)
            else factor.function in _FUNCTIONS and all(map(self.can_compute, factor.args))
            for factor in sizes.factors(size)
        )

    def number(self, size: Size) -> Number:
        if isinstance(size, int):
            return size
        if size not in self._numbers:
            self._numbers[size] = self._compute(size)
        return self._numbers[size]

    def _compute(self, size: sizes.Expr) -> Number:
        if isinstance(size.factor, Symbol):
            return self.extent(*self._holders[size.factor])
        if size.factor is not None:
            args = size.factor.args
            ordered = args if isinstance(args, tuple) else sorted(args, key=sizes.show)
            apply = functools.partial(self._apply, _FUNCTIONS[size.factor.function])
            return functools.reduce(apply, map(self.number, ordered))
        total: Number = 0
        for monomial, coefficient in size.terms.items():
            parts = [sizes.of_factor(factor) for factor, power in monomial for _ in range(power)]
            numbers = map(self.number, sorted(parts, key=sizes.show))
            term: Number = coefficient
            total = self.add(total, functools.reduce(self.multiply, numbers, term))
        return total

    def extent(self, tensor: Var, axis: int) -> Var:
        return self.call("aten.sym_size.int", layouts.integer(None), self=tensor, dim=axis)

    def add(self, a: Number, b: Number) -> Number:
        if isinstance(a, int) and isinstance(b, int):
            return a + b
        return b if a == 0 else a if b == 0 else self._apply("operator.add", a, b)

    def multiply(self, a: Number, b: Number) -> Number:
        if isinstance(a, int) and isinstance(b, int):
            return a * b
        return b if a == 1 else a if b == 1 else self._apply("operator.mul", a, b)

    def _apply(self, op: str, a: Number, b: Number) -> Number:
        if (op, a, b) not in self._calls:
            self._calls[op, a, b] = self.call(op, layouts.integer(None), arg0=a, arg1=b)
        return self._calls[op, a, b]

    def dense_strides(self, shape: Sequence[Number], order: Sequence[int]) -> list[Number]:
        """`order` lists the axes from the outermost in memory to the innermost."""
        strides: list[Number] = [1] * len(shape)
        for outer, inner in zip(order[-2::-1], order[::-1], strict=False):
            strides[outer] = self.multiply(strides[inner], shape[inner])
        return strides
