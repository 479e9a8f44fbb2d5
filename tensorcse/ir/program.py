"""Programs in A-normal form.

Everything here is compared by identity. `name` and `origin` are provenance: importers fill
them and exporters read them, and they never decide whether two values are equal.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tensorcse.ir.axes import Cut
from tensorcse.ir.constants import Const
from tensorcse.ir.types import UNKNOWN, Shape, Type

if TYPE_CHECKING:
    from tensorcse.ir.dialect import Dialect


@dataclass(eq=False, slots=True)
class Var:
    """A value that is defined once, as a parameter or as the result of a binding.

    In the body of a region, a value with a `cut` is one piece, and `type` is that of the whole.
    """

    type: Type = UNKNOWN
    name: str = ""
    origin: Any = None
    cut: Cut | None = None


type Atom = Var | Const


def shape_of(atom: Atom | None) -> Shape:
    return (atom and atom.type.shape) or ()


@dataclass(frozen=True, slots=True)
class Opaque:
    """An attribute value that only its framework understands. Equal texts mean equal values."""

    text: Hashable
    value: Any = field(default=None, compare=False)


@dataclass(frozen=True, slots=True)
class Slot:
    """The place of an operand among the attributes, for operators that mix the two in a list."""

    index: int


type Attrs = Mapping[str, Any]
"""Values are None, bool, int, float, str, a size, Const, Opaque, Slot, or tuples of them."""


@dataclass(eq=False, slots=True)
class Function:
    """Bindings in the order in which they run. `attrs` are part of its meaning."""

    params: list[Var]
    bindings: list[Binding]
    results: list[Atom]
    attrs: Attrs = field(default_factory=dict)
    name: str = ""
    origin: Any = None


BOUNDARY = "backward"
"""The operator between forward and backward pass: it takes outputs, and gives their gradients."""


def boundary_of(function: Function) -> int | None:
    """The index of the binding between the forward and the backward pass, if it has both."""
    return next((i for i, binding in enumerate(function.bindings) if binding.op == BOUNDARY), None)


CALLEE = "callee"
"""The role of a named function that a binding calls on its operands."""


@dataclass(eq=False, slots=True)
class Body:
    """A function that a binding runs, in a role such as "then_branch".

    With `captures` None the function is nested: it belongs to this binding and may read the
    variables around it. Otherwise it is a closed, module-level function that many bindings may
    share, and `captures` are the values of its last parameters.
    """

    role: str
    function: Function
    captures: tuple[Atom, ...] | None = None
    origin: Any = None


@dataclass(eq=False, slots=True)
class Binding:
    """One operator of the source framework. None marks an omitted operand or result."""

    op: str
    operands: tuple[Atom | None, ...]
    results: list[Var | None]
    attrs: Attrs = field(default_factory=dict)
    bodies: Sequence[Body] = ()
    origin: Any = None

    def uses(self) -> Iterator[Atom]:
        """Operands and captures. What a nested body reads is seen only once it is lifted."""
        for operand in self.operands:
            if operand is not None:
                yield operand
        for body in self.bodies:
            yield from body.captures or ()

    def defines(self) -> list[Var]:
        return [result for result in self.results if result is not None]


@dataclass(eq=False, slots=True)
class Module:
    """A whole program. Its module-level functions are those that `main` reaches."""

    dialect: Dialect
    main: Function
    origin: Any = None

    def functions(self) -> list[Function]:
        """Every function, nested ones too, once each and before those that use it."""
        found: dict[Function, None] = {}

        def visit(function: Function) -> None:
            for binding in function.bindings:
                for body in binding.bodies:
                    if body.function not in found:
                        visit(body.function)
            found[function] = None

        visit(self.main)
        return list(found)
