"""Who makes and who reads each value of a function."""

from collections import defaultdict
from collections.abc import Sequence

from tensorcse.ir.program import Atom, Binding


class Graph:
    def __init__(self, bindings: Sequence[Binding], results: Sequence[Atom]) -> None:
        self.bindings, self.results = bindings, set(results)
        self.maker: dict[Atom | None, Binding] = {}
        self.users: defaultdict[Atom | None, list[Binding]] = defaultdict(list)
        for binding in bindings:
            for atom in binding.uses():
                users = self.users[atom]
                if not users or users[-1] is not binding:
                    users.append(binding)
            for result in binding.defines():
                self.maker[result] = binding

    def readers(self, binding: Binding) -> list[Binding]:
        """Of its first result."""
        return self.users[binding.results[0]] if binding.results else []

    def sole_user(self, binding: Binding, *ops: str) -> Binding | None:
        """The one reader of a result that nothing else needs, if it is one of `ops`."""
        users = self.readers(binding)
        if len(users) != 1 or binding.results[0] in self.results:
            return None
        return users[0] if not ops or users[0].op in ops else None

    def private_maker(self, atom: Atom | None, *ops: str) -> Binding | None:
        """The maker of a value that has one reader, if it is one of `ops`."""
        maker = self.maker.get(atom)
        return maker if maker and maker.op in ops and self.sole_user(maker) else None

    def chain(self, first: Binding, *ops: str) -> list[Binding]:
        """`first` and its sole users, one for each of `ops`; empty where they differ."""
        found = [first]
        for op in ops:
            if (user := self.sole_user(found[-1], op)) is None:
                return []
            found.append(user)
        return found
