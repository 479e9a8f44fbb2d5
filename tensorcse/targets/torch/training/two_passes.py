"""A joint graph as a forward pass, a BOUNDARY and a backward pass that recomputes what it lacks."""

from collections.abc import Callable, Iterable, Iterator, Set
from dataclasses import replace

from tensorcse.dialects.aten import AtenDialect, calls, layouts
from tensorcse.ir.dialect import Permit, permits
from tensorcse.ir.program import BOUNDARY, Atom, Binding, Function, Module, Var
from tensorcse.passes.lifting import rewire
from tensorcse.targets.torch.training.attention_state import without_idle_state

_LONGEST_VIEW_CHAIN = 8


class UnsplittableError(Exception):
    """Its message completes "the budget is not applied, since"."""


class TwoPasses:
    """Each use of a view gets a copy of its own, so that only storage crosses the boundary.

    Args:
        gradients: The parameters that only the backward pass has.
        outputs: How many of the results the forward pass returns.
        is_backward: Whether an effect belongs to the backward pass.
        must_save: The values that may not be computed again.
    """

    def __init__(
        self,
        module: Module,
        gradients: list[Var],
        outputs: int,
        is_backward: Callable[[Binding], bool],
        must_save: Callable[[Var], bool],
    ) -> None:
        assert isinstance(module.dialect, AtenDialect)
        self._main, self._dialect = module.main, module.dialect
        self._gradients, self._outputs = gradients, outputs
        self._permits: dict[object, Permit] = {}
        self._makers: dict[Atom, Binding] = {}
        self._depths: dict[Atom, int] = {}  # of the views
        self._late: set[Atom] = set(gradients)
        self._backward: list[Binding] = []
        self._forward: list[Binding] = []
        for binding in self._with_pins(must_save):
            self._makers.update(dict.fromkeys(binding.defines(), binding))
            is_late = not self._late.isdisjoint(binding.uses())
            is_late |= (
                binding.origin is not None
                and not self._may_repeat(binding)
                and is_backward(binding)
            )
            self._late.update(binding.defines() if is_late else ())
            if self._is_plain_view(binding):
                self._depths[binding.defines()[0]] = 1 + self._depths.get(next(binding.uses()), 0)
            else:
                (self._backward if is_late else self._forward).append(binding)
        if not self._late.isdisjoint(self._main.results[:outputs]):
            raise UnsplittableError("an output of the forward pass depends on the backward pass")
        if any(a.type == layouts.SEQUENCE for b in self._main.bindings for a in b.uses()):
            raise UnsplittableError("an operator takes a whole list of tensors")

    def _with_pins(self, must_save: Callable[[Var], bool]) -> Iterator[Binding]:
        """What reads a value that is overwritten could not read it again, except from a copy.

        A copy pays for the likes of a batch norm, whose statistics are small beside its result.
        """
        dialect, bindings = self._dialect, without_idle_state(self._main, self._dialect)
        written = {atom for binding in bindings for atom in dialect.writes(binding)}
        for binding in reversed(bindings):
            written.update(dialect.aliases(binding) if written & {*binding.defines()} else ())
        for binding in bindings:
            reads = not written.isdisjoint(binding.uses())
            if reads and not written.isdisjoint(dialect.aliases(binding)):
                written.update(binding.defines())
            if self._may_repeat(binding) and not dialect.is_view(binding):
                old = [atom for atom in binding.uses() if atom in written]
                rank = max((len(var.type.shape or ()) for var in binding.defines()), default=0)
                if any(map(must_save, binding.defines())) or any(
                    len(a.type.shape or ()) >= rank for a in old
                ):
                    binding = replace(binding, attrs={**binding.attrs, calls.PINNED: True})
                elif old:
                    copies: dict[Atom, Atom] = {atom: Var(atom.type, atom.name) for atom in old}
                    for atom, copy in copies.items():
                        assert isinstance(copy, Var)
                        yield Binding("aten.clone.default", (atom,), [copy], {calls.PINNED: True})
                    rewire(binding := replace(binding), lambda atom: copies.get(atom, atom))  # noqa: B023 - called at once
            yield binding

    def _may_repeat(self, binding: Binding) -> bool:
        allowed = permits(self._dialect, binding, self._permits)
        return Permit.DUPLICATE in allowed or binding.op == "get_attr"

    def _is_plain_view(self, binding: Binding) -> bool:
        tensors = [atom for atom in binding.uses() if atom.type.layout != layouts.NUMBER]
        return (
            len(binding.results) == len(tensors) == 1
            and self._dialect.is_view(binding)
            and self._may_repeat(binding)
            and self._depths.get(tensors[0], 0) < _LONGEST_VIEW_CHAIN
        )

    def _sources(self, atoms: Iterable[Atom]) -> Iterator[Atom]:
        for atom in atoms:
            yield from self._sources(self._makers[atom].uses()) if atom in self._depths else [atom]

    def function(self, saved: Set[str]) -> Function:
        """`saved` names the values to hold. Its results end with the gradients that it is given."""
        held = set(
            self._sources(var for var in self._makers if isinstance(var, Var) and var.name in saved)
        )
        for binding in self._forward:
            is_number = all(var.type.layout == layouts.NUMBER for var in binding.defines())
            held.update(binding.defines() if is_number or not self._may_repeat(binding) else ())
        outputs = self._main.results[: self._outputs]
        self._written: list[Binding] = []
        self._values: dict[Atom, Atom] = {}
        for binding in self._forward_order(set(self._sources(outputs)), held):
            self._write(binding)
        results = self._returned(outputs)
        self._written.append(Binding(BOUNDARY, tuple(results), [*self._gradients]))
        self._values = {atom: value for atom, value in self._values.items() if atom in held}
        for binding in self._backward:
            self._prepare(binding.uses())
            self._write(binding)
        self._prepare(gradients := self._main.results[self._outputs :])
        results += [*self._returned(gradients), *self._gradients]
        params = [param for param in self._main.params if param not in self._late]
        return Function(params, self._written, results)

    def _forward_order(self, outputs: set[Atom], held: set[Atom]) -> list[Binding]:
        """What is made only to be saved comes right after its operands, which can then be freed."""
        essential, needed = self._needed(outputs), self._needed(outputs | held)
        places: dict[Binding, int] = {}
        for index, binding in enumerate(filter(needed.__contains__, self._forward)):
            makers = (self._makers.get(atom) for atom in self._sources(binding.uses()))
            ready = max((places[maker] for maker in makers if maker), default=index)
            places[binding] = index if binding in essential else ready
        return sorted(places, key=places.__getitem__)

    def _needed(self, values: set[Atom]) -> set[Binding]:
        needed, wanted = set(), set(values)
        for binding in reversed(self._forward):
            if not self._may_repeat(binding) or not wanted.isdisjoint(binding.defines()):
                needed.add(binding)
                wanted.update(self._sources(binding.uses()))
        return needed

    def _returned(self, atoms: list[Atom]) -> list[Atom]:
        values = {atom: self._value(atom) for atom in dict.fromkeys(atoms)}
        return [values[atom] for atom in atoms]

    def _prepare(self, atoms: Iterable[Atom]) -> None:
        """Compute again, next to this use, whatever it needs that is not held."""
        pending = [(atom, False) for atom in self._sources(atoms)][::-1]
        while pending:
            atom, ready = pending.pop()
            if atom in self._values or (maker := self._makers.get(atom)) is None:
                continue
            if ready:
                self._write(maker)
            else:
                pending += [
                    (atom, True),
                    *((x, False) for x in [*self._sources(maker.uses())][::-1]),
                ]

    def _plainest(self, atom: Atom) -> Atom:
        """Views that lead back to the same sizes and strides would only narrow the cuts."""
        source, found = atom, atom
        while source in self._depths:
            source = next(self._makers[source].uses())
            is_same = source.type == atom.type and self._dialect.exact_strides
            found = source if is_same and isinstance(atom.type.layout, layouts.Strided) else found
        return found

    def _value(self, atom: Atom) -> Atom:
        if atom in self._depths:
            return self._copy(self._makers[atom]).defines()[0]
        return self._values.get(atom, atom)

    def _write(self, binding: Binding) -> None:
        for old, new in zip(binding.defines(), self._copy(binding).defines(), strict=True):
            self._values.setdefault(old, new)

    def _copy(self, binding: Binding) -> Binding:
        results = [var and Var(var.type, var.name, var.origin) for var in binding.results]
        copied = replace(
            binding, results=results, bodies=[replace(body) for body in binding.bodies]
        )
        values = {a: self._value(self._plainest(a)) for a in dict.fromkeys(binding.uses())}
        rewire(copied, values.__getitem__)
        self._written.append(copied)
        return copied
