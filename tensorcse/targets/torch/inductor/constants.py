"""Constants that a piece on a GPU makes for itself.

Inside a subgraph Inductor folds a fill or a range into the kernels that use it. Passed in, each
counts as one more read, and a shared formula of more than four reads is put in memory. In the
gradient of a loss that would be all the logits of a piece, in float32.
"""

from collections.abc import Sequence
from dataclasses import replace

from tensorcse.dialects.aten import tables
from tensorcse.dialects.aten.calls import operator_name
from tensorcse.ir.program import Atom, Binding, Function, Var
from tensorcse.passes.lifting import rewire

_SOURCES = tables.FILLS | {"aten.scalar_tensor", "prims.iota"}


class Constants:
    """The fills and ranges of static size in a traced function, and their views.

    A copy of one that a plan has made is known by its node. A piece of one has another type.
    """

    def __init__(self, traced: Sequence[Binding]) -> None:
        self._chains: dict[object, list[Binding]] = {}
        for binding in traced:
            name, uses, results = operator_name(binding), list(binding.uses()), binding.defines()
            if len(results) != 1 or results[0].origin is None:
                continue
            if name in _SOURCES and not uses:
                self._chains[_key(results[0])] = [binding]
            elif name in tables.VIEWS and len(uses) == 1 and uses[0] in self:
                self._chains[_key(results[0])] = [*self._chains[_key(uses[0])], binding]

    def __contains__(self, atom: Atom) -> bool:
        return _key(atom) in self._chains

    def made_within(self, body: Function) -> Function:
        """The same function, without those of its parameters that are constants."""
        chains = {param: self._chains[_key(param)] for param in body.params if param in self}
        made: dict[Atom, Atom] = {param: chain[-1].defines()[0] for param, chain in chains.items()}
        bindings = [replace(binding) for binding in body.bindings]
        for binding in bindings:
            rewire(binding, lambda atom: made.get(atom, atom))
        first = dict.fromkeys(binding for chain in chains.values() for binding in chain)
        params = [param for param in body.params if param not in made]
        return replace(body, params=params, bindings=[*first, *bindings])


def _key(atom: Atom) -> object:
    return (atom.origin, atom.type) if isinstance(atom, Var) else None
