"""Text to a module. docs/internals/ir.md has the syntax."""

import math
import struct
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

import numpy as np

from tensorcse.errors import InputError
from tensorcse.ir import sizes
from tensorcse.ir.axes import Cut
from tensorcse.ir.constants import NUMPY_DTYPES, Const, in_memory
from tensorcse.ir.dialect import Dialect
from tensorcse.ir.program import Atom, Binding, Body, Function, Module, Opaque, Slot, Var
from tensorcse.ir.regions import CHUNKED, Region
from tensorcse.ir.sizes import Size
from tensorcse.ir.syntax import Token, error, label, pack, quote, tokenize
from tensorcse.ir.types import Type, static

MAX_DEPTH = 100
"""Of brackets, and of functions that run one another: passes recurse over both."""

DialectLookup = Callable[[str], Callable[..., Dialect]]

_NAMES = ("word", "string")
_LITERALS = {"none": None, "true": True, "false": False}
_DESCRIPTIONS = {
    "word": "a name",
    "string": "a string",
    "number": "a number",
    "end": "the end",
    "%": "a variable",
    "@": "a function",
    "$": "a constant",
}


def parse(text: str, dialect_by_name: DialectLookup) -> Module:
    """Read what `to_text` writes. The last function is the main one."""
    return _Parser(text).module(dialect_by_name)


class _Cursor:
    def __init__(self, text: str) -> None:
        self._tokens, self._index, self._depth = tokenize(text), 0, 0

    def _peek(self, ahead: int = 0) -> str:
        return self._tokens[min(self._index + ahead, len(self._tokens) - 1)].kind

    def _accept(self, kind: str) -> bool:
        found = self._peek() == kind
        self._index += found
        return found

    def _expect(self, *kinds: str) -> Token:
        """The first kind is the one that an error asks for."""
        token = self._tokens[self._index]
        if token.kind not in kinds:
            wanted = _DESCRIPTIONS.get(kinds[0]) or quote(kinds[0])
            found = "the end" if token.kind == "end" else quote(token.text[:40])
            raise error(token.line, f"expected {wanted}, found {found}")
        self._index += 1
        return token

    def _error(self, cause: str) -> InputError:
        """About what has just been read."""
        return error(self._tokens[self._index - 1].line, cause)

    def _items(self, opening: str, closing: str) -> Iterator[None]:
        """Yields before each item of a list, for the caller to read it."""
        self._expect(opening)
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise self._error(f"nested more than {MAX_DEPTH} deep")
        while self._peek() != closing:
            yield
            if not self._accept(","):
                break
        self._expect(closing)
        self._depth -= 1

    def _list[T](self, opening: str, item: Callable[[], T], closing: str) -> tuple[T, ...]:
        return tuple([item() for _ in self._items(opening, closing)])

    def _sequence[T](self, item: Callable[[], T]) -> list[T]:
        items = [item()]
        while self._accept(","):
            items.append(item())
        return items


class _ValueParser(_Cursor):
    """Sizes, types, constants and attribute values."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._symbols: dict[str, Size] = {}
        self._handles: dict[str, Const] = {}

    def _number(self) -> int | float:
        sign = -1 if self._accept("-") else 1
        text = self._expect("number", "inf", "nan").text
        try:
            return sign * (int(text) if text.isdigit() else float(text))
        except ValueError:
            raise self._error("a number is too long") from None

    def _integer(self) -> int:
        if not isinstance(number := self._number(), int):
            raise self._error(f"expected an integer, found {number}")
        return number

    def _size(self) -> Size:
        total: Size = 0
        sign = -1 if self._accept("-") else 1
        try:
            while sign:
                term = self._factor() * sign
                while self._accept("*"):
                    term = term * self._factor()
                total = total + term
                sign = 1 if self._accept("+") else -self._accept("-")
        except OverflowError:
            raise self._error("a size is too large") from None
        return total

    def _factor(self) -> Size:
        if self._peek() == "number":
            return self._integer()
        if self._accept("?"):
            return sizes.symbol()
        name = self._expect(*_NAMES).text
        if self._peek() != "(":
            if name not in self._symbols:
                self._symbols[name] = sizes.symbol(name)
            return self._symbols[name]
        if name not in sizes.FUNCTIONS:
            raise self._error(f"{quote(name)} is no function of sizes")
        arguments = self._list("(", self._size, ")")
        try:
            return sizes.FUNCTIONS[name](*arguments)
        except TypeError, ValueError:
            raise self._error(f"{name} cannot take {len(arguments)} arguments") from None

    def _dtype(self) -> str | None:
        return None if self._accept("?") else self._expect(*_NAMES).text

    def _layout(self) -> str | None:
        return self._expect("string").text if self._accept("layout") else None

    def _type(self) -> Type:
        dtype = self._dtype()
        shape = self._list("[", self._size, "]") if self._peek() == "[" else None
        contents = self._list("{", self._size, "}") if self._peek() == "{" else None
        return Type(dtype, shape, contents, self._layout())

    def _constant(self) -> Const:
        if self._peek() == "$":
            return self._look_up(self._handles, "$")
        dtype, shape = self._dtype(), static(self._list("[", self._size, "]"))
        if shape is None or min(shape, default=0) < 0:
            raise self._error("the sizes of a constant must be numbers, zero or more")
        if self._peek(1) == "bits":
            self._expect("{")
            data = self._bits()
            self._expect("}")
        else:
            data = self._pack(self._list("{", self._element, "}"), dtype)
        if dtype in NUMPY_DTYPES and len(data) != math.prod(shape) * np.dtype(dtype).itemsize:
            raise self._error(f"the elements do not fill the shape {list(shape)}")
        return Const(Type(dtype, shape, None, self._layout()), in_memory(data))

    def _element(self) -> bool | int | float:
        if self._peek() in ("true", "false"):
            return self._expect("true", "false").kind == "true"
        return self._number()

    def _pack(self, elements: tuple[bool | int | float, ...], dtype: str | None) -> bytes:
        if dtype not in NUMPY_DTYPES:
            raise self._error(f"the elements of {quote(dtype or '?')} must be given as bits")
        try:
            data = pack(elements, dtype)
            if "float" in dtype or np.frombuffer(data, dtype).tolist() == list(elements):
                return data
        except OverflowError, ValueError:
            pass
        raise self._error(f"an element is no {dtype}")

    def _bits(self) -> bytes:
        self._expect("bits")
        digits = self._expect("string").text
        try:
            return bytes.fromhex(digits)
        except ValueError:
            raise self._error("bits must be pairs of hexadecimal digits") from None

    def _value(self) -> Any:
        kind = self._peek()
        if kind in _LITERALS:
            return _LITERALS[self._expect(kind).kind]
        if kind == "(":
            return self._list("(", self._value, ")")
        if kind in ("$", "?") or (kind in _NAMES and self._peek(1) == "["):
            return self._constant()
        if kind == "string":
            return self._expect(kind).text
        if self._accept("size"):
            return self._argument(self._size)
        if self._accept("slot"):
            return Slot(self._argument(self._integer))
        if self._accept("opaque"):
            return Opaque(self._argument(self._value))
        if kind == "bits":
            if len(data := self._bits()) != 8:
                raise self._error("a float has 8 bytes")
            return struct.unpack("<d", data)[0]
        return self._number()

    def _argument[T](self, item: Callable[[], T]) -> T:
        if len(items := self._list("(", item, ")")) != 1:
            raise self._error("expected one argument")
        return items[0]

    def _attribute(self, attrs: dict[str, Any]) -> None:
        name = self._expect(*_NAMES).text
        self._expect("=")
        self._define(attrs, "", name, self._value())

    def _look_up[T](self, table: dict[str, T], sigil: str) -> T:
        name = self._expect(sigil).text
        if name not in table:
            raise self._error(f"{label(sigil, name)} is not defined here")
        return table[name]

    def _define[T](self, table: dict[str, T], sigil: str, name: str, item: T) -> None:
        if name in table:
            raise self._error(f"{label(sigil, name)} is defined twice")
        table[name] = item


class _Parser(_ValueParser):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._variables: dict[str, Var] = {}
        self._functions: dict[str, Function] = {}
        self._heights: dict[Function, int] = {}

    def module(self, dialect_by_name: DialectLookup) -> Module:
        dialect = self._dialect(dialect_by_name)
        while self._peek() in ("size", "const"):
            self._declaration()
        while True:
            self._expect("func")
            name = self._expect("@").text
            function = self._function(name)
            self._define(self._functions, "@", name, function)
            if self._accept("end"):
                return Module(dialect, function)

    def _dialect(self, dialect_by_name: DialectLookup) -> Dialect:
        self._expect("dialect")
        name = self._expect(*_NAMES).text
        settings: dict[str, Any] = {}
        for _ in self._items("(", ")") if self._peek() == "(" else ():
            self._attribute(settings)
        try:
            return dialect_by_name(name)(**settings)
        except InputError as cause:
            raise self._error(str(cause)) from None
        except TypeError, ValueError, LookupError:
            raise self._error(f"these are not the settings of dialect {quote(name)}") from None

    def _declaration(self) -> None:
        if self._expect("size", "const").kind == "size":
            name = self._expect(*_NAMES).text
            self._expect(">=")
            if not (low := self._number()) < math.inf:
                raise self._error(f"{low} is no lower bound")
            self._define(self._symbols, "", name, sizes.symbol(name, low=low))
        else:
            name = self._expect("$").text
            self._expect(":")
            self._define(self._handles, "$", name, Const(self._type(), None, name))

    def _function(self, name: str = "") -> Function:
        known = len(self._variables)
        attrs: dict[str, Any] = {}
        function = Function([], [], [], attrs, name)
        for _ in self._items("(", ")"):
            if self._peek() == "%":
                function.params.append(param := self._declared())
                self._define(self._variables, "%", param.name, param)
            else:
                self._attribute(attrs)
        self._expect("{")
        while not self._accept("return"):
            if self._accept("dataflow"):  # derived from effects, so there is nothing to keep
                self._expect("{")
                while not self._accept("}"):
                    function.bindings.append(self._binding())
            else:
                function.bindings.append(self._binding())
        function.results = [] if self._peek() == "}" else self._sequence(self._atom)
        self._expect("}")
        while len(self._variables) > known:
            self._variables.popitem()
        below = (self._heights[body.function] for b in function.bindings for body in b.bodies)
        self._heights[function] = 1 + max(below, default=0)
        if self._heights[function] > MAX_DEPTH:
            raise self._error(f"nested more than {MAX_DEPTH} deep")
        return function

    def _declared(self) -> Var:
        var = Var(name=self._expect("%").text)
        if self._accept(":"):
            var.type = self._type()
        if self._peek() == "word":
            var.cut = self._cut()
        return var

    def _cut(self) -> Cut:
        match self._expect("word").text, self._list("(", self._size, ")"):
            case "cut", (int(axis),):
                return Cut(axis)
            case "cut", (int(axis), int(rows), int(per), outer) if min(rows, per) > 0:
                return Cut(axis, Fraction(rows, per), outer)
        raise self._error("expected cut(axis) or cut(axis, rows, per, runs)")

    def _binding(self) -> Binding:
        if self._peek() in ("}", "end"):
            self._expect("return" if self._peek() == "}" else "}")
        results: list[Var | None] = []
        if self._peek() in ("%", "_"):
            results = self._sequence(lambda: None if self._accept("_") else self._declared())
            self._expect("=")
        op = self._expect(*_NAMES).text
        operands: list[Atom | None] = []
        attrs: dict[str, Any] = {}
        bodies = []
        for _ in self._items("(", ")"):
            if self._peek(1) != "=":
                operands.append(None if self._accept("_") else self._atom())
            elif self._peek(2) in ("@", "func"):
                bodies.append(self._body())
            else:
                self._attribute(attrs)
        binding = (Region if op == CHUNKED else Binding)(
            op, tuple(operands), results, attrs, bodies
        )
        for var in binding.defines():
            self._define(self._variables, "%", var.name, var)
        return binding

    def _body(self) -> Body:
        role = self._expect(*_NAMES).text
        self._expect("=")
        if self._accept("func"):
            return Body(role, self._function())
        function = self._look_up(self._functions, "@")
        return Body(role, function, self._list("[", self._atom, "]") if self._peek() == "[" else ())

    def _atom(self) -> Atom:
        if self._peek() == "$" or self._peek(1) == "[":
            return self._constant()
        return self._look_up(self._variables, "%")
