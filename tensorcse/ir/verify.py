"""The invariants that importers establish and every pass keeps.

1. A variable is defined once.
2. It is read only after that, in the same function or one nested in it.
3. A module-level function reads no variable of another.
4. Captures and the operands of a call fit the function's parameters.
5. No function reaches itself.
6. A binding, a body and a nested function each stand in one place, since passes edit them.
7. Operands, results and parameters are tuples and lists of the right kind of value.
8. Types are well formed, and a constant's data fills its type.
9. Attributes hold only the values that `Attrs` lists, and a slot names an operand.
10. A region fits its body, and its pieces make up each of its results.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from tensorcse.ir import sizes
from tensorcse.ir.constants import Const
from tensorcse.ir.program import CALLEE, Attrs, Binding, Body, Function, Module, Opaque, Slot, Var
from tensorcse.ir.regions import Region
from tensorcse.ir.types import Type


class MalformedError(Exception):
    """A fault of the importer or pass that made the module, not of the user's model."""

    def __init__(self, invariant: int, message: str) -> None:
        super().__init__(f"invariant {invariant}: {message}")
        self.invariant = invariant


def verify(module: Module) -> None:
    """Raise `MalformedError` at the first broken invariant. Takes linear time."""
    _Verifier().closed(module.main)


class _Verifier:
    def __init__(self) -> None:
        self._owners: dict[Var, Function] = {}  # the module-level function around the definition
        self._placed: set[Binding | Body | Function] = set()
        self._closed: set[Function] = set()
        self._open: set[Function] = set()
        self._visible: set[Var] = set()
        self._owner = Function([], [], [])
        self._binding: Binding | None = None

    def closed(self, function: Function) -> None:
        if function not in self._closed:
            outer = self._owner, self._visible
            self._owner, self._visible = function, set()
            self._function(function)
            self._owner, self._visible = outer
            self._closed.add(function)

    def _require(self, holds: bool, invariant: int, message: str, subject: object = None) -> None:
        if not holds:
            place = f"in {self._owner.name!r}"
            if self._binding is not None:
                place = f"at {self._binding.op!r} {place}"
            name = subject.name if isinstance(subject, Var | Const | Function) else subject
            raise MalformedError(invariant, f"{message.format(repr(name))} ({place})")

    def _place(self, item: Binding | Body | Function) -> None:
        self._require(item not in self._placed, 6, "one {} is in two places", type(item).__name__)
        self._placed.add(item)

    def _function(self, function: Function) -> None:
        self._require(function not in self._open, 5, "{} reaches itself", function)
        self._place(function)
        self._open.add(function)
        outer, self._binding = self._binding, None
        self._attrs(function.attrs, 0)
        self._define(function.params)
        for binding in function.bindings:
            self._step(binding)
        self._binding = None
        self._read(function.results)
        self._visible.difference_update(function.params, *(b.results for b in function.bindings))
        self._open.remove(function)
        self._binding = outer

    def _step(self, binding: Binding) -> None:
        self._binding = binding
        self._place(binding)
        self._require(isinstance(binding.operands, tuple), 7, "the operands are no tuple")
        self._require(isinstance(binding.results, list), 7, "the results are no list")
        self._read(binding.uses())
        self._attrs(binding.attrs, len(binding.operands))
        for body in binding.bodies:
            self._place(body)
            self._fit(binding, body)
            if body.captures is None:
                self._function(body.function)
            else:
                self.closed(body.function)
        self._define(binding.defines())
        if isinstance(binding, Region):
            self._require(not (fault := binding.fault()), 10, f"the region {fault}")

    def _fit(self, binding: Binding, body: Body) -> None:
        function, captures = body.function, body.captures or ()
        own = len(function.params) - len(captures)
        self._require(own >= 0, 4, "{} has fewer parameters than captures", function)
        for atom, param in zip(captures, function.params[own:], strict=True):
            dtypes = {atom.type.dtype, param.type.dtype} - {None}
            self._require(len(dtypes) <= 1, 4, "{} captures a value of another dtype", param)
        if body.role == CALLEE:  # a call may leave out the last operands and results
            self._require(len(binding.operands) <= own, 4, "too many operands for {}", function)
            asked, given = len(binding.results), len(function.results)
            self._require(asked <= given, 4, "too many results for {}", function)

    def _define(self, variables: Iterable[Var]) -> None:
        for var in variables:
            self._require(isinstance(var, Var), 7, "{} is defined but is no variable", var)
            self._require(var not in self._owners, 1, "{} is defined twice", var)
            self._type(var)
            self._owners[var] = self._owner
            self._visible.add(var)

    def _read(self, atoms: Iterable[object]) -> None:
        for atom in atoms:
            if isinstance(atom, Const):
                self._constant(atom)
            elif not isinstance(atom, Var):
                self._require(False, 7, "{} is read but is no variable or constant", atom)
            elif atom not in self._visible:
                foreign = self._owners.get(atom, self._owner) is not self._owner
                self._require(not foreign, 3, "{} belongs to another function", atom)
                self._require(False, 2, "{} is read where it is not defined", atom)

    def _type(self, atom: Var | Const) -> None:
        fault = _type_fault(atom.type)
        self._require(not fault, 8, f"the type of {{}} {fault}", atom)

    def _constant(self, const: Const) -> None:
        self._type(const)
        if const.readable:
            shape, width = const.type.static_shape, np.dtype(const.type.dtype).itemsize
            filled = shape is not None and math.prod(shape) * width == const.nbytes
            self._require(filled, 8, "the data of {} does not fill its type", const)

    def _attrs(self, attrs: Attrs, operands: int) -> None:
        for name, value in attrs.items():
            self._require(isinstance(name, str), 9, "the attribute name {} is no string", name)
            self._value(name, value, operands)

    def _value(self, name: str, value: Any, operands: int) -> None:
        if isinstance(value, tuple):
            for item in value:
                self._value(name, item, operands)
        elif isinstance(value, Const):
            self._constant(value)
        elif isinstance(value, Slot):
            self._require(0 <= value.index < operands, 9, "a slot in {} names no operand", name)
        elif isinstance(value, Opaque):
            self._require(_hashable(value.text), 9, "the text of {} cannot be hashed", name)
        else:  # exact types, because keys tell 1 from np.int64(1)
            plain = value is None or type(value) in (bool, int, float, str, sizes.Expr)
            self._require(plain, 9, f"{{}} holds a {type(value).__name__}", name)


def _type_fault(checked: Type) -> str:
    if not isinstance(checked, Type) or not _hashable(checked):
        return "is no hashable Type"
    dtype, shape, contents, _ = checked
    if not isinstance(dtype, str | None):
        return "has a dtype that is no string"
    for items in (shape, contents):
        if not isinstance(items, tuple | None) or {*map(type, items or ())} - {int, sizes.Expr}:
            return "holds something other than a tuple of sizes"
    if any(isinstance(size, int) and size < 0 for size in shape or ()):
        return "has a negative size"
    if contents is not None and shape is not None and sizes.product(shape) != len(contents):
        return "has contents that do not fit its shape"
    return ""


def _hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True
