"""Makes the captures of branches and loops such as PyTorch's operators accept."""

from collections import Counter
from dataclasses import replace

from tensorcse.dialects.aten import calls
from tensorcse.dialects.aten.layouts import NUMBER, SEQUENCE
from tensorcse.ir.dialect import Dialect, Permit
from tensorcse.ir.program import Atom, Binding, Body, Function, Var
from tensorcse.passes.dead_code import remove_dead_code
from tensorcse.passes.lifting import close, nest, rewire


def legalize_captures(function: Function, dialect: Dialect) -> None:
    """A body gets only tensors and integers, and no two views of one tensor.

    Where sharing has brought others in, the body computes them again, which costs nothing.
    """
    producers: dict[Atom, Binding] = {}
    changed = False
    for binding in function.bindings:
        while calls.has_captures(binding) and (illegal := _illegal(binding, producers, dialect)):
            binding.bodies = [_recompute(illegal, body) for body in binding.bodies]
            changed = True
        if not binding.bodies and Permit.DUPLICATE in dialect.permits(binding):
            producers.update(dict.fromkeys(binding.defines(), binding))
    if changed:
        remove_dead_code(function, dialect, {})


def _illegal(binding: Binding, producers: dict[Atom, Binding], dialect: Dialect) -> Binding | None:
    """The producer of a capture that cannot be passed."""

    def root(atom: Atom) -> Atom:
        while atom in producers and dialect.is_view(producers[atom]):
            atom = dialect.aliases(producers[atom])[0]
        return atom

    captures = dict.fromkeys(atom for body in binding.bodies for atom in body.captures or ())
    sharers = Counter(map(root, set(binding.uses())))
    for atom in captures:
        unfit = atom.type == SEQUENCE or (atom.type.layout == NUMBER and atom.type.dtype != "int64")
        if atom in producers and (unfit or (root(atom) is not atom and sharers[root(atom)] > 1)):
            return producers[atom]
    return None


def _recompute(producer: Binding, body: Body) -> Body:
    if set(producer.defines()).isdisjoint(body.captures or ()):
        return body
    body = nest(body)
    function = body.function
    copies: dict[Atom, Var] = {v: Var(v.type, v.name, v.origin) for v in producer.defines()}
    for binding in function.bindings:
        rewire(binding, lambda atom: copies.get(atom, atom))
    function.results = [copies.get(atom, atom) for atom in function.results]
    function.bindings.insert(0, replace(producer, results=[*copies.values()]))
    close(body)
    return body
