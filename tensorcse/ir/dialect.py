"""The questions that passes ask about an operator. Every default is the safe answer."""

import enum
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol

from tensorcse.ir.axes import Follows, Sum
from tensorcse.ir.constants import Array
from tensorcse.ir.facts import Facts
from tensorcse.ir.forms import Form
from tensorcse.ir.program import Atom, Attrs, Binding, Body, Var
from tensorcse.ir.rows import Pick, Place
from tensorcse.ir.sizes import Size
from tensorcse.ir.types import Type


class Permit(enum.Flag):
    """What may be done to a binding."""

    NONE = 0
    MERGE = enum.auto()
    """Use the result of an equal, earlier binding in its place."""
    DELETE = enum.auto()
    """Drop it when nothing reads its results."""
    DUPLICATE = enum.auto()
    """Run it again and get the same results."""
    HOIST = enum.auto()
    """Move it to an earlier place. Where it might not have run, `cannot_fail` must hold too."""
    PURE = MERGE | DELETE | DUPLICATE | HOIST


@dataclass(frozen=True, slots=True)
class Branch:
    """Runs its first body if `condition` holds, else its second. They take only captures."""

    condition: Atom


@dataclass(frozen=True, slots=True)
class Loop:
    """Runs its bodies any number of times; `entered` says that each runs at least once."""

    entered: bool


Control = Branch | Loop
Makers = Callable[[Atom | None], Binding | None]
"""Gives the binding that makes a value."""


class Emitter(Protocol):
    """Where a dialect puts the bindings that it builds."""

    @property
    def facts(self) -> Facts: ...

    def emit(self, op: str, operands: Sequence[Atom | None], attrs: Attrs | None = None) -> Atom:
        """Add a binding with one result, and return that or an equal value."""

    def producer(self, atom: Atom | None) -> Binding | None:
        """The binding that made `atom`, if its operands still hold what it read."""

    def used_once(self, atom: Atom) -> bool:
        """Whether rewriting its one reader would make `atom` dead. A guide to profit, no proof."""

    def holder(self, key: Type | Size) -> Binding | None:
        """The first available binding with that type and contents, or that size among them."""


class Dialect:
    """One instance serves one module. Questions are about the operator alone, not its bodies."""

    name = ""
    settings: Attrs = {}  # noqa: RUF012 - never mutated
    """The keyword arguments that make an equal dialect, for the text form."""
    observable_storage = False
    """Whether a program or its caller can tell two equal tensors apart, by writing to one."""
    differentiated = False
    """Whether a backward pass may read any value again after the function has returned."""

    def permits(self, binding: Binding) -> Permit:
        return Permit.NONE

    def label(self, binding: Binding) -> str:
        """What the model's author calls it."""
        return next((var.name for var in binding.defines() if var.name), binding.op)

    def why_unmergeable(self, binding: Binding) -> str:
        return "it may draw random numbers, keep state or have an effect"

    def cannot_fail(self, binding: Binding) -> bool:
        """Whether it succeeds on all operands of its types."""
        return False

    def writes(self, binding: Binding) -> Sequence[Atom]:
        """The operands whose storage it may change."""
        return list(binding.uses()) if self.observable_storage else ()

    def is_barrier(self, binding: Binding) -> bool:
        """Whether it may change what later operators do in some other way, as a mode does."""
        return self.observable_storage

    def aliases(self, binding: Binding) -> Sequence[Atom]:
        """The operands whose storage a result may share."""
        return list(binding.uses())

    def is_view(self, binding: Binding) -> bool:
        """Whether its results surely share that storage, and its operands keep their shapes.

        A view of no operand is state that lives outside the program.
        """
        return False

    def infer(self, binding: Binding, facts: Facts) -> Sequence[Type] | None:
        """The type of each result, or None to keep those it has."""
        return None

    def canonical_attrs(self, binding: Binding) -> Attrs:
        """Attributes in one spelling, for comparing: no defaults, no negative axes."""
        return binding.attrs

    def canonical_operands(self, binding: Binding) -> tuple[Hashable, ...]:
        """Operands for comparing, with constants that act as attributes in one spelling."""
        return binding.operands

    def swapped(self, binding: Binding) -> str | None:
        """The operator that gives the same result from the two operands exchanged."""
        return None

    def optional_result(self, binding: Binding, index: int) -> bool:
        """Whether that result can be asked for or left out without changing the others."""
        return False

    def form(self, binding: Binding, facts: Facts) -> Form | None:
        return None

    def build(self, form: Form, out: Emitter) -> Atom | None:
        """Emit `form` as one operator, or return None if that cannot be done."""
        return None

    def follows(self, binding: Binding, axis: int) -> Follows | None:
        """How the operands follow that axis of every result, or None if it cannot be trimmed."""
        return None

    def sums(self, binding: Binding) -> Sequence[Sum]:
        """The ways in which it can run on pieces of an axis that it sums over."""
        return ()

    def for_last_row(self, binding: Binding, axis: int) -> Binding | None:
        """A call that has the same last row along that axis, and unlike this one can be trimmed."""
        return None

    def picks(self, binding: Binding, maker: Makers) -> Pick | None:
        """The rows of an operand that are its result."""
        return None

    def scatters(self, binding: Binding, maker: Makers) -> Pick | None:
        """For the gradient of a pick: the rows of its result that are not just zeros."""
        return None

    def is_linear(self, binding: Binding, carries: Callable[[Atom], bool], maker: Makers) -> bool:
        """Whether its results are proportional to the operands that `carries` accepts."""
        return False

    def copies(self, binding: Binding) -> Sequence[Place]:
        """Where its result has the same row many times, whatever its operands hold."""
        return ()

    def reads_sizes(self, binding: Binding) -> bool:
        """Whether it reads only its operand's shape, and the contents of its result are known."""
        return False

    def flops(self, binding: Binding, shape: Callable[[Atom], tuple[int, ...]]) -> float:
        """The arithmetic of a matmul or convolution. Other operators are bound by memory."""
        return 0.0

    def evaluator(self, binding: Binding) -> Callable[[Sequence[Array | None]], Array] | None:
        """A function that gives the one result exactly as the runtime does, or raises."""
        return None

    def control(self, binding: Binding) -> Control | None:
        """How its bodies run. Without an answer they are simplified apart from their callers."""
        return None

    def type_params(self, binding: Binding, body: Body, params: Sequence[Var]) -> None:
        """Give a loop body's own parameters the types that hold in every iteration."""


def permits(dialect: Dialect, binding: Binding, cache: dict[object, Permit]) -> Permit:
    """What the operator and everything in its bodies allow. `cache` is keyed by function."""
    allowed = dialect.permits(binding)
    for body in binding.bodies:
        if body.function not in cache:
            inner = Permit.PURE
            for nested in body.function.bindings:
                inner &= permits(dialect, nested, cache)
            cache[body.function] = inner
        allowed &= cache[body.function]
    return allowed
