"""A module as text. docs/internals/ir.md has the syntax."""

import math
import struct
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import groupby
from typing import Any

from tensorcse.ir import sizes
from tensorcse.ir.axes import Cut
from tensorcse.ir.constants import Const
from tensorcse.ir.dialect import Permit, permits
from tensorcse.ir.program import Atom, Attrs, Binding, Body, Function, Module, Opaque, Slot, Var
from tensorcse.ir.sizes import Size, Symbol
from tensorcse.ir.syntax import label, pack, quote, word
from tensorcse.ir.types import MAX_CONTENTS, UNKNOWN, Type

_INDENT = "  "
_MAX_INLINE_BYTES = 8 * MAX_CONTENTS

Number = Callable[[Size], int]


def to_text(
    module: Module, *, names: bool = True, types: bool = True, at: Number | None = None
) -> str:
    """With `names` and `types` off, equal texts mean the same program up to renaming.

    `at` gives a number to write in place of each size.
    """
    return _Printer(module, names, types, at).text()


class _Names:
    """Gives each object a name of its own, its given one where that is free."""

    def __init__(self, keep: bool, prefix: str = "") -> None:
        self.of: dict[Any, str] = {}
        self._keep, self._prefix = keep, prefix
        self._taken: set[str] = set()
        self._tried: Counter[str] = Counter()

    def __call__(self, item: Var | Const | Function | Symbol, default: str = "") -> str:
        if item not in self.of:
            name = wish = (item.name if self._keep else "") or default
            while not name or name in self._taken:
                count = self._tried[wish]
                name = f"{wish}.{count + 1}" if wish else f"{self._prefix}{count}"
                self._tried[wish] += 1
            self.of[item] = name
            self._taken.add(name)
        return self.of[item]


class _Printer:
    def __init__(self, module: Module, names: bool, types: bool, at: Number | None) -> None:
        self._at = at
        self._module, self._names, self._types = module, names, types
        self._variables = _Names(names)
        self._functions = _Names(names, "f")
        self._handles = _Names(names, "c")
        self._symbols = _Names(names, "s")
        self._permits: dict[object, Permit] = {}

    def text(self) -> str:
        module, dialect = self._module, self._module.dialect
        functions = module.functions()
        bodies = (body for f in functions for binding in f.bindings for body in binding.bodies)
        closed = {module.main, *(body.function for body in bodies if body.captures is not None)}
        settings = ", ".join(self._attrs(dialect.settings))
        self._functions(module.main, "main")
        definitions = [self._definition(function) for function in functions if function in closed]
        handles = [
            f"const {label('$', name)}: {self._type(const.type)}"
            for const, name in self._handles.of.items()
        ]
        bounds = sorted(
            f"size {word(name)} >= {symbol.low}"
            for symbol, name in self._symbols.of.items()
            if symbol.low != 0
        )
        header = f"dialect {word(dialect.name)}" + (settings and f"({settings})")
        return "\n\n".join(["\n".join([header, *bounds, *handles]), *definitions]) + "\n"

    def _definition(self, function: Function) -> str:
        self._variables = _Names(self._names)
        return f"func {label('@', self._functions(function))}{self._function(function, '')}"

    def _function(self, function: Function, outer: str) -> str:
        indent = outer + _INDENT
        signature = [*map(self._declare, function.params), *self._attrs(function.attrs)]
        lines = [f"({', '.join(signature)}) {{"]
        for pure, run in groupby(function.bindings, self._is_pure):
            if pure:
                block = [self._binding(binding, indent + _INDENT) for binding in run]
                lines += [f"{indent}dataflow {{", *block, f"{indent}}}"]
            else:
                lines += [self._binding(binding, indent) for binding in run]
        returned = f"{indent}return {self._atoms(function.results)}".rstrip()
        return "\n".join([*lines, returned, f"{outer}}}"])

    def _is_pure(self, binding: Binding) -> bool:
        return permits(self._module.dialect, binding, self._permits) == Permit.PURE

    def _binding(self, binding: Binding, indent: str) -> str:
        results = ", ".join(map(self._declare, binding.results))
        arguments = [*map(self._atom, binding.operands), *self._attrs(binding.attrs)]
        arguments += [f"{word(body.role)}={self._body(body, indent)}" for body in binding.bodies]
        return f"{indent}{results and results + ' = '}{word(binding.op)}({', '.join(arguments)})"

    def _body(self, body: Body, indent: str) -> str:
        if body.captures is None:
            return f"func{self._function(body.function, indent)}"
        captures = self._atoms(body.captures)
        return label("@", self._functions(body.function)) + (captures and f"[{captures}]")

    def _declare(self, var: Var | None) -> str:
        text = self._atom(var)
        if var is not None and self._types and var.type != UNKNOWN:
            text += f": {self._type(var.type)}"
        if var is not None and (cut := var.cut):
            scale = () if cut == Cut(cut.axis) else (*cut.scale.as_integer_ratio(), cut.outer)
            text += f" cut({self._sizes([cut.axis, *scale])})"
        return text

    def _atoms(self, atoms: Iterable[Atom]) -> str:
        return ", ".join(map(self._atom, atoms))

    def _atom(self, atom: Atom | None) -> str:
        if atom is None:
            return "_"
        if isinstance(atom, Var):
            return label("%", self._variables(atom))
        if atom.data is None or atom.type.static_shape is None or atom.nbytes > _MAX_INLINE_BYTES:
            return label("$", self._handles(atom))
        return self._type(atom.type, _elements(atom, b"".join(atom.data.blocks())))

    def _type(self, type: Type, elements: str | None = None) -> str:
        text = "?" if type.dtype is None else word(type.dtype)
        if type.shape is not None:
            text += f"[{self._sizes(type.shape)}]"
        if elements is None and type.contents is not None:
            elements = self._sizes(type.contents)
        if elements is not None:
            text += f"{{{elements}}}"
        if type.layout is not None:
            text += f" layout {quote(self._layout(type.layout))}"
        return text

    def _layout(self, layout: Hashable) -> str:
        """Strides are sizes, and are named as in the shape beside them."""
        if isinstance(layout, tuple):
            return f"({', '.join(map(self._layout, layout))})"
        return self._sizes([layout]) if isinstance(layout, sizes.Expr) else str(layout)

    def _sizes(self, items: Iterable[Size]) -> str:
        texts = []
        for size in map(self._at, items) if self._at else items:
            for symbol in sorted(_symbols(size), key=lambda symbol: symbol.age):
                self._symbols(symbol)  # `show` meets them in an order that differs between runs
            texts.append(sizes.show(size, lambda symbol: word(self._symbols(symbol))))
        return ", ".join(texts)

    def _attrs(self, attrs: Attrs) -> list[str]:
        return [f"{word(name)}={self._value(attrs[name])}" for name in sorted(attrs)]

    def _value(self, value: Any) -> str:
        if value is None or isinstance(value, bool):
            return str(value).lower()
        if isinstance(value, float) and math.isnan(value):
            data = struct.pack("<d", value)
            return "nan" if data == struct.pack("<d", math.nan) else _bits(data)
        if isinstance(value, int | float):
            return str(value)
        if isinstance(value, tuple):
            return f"({', '.join(map(self._value, value))}{',' * (len(value) == 1)})"
        if isinstance(value, Const):
            return self._atom(value)
        if isinstance(value, sizes.Expr):
            return f"size({self._sizes([value])})"
        if isinstance(value, Slot):
            return f"slot({value.index})"
        if isinstance(value, Opaque):
            return f"opaque({self._value(value.text)})"
        return quote(value if isinstance(value, str) else repr(value))


def _elements(const: Const, data: bytes) -> str:
    """Numbers where reading them back gives the same bits, which a NaN's payload does not."""
    if const.readable:
        array = const.array().ravel()
        numbers = [float(str(x)) for x in array] if array.dtype.kind == "f" else array.tolist()
        if pack(numbers, const.type.dtype) == data:
            return ", ".join(map(str, numbers)).lower()
    return _bits(data)


def _bits(data: bytes) -> str:
    return f'bits "{data.hex()}"'


def _symbols(size: Size) -> Iterator[Symbol]:
    for factor in sizes.factors(size):
        if isinstance(factor, Symbol):
            yield factor
        else:
            for argument in factor.args:
                yield from _symbols(argument)
