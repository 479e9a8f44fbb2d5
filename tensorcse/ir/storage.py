"""Which values share memory, which of it is written, and which the caller gets to see."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from tensorcse.ir.dialect import Dialect
from tensorcse.ir.program import Atom, Binding, Function


@dataclass(eq=False, slots=True)
class _Storage:
    owner: Function | None  # the function that allocates it; None for what was passed in
    written: bool = False
    escapes: bool = False
    version: int = 0
    parent: _Storage | None = None


class Storages:
    """Sets of values that may alias. All inputs are one set: a caller may pass a tensor twice."""

    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        self._inputs = _Storage(None)
        self._of: dict[Atom, _Storage] = {}
        self._returned: set[Atom] = set()
        self._barriers = 0

    def scan(self, function: Function) -> None:
        """Learn of a function's writes and results before any of its bindings is rewritten."""
        self._returned.update(function.params)
        for binding in function.bindings:
            self.add(binding, function)
            for atom in self._dialect.writes(binding):
                self._find(atom).written = True
        for atom in function.results:
            self._returned.add(atom)
            self._find(atom).escapes = True

    def add(self, binding: Binding, function: Function) -> None:
        bases = self._dialect.aliases(binding)
        for result in binding.defines():
            self._of[result] = _Storage(function)
            for base in bases:
                self._join(self._find(result), self._find(base))

    def step(self, binding: Binding) -> None:
        """Account for the effects of a binding that has just been passed."""
        for atom in self._dialect.writes(binding):
            self._find(atom).version += 1
        self._barriers += self._dialect.is_barrier(binding)

    def state(self, binding: Binding) -> Hashable:
        """Equal for two bindings on the same operands only if nothing came between them."""
        return self._barriers, tuple(self._find(atom).version for atom in binding.uses())

    def is_private(self, binding: Binding) -> bool:
        """Whether it reads nothing that is ever written, and no write or caller sees its results."""
        results = [self._find(result) for result in binding.defines()]
        return not any(s.written or s.escapes for s in results) and self.is_stable(binding)

    def is_stable(self, binding: Binding) -> bool:
        return not any(self._find(atom).written for atom in (*binding.uses(), *binding.defines()))

    def may_stand_in(self, result: Atom, atom: Atom) -> bool:
        """Whether no write and no caller could tell `atom` from the equal value `result`."""
        old, new = self._find(result), self._find(atom)
        if result in self._returned and atom in self._returned:
            return False
        if old is new:
            return not old.written  # a write may change a view's own shape
        if old.written or new.written:
            return False
        return not old.escapes or (new.owner is old.owner and not new.escapes)

    def stand_in(self, result: Atom, atom: Atom) -> None:
        old, new = self._find(result), self._find(atom)
        if result in self._returned:
            self._returned.add(atom)
        if old is not new:
            new.escapes |= old.escapes
            if old.owner is not None:
                old.parent = new

    def _find(self, atom: Atom) -> _Storage:
        storage = self._of.get(atom, self._inputs)
        while storage.parent is not None:
            storage = self._of[atom] = storage.parent
        return storage

    @staticmethod
    def _join(a: _Storage, b: _Storage) -> None:
        if a is b:
            return
        if a.owner is None:
            a, b = b, a
        a.parent = b
        b.written |= a.written
        b.escapes |= a.escapes
        b.version += a.version
