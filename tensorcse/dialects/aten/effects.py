"""What a call does besides computing its results."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorcse.dialects.aten import calls, tables
from tensorcse.dialects.aten.layouts import NUMBER, SEQUENCE
from tensorcse.dialects.aten.operators import Schema
from tensorcse.ir.dialect import Permit
from tensorcse.ir.program import BOUNDARY, Atom, Binding

_ARITHMETIC = ("operator.", "math.", "torch.sym_", "torch._sym_")
_MATHEMATICAL = frozenset({"pointwise", "reduction", "view_copy"})


class Effects(NamedTuple):
    """Each field answers the dialect's question of that name."""

    permits: Permit
    writes: Sequence[Atom] = ()
    aliases: Sequence[Atom] = ()
    is_view: bool = False
    is_barrier: bool = False


def effects(binding: Binding, schemas: calls.Schemas) -> Effects:
    schema = schemas[binding.op]
    found = _declared(binding, schema) if schema else _without_schema(binding, schemas)
    if calls.ALIASING in binding.attrs:
        found = found._replace(aliases=list(binding.uses()), is_view=False)
    if calls.PINNED in binding.attrs:
        found = found._replace(permits=Permit.NONE)
    return found


def written_copies(wrapper: Binding) -> list[Atom]:
    """The operands that one of `tables.FUNCTIONALIZED` copies, for its operator to write to."""
    attrs = wrapper.attrs
    named = dict(attrs.get("kwargs", ())[1:])  # after the marker of a dictionary
    written = tuple(map(named.get, attrs.get("tensors_to_clone", ())))
    return calls.atoms_in(wrapper, (written, attrs.get("_all_bases")))


def _unknown(binding: Binding) -> Effects:
    uses = _storages(binding)
    return Effects(Permit.NONE, writes=uses, aliases=uses, is_barrier=True)


def _storages(binding: Binding) -> list[Atom]:
    return [atom for atom in binding.uses() if atom.type.layout != NUMBER]


def _without_schema(binding: Binding, schemas: calls.Schemas) -> Effects:
    op, uses = binding.op, _storages(binding)
    if op == "get_attr":
        return Effects(Permit.DELETE, is_view=True)
    if op.startswith(_ARITHMETIC) and not uses:
        return Effects(Permit.PURE)
    if op == "operator.getitem" and uses and uses[0].type == SEQUENCE:
        return Effects(Permit.PURE, aliases=uses)
    inner = (effects(each, schemas) for body in binding.bodies for each in body.function.bindings)
    # Atomics can make a second run differ, so a kernel is repeated only where its user asks.
    if op == tables.TRITON_KERNEL and "RECOMPUTE" in binding.attrs.get(calls.PHASE, ""):
        return Effects(Permit.DUPLICATE)
    if op in tables.FUNCTIONALIZED or op == BOUNDARY:
        return Effects(Permit.NONE)
    if op in tables.SEQUENCED:
        return Effects(Permit.NONE, aliases=uses)
    if op in tables.AS_PURE_AS_THEIR_BODIES and not any(e.writes or e.is_barrier for e in inner):
        if not _returns_fresh(binding, schemas):
            return Effects(Permit.PURE, aliases=uses)
        carried = [atom for atom in uses if atom in binding.operands] if op in tables.LOOPS else []
        return Effects(Permit.PURE, aliases=carried)
    return _unknown(binding)


def _returns_fresh(binding: Binding, schemas: calls.Schemas) -> bool:
    for body in binding.bodies:
        outer: set[Atom] = set(body.function.params)
        for inner in body.function.bindings:
            if inner.op == "get_attr" or not outer.isdisjoint(effects(inner, schemas).aliases):
                outer.update(inner.defines())
        if not outer.isdisjoint(body.function.results):
            return False
    return True


def _declared(binding: Binding, schema: Schema) -> Effects:
    name, tags = schema.name, schema.tags
    built_in = name.startswith(tables.BUILT_IN)
    # Operators that do not claim to be compliant, such as c10d's, write without saying so.
    if name in tables.GLOBAL_EFFECTS or not (built_in or "pt2_compliant_tag" in tags):
        return _unknown(binding)
    arguments = calls.with_defaults(binding, schema)

    def atoms(*names: str) -> list[Atom]:
        return calls.atoms_in(binding, tuple(map(arguments.get, names)))

    aliases = atoms(*(each.name for each in schema.parameters if each.aliased))
    if writes := atoms(*(each.name for each in schema.parameters if each.written)):
        if "inplace_view" in tags:
            return Effects(Permit.NONE, writes, _storages(binding))
        resizes = any(each.written and each.keyword_only for each in schema.parameters)
        in_place = built_in and name.endswith("_") and not resizes
        return Effects(Permit.NONE, writes, aliases, is_view=in_place)
    if name in tables.UPDATE_RUNNING_STATISTICS and not _is_off(arguments):
        return Effects(Permit.NONE, atoms("running_mean", "running_var"))
    if name in tables.CASTS and _changes_dtype(binding):
        aliases = []
    elif name in tables.VIEWS:
        aliases = _storages(binding)[:1]
    elif name in tables.UNDECLARED_ALIASES or "maybe_aliasing_or_mutating" in tags:
        aliases = [] if name in tables.UPDATE_RUNNING_STATISTICS else _storages(binding)
    elif name.startswith("_c10d"):  # waiting for a collective returns its operand
        aliases = _storages(binding)
    return Effects(_permits(schema, arguments), (), aliases, name in tables.VIEWS)


def _permits(schema: Schema, arguments: dict[str, Any]) -> Permit:
    if not schema.has_results or schema.name in tables.UNTAGGED_EFFECTS:
        return Permit.NONE
    if schema.name in tables.FROM_A_SEED:
        return Permit.DELETE | Permit.DUPLICATE
    if "nondeterministic_seeded" in schema.tags and not _is_off(arguments):
        return Permit.NONE
    if schema.name in tables.UNINITIALIZED:
        return Permit.DELETE | Permit.DUPLICATE
    # A custom operator's schema says that it writes to no operand, not that it has no state.
    is_function = schema.name.startswith(tables.BUILT_IN) or schema.tags & _MATHEMATICAL
    return Permit.PURE if is_function else Permit.NONE


def _is_off(arguments: dict[str, Any]) -> bool:
    """Whether an operator that is random or stateful in training is neither in this call."""
    switches = (arguments.get(name) for name in ("train", "training", "use_input_stats"))
    return any(switch is False for switch in switches) or arguments.get("dropout_p") == 0


def _changes_dtype(binding: Binding) -> bool:
    dtypes = {atom.type.dtype for atom in (binding.operands[0], *binding.results) if atom}
    return len(dtypes - {None}) == 2
