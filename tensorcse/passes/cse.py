"""Common subexpression elimination: one pass that types, canonicalizes and hash-conses.

a = Add(x, y)                a = Add(x, y)
b = Add(y, x)        ->      c = Mul(a, a)
c = Mul(a, b)
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from tensorcse.ir.constants import Const, ConstantPool
from tensorcse.ir.dialect import Branch, Control, Dialect, Emitter, Loop, Permit, permits
from tensorcse.ir.facts import Facts
from tensorcse.ir.forms import Form, Identity
from tensorcse.ir.program import Atom, Attrs, Binding, Function, Var
from tensorcse.ir.sizes import Size
from tensorcse.ir.storage import Storages
from tensorcse.ir.types import UNKNOWN, Type, static
from tensorcse.passes import hoisting
from tensorcse.passes.dead_code import remove_dead_code
from tensorcse.passes.folding import fold
from tensorcse.passes.keys import Keys
from tensorcse.passes.lifting import close, nest, rewire
from tensorcse.passes.rules import simpler_forms

_MAX_NESTED_REWRITES = 32  # what a rule builds is rewritten in turn; the next pass goes on

MayMerge = Callable[[Binding, int], bool]
"""Whether a repeat may go, given for how many more bindings the earlier value is then held."""


class Rewrites:
    """A target's own rules, besides those of `rules.py` that all share."""

    def simpler(self, binding: Binding, out: Emitter) -> Atom | None:
        """A simpler value for a pure binding with one result."""
        return None

    def restructure(self, function: Function) -> list[str]:
        """Rewrites that must see all users of a value. Returns the operators that it removed."""
        return []


@dataclass
class Changes:
    """Bindings by operator: `merged` repeated an earlier one, `simplified` had a simpler form."""

    merged: Counter[str] = field(default_factory=Counter)
    simplified: Counter[str] = field(default_factory=Counter)
    hoisted: Counter[str] = field(default_factory=Counter)
    merges: list[tuple[Binding, Binding]] = field(default_factory=list)

    def total(self) -> int:
        return self.merged.total() + self.simplified.total() + self.hoisted.total()


@dataclass
class _Shared:
    """What the passes over all functions of a module have in common."""

    dialect: Dialect
    rewrites: Rewrites
    pool: ConstantPool
    changes: Changes
    keys: Keys
    may_merge: MayMerge | None
    permits: dict[object, Permit] = field(default_factory=dict)
    functions: dict[Hashable, Function] = field(default_factory=dict)
    simplified: dict[Function, Function] = field(default_factory=dict)


def cse(
    main: Function,
    dialect: Dialect,
    rewrites: Rewrites,
    pool: ConstantPool,
    changes: Changes,
    may_merge: MayMerge | None = None,
) -> None:
    """Simplify a function whose bodies are closed, and all that it reaches."""
    _Pass(_Shared(dialect, rewrites, pool, changes, Keys(dialect, pool), may_merge)).run(main)


class _Pass:
    """The table of available values is scoped: entries leave with the body that made them."""

    def __init__(self, shared: _Shared) -> None:
        self.facts = Facts()
        self._shared, self._dialect, self._changes = shared, shared.dialect, shared.changes
        self._keys = shared.keys
        self._storages = Storages(shared.dialect) if shared.dialect.observable_storage else None
        self._values: dict[Atom, Atom] = {}
        self._producers: dict[Atom | None, Binding] = {}
        self._uses: Counter[Atom] = Counter()
        self._forms: dict[Binding, Form] = {}
        self._available: dict[Hashable, Binding] = {}
        self._function = Function([], [], [])
        self._rewriting: list[Binding] = []
        self._last_seen: dict[Atom, int] = {}

    def run(self, function: Function) -> None:
        declared = [param.type for param in function.params]
        self._simplify(function)
        for param, type in zip(function.params, declared, strict=True):
            param.type = type  # what this pass learned does not hold at the start of the next

    def emit(self, op: str, operands: Sequence[Atom | None], attrs: Attrs | None = None) -> Atom:
        result, origin = Var(), self._rewriting[-1].origin
        binding = Binding(op, tuple(operands), [result], attrs or {}, (), origin)
        if self._storages:
            self._storages.add(binding, self._function)
        self._insert(binding, counted=False)
        return self._value(result)

    def producer(self, atom: Atom | None) -> Binding | None:
        binding = self._producers.get(atom)
        if binding and self._storages and not self._storages.is_stable(binding):
            return None
        return binding

    def used_once(self, atom: Atom) -> bool:
        return self._uses[atom] == 1

    def holder(self, key: Type | Size) -> Binding | None:
        return self._available.get(key)

    def _simplify(self, function: Function) -> None:
        remove_dead_code(function, self._dialect, self._shared.permits)  # it must teach no facts
        if self._storages:
            self._storages.scan(function)
        self._uses.update(function.results)
        self._uses.update(atom for binding in function.bindings for atom in binding.uses())
        outer, self._function = self._function, function
        known = len(self._available)
        bindings, function.bindings = function.bindings, []
        for binding in bindings:
            self._insert(binding)
        function.results = [self._value(atom) for atom in function.results]
        remove_dead_code(function, self._dialect, self._shared.permits)
        while len(self._available) > known:
            self._available.popitem()
        self._function = outer

    def _value(self, atom: Atom) -> Atom:
        atom = self._values.get(atom, atom)
        if isinstance(atom, Const):
            return self._shared.pool.intern(atom)
        atom.type = self.facts.resolve_type(atom.type)
        return atom

    def _insert(self, binding: Binding, *, counted: bool = True) -> None:
        rewire(binding, self._value)
        # Equal bindings may simplify differently, since more is available at the second.
        as_written = self._keys_of(binding, None)[:1] if binding.bodies else []
        if as_written and self._merge(binding, self._available.get(as_written[0])):
            self._changes.merged[binding.op] += counted
            return
        if binding.bodies and self._simplify_bodies(binding):
            return
        self._infer(binding)
        allowed = permits(self._dialect, binding, self._shared.permits)
        if Permit.MERGE in allowed:
            form = self._dialect.form(binding, self.facts)
            keys = as_written + self._keys_of(binding, form)
            if any(self._merge(binding, self._available.get(key)) for key in keys):
                self._changes.merged[binding.op] += counted
                return
            if self._canonicalize(binding, form):
                self._changes.simplified[binding.op] += counted
                return
            for key in keys:
                self._available.setdefault(key, binding)
            for size in keys[-1].contents or () if isinstance(keys[-1], Type) else ():
                if not isinstance(size, int):
                    self._available.setdefault(size, binding)
            if form is not None:
                self._forms[binding] = form
            self._producers.update(dict.fromkeys(binding.defines(), binding))
        elif self._storages:
            self._storages.step(binding)
        if self._shared.may_merge:
            seen = [*binding.uses(), *binding.defines()]
            self._last_seen.update(dict.fromkeys(seen, len(self._function.bindings)))
        self._function.bindings.append(binding)

    def _infer(self, binding: Binding) -> None:
        types = self._dialect.infer(binding, self.facts)
        if types is None:
            return
        for atom in binding.operands:  # an operand gets its contents when it is first used as sizes
            maker = self._producers.get(atom) if atom and atom.type.contents else None
            if atom and maker and len(maker.results) == 1:
                self._available.setdefault(atom.type, maker)
        for index, result in enumerate(binding.results):
            if result is not None:
                result.type = types[index] if index < len(types) else UNKNOWN
                self.facts.note_extents(result.type.shape or ())

    def _keys_of(self, binding: Binding, form: Form | None) -> list[Hashable]:
        """A value is known by its operator, by its form, and by its contents."""
        keys = [self._keys.binding(binding)]
        if form is not None:
            keys.append(form)
        if self._storages:
            keys = [(key, self._storages.state(binding)) for key in keys]
        result = binding.results[0] if len(binding.results) == 1 else None
        if result and result.type.contents is not None and not isinstance(form, Identity):
            keys.append(result.type)
        return keys

    def _merge(self, binding: Binding, earlier: Binding | None) -> bool:
        if earlier is None:
            return False
        if may_merge := self._shared.may_merge:
            last = max((self._last_seen.get(var, 0) for var in earlier.defines()), default=0)
            if not may_merge(binding, len(self._function.bindings) - last):
                return False
        padded = earlier.results + [None] * (len(binding.results) - len(earlier.results))
        wanted = list(zip(binding.results, padded, strict=False))
        pairs = [(new, old) for new, old in wanted if new is not None and old is not None]
        missing = [(i, new) for i, (new, old) in enumerate(wanted) if new and old is None]
        if missing and self._storages and not self._storages.is_private(binding):
            return False
        if not self._replace(pairs):
            return False
        for index, result in missing:  # an optional result that only the repeat asks for
            result.type = Type(result.type.dtype, result.type.shape, None, result.type.layout)
            padded[index] = result
            self._producers[result] = earlier
            earlier.results = padded
        if not self._rewriting:  # what a rule builds was never in the model
            self._changes.merges.append((binding, earlier))
        return True

    def _replace(self, pairs: Sequence[tuple[Var, Atom]]) -> bool:
        if storages := self._storages:
            for result, atom in pairs:
                if result.type.layout != atom.type.layout or result.type.dtype != atom.type.dtype:
                    return False
                if not storages.may_stand_in(result, atom):
                    return False
            for result, atom in pairs:
                storages.stand_in(result, atom)
        for result, atom in pairs:
            self._values[result] = atom
            self._uses[atom] += self._uses[result]
            if not atom.name:  # a value that a rule has just built
                atom.name = result.name
        return True

    def _canonicalize(self, binding: Binding, form: Form | None) -> bool:
        result, *others = binding.results or [None]
        if result is None or any(others):
            return False
        if self._storages and not self._storages.is_stable(binding):
            return False
        if len(self._rewriting) == _MAX_NESTED_REWRITES:
            return False
        self._rewriting.append(binding)
        atom = self._simpler(binding, result, form)
        self._rewriting.pop()
        return atom is not None and self._replace([(result, atom)])

    def _simpler(self, binding: Binding, result: Var, form: Form | None) -> Atom | None:
        if isinstance(form, Identity):
            return form.source
        if not self._storages:
            numbers, shape = static(result.type.contents), result.type.static_shape
            if numbers is not None and shape is not None:
                return Const.of(np.reshape(numbers, shape), result.type.dtype, result.name)
            if const := fold(binding, self._dialect):
                return const
        for simpler in simpler_forms(form, self._form_of) if form else ():
            if isinstance(simpler, Identity):
                return simpler.source
            if atom := self._dialect.build(simpler, self):
                return atom
        return self._shared.rewrites.simpler(binding, self)

    def _form_of(self, atom: Atom) -> Form | None:
        binding = self.producer(atom)
        return None if binding is None else self._forms.get(binding)

    def _simplify_bodies(self, binding: Binding) -> bool:
        """Return True if the binding was replaced by one of its bodies."""
        control = self._dialect.control(binding)
        if control is None or self._writes_inside(binding):
            for body in binding.bodies:
                body.function = self._simplify_apart(body.function)
            return False
        bodies = [nest(body) for body in binding.bodies]
        if isinstance(control, Branch) and (taken := truth(control.condition)) is not None:
            self._inline(binding, bodies[0 if taken else 1].function)
            return True
        learning, self.facts.learning = self.facts.learning, False
        for body in bodies:
            self._dialect.type_params(binding, body, body.function.params)
            self._simplify(body.function)
        self.facts.learning = learning
        self._hoist(control, [body.function for body in bodies])
        for body in bodies:
            close(body)
        binding.bodies = bodies
        self._infer(binding)
        for body in bodies:
            context = [atom.type for atom in (*binding.operands, *(body.captures or ())) if atom]
            body.function = self._intern(body.function, context)
        return False

    def _writes_inside(self, binding: Binding) -> bool:
        return any(
            self._dialect.writes(inner)
            or self._dialect.is_barrier(inner)
            or self._writes_inside(inner)
            for body in (binding.bodies if self._storages else ())
            for inner in body.function.bindings
        )

    def _simplify_apart(self, function: Function) -> Function:
        simplified = self._shared.simplified
        if function not in simplified:
            _Pass(self._shared).run(function)
            simplified[function] = self._intern(function, [param.type for param in function.params])
        return simplified[function]

    def _intern(self, function: Function, context: list[Type]) -> Function:
        """Types within a function follow from its context, so that is part of its key."""
        key = self._keys.function(function), tuple(context)
        return self._shared.functions.setdefault(key, function)

    def _inline(self, binding: Binding, taken: Function) -> None:
        if self._storages:
            self._storages.scan(taken)
        for inner in taken.bindings:
            self._insert(inner)
        for result, atom in zip(binding.results, taken.results, strict=True):
            if result is not None:
                self._values[result] = self._value(atom)
        self._changes.simplified[binding.op] += 1

    def _hoist(self, control: Control, bodies: list[Function]) -> None:
        dialect, storages = self._dialect, self._storages
        speculative = isinstance(control, Loop) and not control.entered

        def movable(binding: Binding) -> bool:
            return (
                Permit.HOIST in permits(dialect, binding, self._shared.permits)
                and (not speculative or dialect.cannot_fail(binding))
                and (storages is None or storages.is_private(binding))
            )

        for body in bodies[:1] if isinstance(control, Branch) else bodies:
            if isinstance(control, Branch):  # the next pass finds them for the other branch
                moved = hoisting.common(body, bodies[1], self._keys, movable)
            else:
                moved = hoisting.invariant(body, movable)
            gone = set(moved)
            body.bindings = [binding for binding in body.bindings if binding not in gone]
            for binding in moved:
                self._changes.hoisted[binding.op] += 1
                self._insert(binding)
            for binding in body.bindings if moved else ():
                rewire(binding, self._value)
            body.results = [self._value(atom) for atom in body.results]


def truth(condition: Atom) -> bool | None:
    if isinstance(condition, Const) and condition.readable and condition.array().size == 1:
        return bool(condition.array().item())
    numbers = static(condition.type.contents)
    return bool(numbers[0]) if numbers and len(numbers) == 1 else None
