"""Which bindings can leave a branch or a loop without raising an error that was not there.

    loop: t = Transpose(w); h = h @ t    ->    t = Transpose(w); loop: h = h @ t

`Gather(w, i)` stays in a loop that may not run at all, since `i` may be out of range.
"""

from collections.abc import Callable, Hashable

from tensorcse.ir.program import Atom, Binding, Function
from tensorcse.passes.keys import Keys

Movable = Callable[[Binding], bool]


def invariant(body: Function, movable: Movable) -> list[Binding]:
    """The movable bindings that read only outer values and each other."""
    varying: set[Atom] = set(body.params)
    found = []
    for binding in body.bindings:
        if varying.isdisjoint(binding.uses()) and movable(binding):
            found.append(binding)
        else:
            varying.update(binding.defines())
    return found


def common(first: Function, second: Function, keys: Keys, movable: Movable) -> list[Binding]:
    """The bindings of `first` that `second` computes too, so that one of them always runs."""
    numbers: dict[Hashable, int] = {}

    def numbered(body: Function) -> dict[Binding, int]:
        values: dict[Atom, Hashable] = {}
        found = {}
        for binding in invariant(body, movable):
            key = keys.binding(binding, lambda atom: values.get(atom, atom))
            found[binding] = number = numbers.setdefault(key, len(numbers))
            values.update({r: (number, i) for i, r in enumerate(binding.results) if r is not None})
        return found

    shared = set(numbered(second).values())
    return [binding for binding, number in numbered(first).items() if number in shared]
