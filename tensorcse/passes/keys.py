"""Bit-exact keys: equal keys mean equal values."""

import struct
from collections.abc import Callable, Hashable
from typing import Any

from tensorcse.ir.constants import Const, ConstantPool
from tensorcse.ir.dialect import Dialect
from tensorcse.ir.program import Atom, Attrs, Binding, Function, Var


class Keys:
    def __init__(self, dialect: Dialect, pool: ConstantPool) -> None:
        self._dialect, self._pool = dialect, pool
        self._numbers: dict[Hashable, int] = {}
        self._functions: dict[Function, Hashable] = {}

    def binding(
        self, binding: Binding, number: Callable[[Atom], Hashable] | None = None
    ) -> Hashable:
        """`number` says what stands for an operand, where that is not the operand itself."""
        dialect = self._dialect
        operands = dialect.canonical_operands(binding)
        if number is not None:
            operands = tuple(number(x) if isinstance(x, Var | Const) else x for x in operands)
        call: Hashable = binding.op, operands
        if (swapped := dialect.swapped(binding)) is not None:
            call = frozenset({call, (swapped, operands[::-1])})
        bodies = tuple(
            (b.role, self._known(b.function), tuple(map(number or _itself, b.captures or ())))
            for b in binding.bodies
        )
        required = [
            i for i in range(len(binding.results)) if not dialect.optional_result(binding, i)
        ]
        return call, self._attrs(dialect.canonical_attrs(binding)), bodies, len(required)

    def function(self, function: Function) -> Hashable:
        """Equal for closed functions that differ only in names and types."""
        places: dict[Atom, Hashable] = {param: i for i, param in enumerate(function.params)}

        def number(atom: Atom) -> Hashable:
            return self._pool.intern(atom) if isinstance(atom, Const) else places[atom]

        steps = []
        for binding in function.bindings:
            present = tuple(result is not None for result in binding.results)
            steps.append((self.binding(binding, number), present))
            for result in binding.defines():
                places[result] = len(places)
        results = tuple(map(number, function.results))
        key = len(function.params), tuple(steps), results, self._attrs(function.attrs)
        return self._numbers.setdefault(key, len(self._numbers))

    def _known(self, function: Function) -> Hashable:
        """Its key when first met, which stays true while it is simplified in place."""
        if function not in self._functions:
            self._functions[function] = self.function(function)
        return self._functions[function]

    def _attrs(self, attrs: Attrs) -> Hashable:
        return frozenset((name, self._value(v)) for name, v in attrs.items()) if attrs else None

    def _value(self, value: Any) -> Hashable:
        """Python has 1 == 1.0 == True and 0.0 == -0.0; operators do not."""
        if isinstance(value, float):
            return struct.pack("d", value)
        if isinstance(value, tuple):
            return tuple(map(self._value, value))
        if isinstance(value, Const):
            return self._pool.intern(value)
        return type(value).__name__, value


def _itself(atom: Atom) -> Atom:
    return atom
