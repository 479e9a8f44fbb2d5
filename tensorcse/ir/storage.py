"""Which values share memory, which of it is written, and which the caller gets to see."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from tensorcse.ir.dialect import Dialect
from tensorcse.ir.program import Atom, Binding, Function


@dataclass(eq=False, slots=True)
class _Storage:
    owner: Function | None  # the function that allocates it; None for what was passed in
    written: bool = False
    reshaped: bool = False  # a write may change the shape of one of its views
    escapes: bool = False
    version: int = 0
    parent: _Storage | None = None


class Storages:
    """Sets of values that may alias. All inputs are one set: a caller may pass a tensor twice.

    Two values are sure to alias only if they are views of one root.
    """

    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        self._inputs = _Storage(None)
        self._of: dict[Atom, _Storage] = {}
        self._roots: dict[Atom, Atom] = {}
        self._bases: dict[Atom, Sequence[Atom]] = {}
        self._returned: set[Atom] = set()
        self._exposed: set[Atom] = set()  # returned, or a possible base of what is returned
        self._barriers = 0

    def scan(self, function: Function) -> None:
        """Learn of a function's writes and results before any of its bindings is rewritten."""
        self._returned.update(function.params)
        for binding in function.bindings:
            self.add(binding, function)
            for atom in self._dialect.writes(binding):
                storage = self._find(atom)
                storage.written = True
                storage.reshaped |= not self._dialect.is_view(binding)
        for atom in function.results:
            self._returned.add(atom)
            self._expose(atom)

    def add(self, binding: Binding, function: Function) -> None:
        bases, is_view = self._dialect.aliases(binding), self._dialect.is_view(binding)
        for result in binding.defines():
            if not bases:
                self._of[result] = self._inputs if is_view else _Storage(function)
                continue
            self._of[result], self._bases[result] = self._find(bases[0]), bases
            for base in bases[1:]:
                self._join(self._find(result), self._find(base))
            if is_view and len(bases) == 1:
                self._roots[result] = self._root(bases[0])

    def step(self, binding: Binding) -> None:
        """Account for the effects of a binding that has just been passed."""
        for atom in self._dialect.writes(binding):
            self._find(atom).version += 1
        self._barriers += self._dialect.is_barrier(binding)

    def state(self, binding: Binding) -> Hashable:
        """Equal for two bindings on the same operands only if nothing came between them."""
        return self._barriers, tuple(self._find(atom).version for atom in binding.uses())

    def is_private(self, binding: Binding) -> bool:
        """Whether it reads nothing that is written, and no write or caller sees its results."""
        return self._exposed.isdisjoint(binding.defines()) and self.is_stable(binding)

    def is_stable(self, binding: Binding) -> bool:
        return not any(map(self.is_written, (*binding.uses(), *binding.defines())))

    def is_written(self, atom: Atom) -> bool:
        return self._find(atom).written

    def may_stand_in(self, result: Atom, atom: Atom) -> bool:
        """Whether no write and no caller could tell `atom` from the equal value `result`."""
        old, new = self._find(result), self._find(atom)
        if result in self._returned and atom in self._returned:
            return False
        if self._root(result) is self._root(atom):
            return not old.reshaped
        if old.written or new.written:
            return False
        held_by_caller = old.escapes or new.escapes or new.owner is None
        if self._dialect.differentiated and old is not new and held_by_caller:
            return False  # the caller could overwrite what the backward pass needs
        if result not in self._exposed:
            return True
        return result not in self._bases and new.owner is old.owner and not new.escapes

    def stand_in(self, result: Atom, atom: Atom) -> None:
        if result in self._returned:
            self._returned.add(atom)
        if result in self._exposed:
            self._expose(atom)
        if self._root(result) is not self._root(atom):
            if result not in self._roots:
                self._roots[result] = self._root(atom)  # its views follow it
            old, new = self._find(result), self._find(atom)
            if result not in self._bases and old.owner is not None:
                old.owner = new.owner  # it is no longer allocated
            self._join(old, new)

    def _expose(self, atom: Atom) -> None:
        pending = [atom]
        while pending:
            if (atom := pending.pop()) not in self._exposed:
                self._exposed.add(atom)
                self._find(atom).escapes = True
                pending += [*self._bases.get(atom, ()), self._root(atom)]

    def _root(self, atom: Atom) -> Atom:
        while atom in self._roots:
            atom = self._roots[atom]
        return atom

    def _find(self, atom: Atom) -> _Storage:
        storage = self._of.get(atom, self._inputs)
        while storage.parent is not None:
            storage = self._of[atom] = storage.parent
        return storage

    def _join(self, a: _Storage, b: _Storage) -> None:
        if a is b:
            return
        if a is self._inputs:
            a, b = b, a
        a.parent = b
        b.owner = b.owner if b.owner is a.owner else None
        b.written |= a.written
        b.reshaped |= a.reshaped
        b.escapes |= a.escapes
        b.version += a.version
