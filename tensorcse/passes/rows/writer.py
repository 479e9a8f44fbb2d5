"""The operators that a target has to write, for a region to run on fewer rows."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from tensorcse.ir.program import Atom, Binding, Var
from tensorcse.ir.rows import Lookup, Range
from tensorcse.ir.sizes import Size
from tensorcse.ir.types import Shape


class UnwritableError(Exception):
    """The region stays as it is."""


class Writer(ABC):
    """Serves one region, and changes nothing that exists. Each `shape` is the result's."""

    origin: Binding
    """What is being rewritten."""

    @abstractmethod
    def written(self) -> list[Binding]:
        """The new bindings since it was last asked."""

    @abstractmethod
    def reshape(self, atom: Atom, shape: Shape) -> Atom: ...

    @abstractmethod
    def expand(self, atom: Atom, shape: Shape) -> Atom: ...

    @abstractmethod
    def pick(self, atom: Atom, axis: int, rows: Range | Lookup, shape: Shape) -> Atom: ...

    @abstractmethod
    def rerun(
        self, binding: Binding, operands: Sequence[Atom | None], shapes: Sequence[Shape | None]
    ) -> list[Var]:
        """The same call, with any argument that sets the shape of its results changed to fit."""

    @abstractmethod
    def define(self, var: Var, atom: Atom) -> None:
        """Make `var`, whose binding goes, hold the elements of `atom`."""

    @abstractmethod
    def define_sizes(self, var: Var) -> None:
        """The same for a value whose contents are known, from the values that still exist."""

    def tile(self, atom: Atom, axis: int, count: Size, shape: Shape) -> Atom:
        """`count` copies in a row."""
        own = atom.type.shape or ()
        if own[axis] == 1:
            return self.expand(atom, shape)
        before, after = own[:axis], own[axis:]
        copies = self.expand(self.reshape(atom, (*before, 1, *after)), (*before, count, *after))
        return self.reshape(copies, shape)

    def scatter(self, atom: Atom, axis: int, rows: Range | Lookup, shape: Shape) -> Atom:
        """Zeros, with `atom` added into these rows."""
        raise UnwritableError

    def offer(self, atom: Atom) -> None:  # noqa: B027 - optional
        """From here on, sizes may be read from this value."""
