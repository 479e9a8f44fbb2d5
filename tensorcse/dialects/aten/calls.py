"""How the arguments of a call are held in a binding.

Values that lead the argument list are plain operands. Every other argument is an attribute, named
by the operator's schema or else "arg2" and so on, with a `Slot` for each value inside it.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from tensorcse.dialects.aten.operators import Schema, read_schema
from tensorcse.ir.program import Atom, Binding, Opaque, Slot

TARGET = "fx_target"
"""The attribute, method or function that a node names, where its operator does not."""
PHASE = "fx_phase"
"""The backward pass or checkpoint that it belongs to. Only equals in one phase are merged."""
PINNED = "fx_pinned"
"""It defines a data-dependent size, or must stay on its side of a partition."""
ALIASING = "fx_aliasing"
"""A result was seen to share storage with an operand, which the schema does not admit."""
NOTES = frozenset({TARGET, PHASE, PINNED, ALIASING})

# The first item of a tuple that stands for something else.
LIST, DICT, SLICE, BODY = map(Opaque, ("list", "dict", "slice", "body"))

COND, WHILE_LOOP = "higher_order.cond", "higher_order.while_loop"
CONTROL_ROLES = {COND: ["then_branch", "else_branch"], WHILE_LOOP: ["condition", "body"]}


class Schemas(dict[str, Schema | None]):
    """By operator. Not kept between modules, since a custom operator can be defined again."""

    def __missing__(self, op: str) -> Schema | None:
        self[op] = read_schema(op)
        return self[op]


def operator_name(binding: Binding) -> str:
    """The same for all overloads, such as "aten.add"."""
    return binding.op.rpartition(".")[0]


def argument_name(schema: Schema | None, position: int) -> str:
    return schema.parameters[position].name if schema else f"arg{position}"


def slots(value: Any) -> Iterator[int]:
    if isinstance(value, Slot):
        yield value.index
    elif isinstance(value, tuple):
        for item in value:
            yield from slots(item)


def given_arguments(binding: Binding, schema: Schema | None) -> dict[str, Any]:
    """Each argument by name, with slots for the leading operands too."""
    given = {name: value for name, value in binding.attrs.items() if name not in NOTES}
    leading = min(slots(tuple(given.values())), default=len(binding.operands))
    return {argument_name(schema, i): Slot(i) for i in range(leading)} | given


def with_defaults(binding: Binding, schema: Schema) -> dict[str, Any]:
    defaults = {
        each.name: tuple(each.default) if isinstance(each.default, list) else each.default
        for each in schema.parameters
        if each.has_default
    }
    return defaults | given_arguments(binding, schema)


def decode(
    value: Any, operands: Sequence[Any], bodies: Sequence[Any] = (), sequence: type = tuple
) -> Any:
    """An argument as the operator takes it, with these in the places of its slots and bodies."""
    if isinstance(value, Slot):
        return operands[value.index]
    if isinstance(value, Opaque):
        return value.value
    if not isinstance(value, tuple):
        return value
    items = [decode(item, operands, bodies, sequence) for item in value]
    if (marker := value[:1]) == (BODY,):
        return bodies[items[1]]
    if marker == (LIST,):
        return items[1:]
    if marker == (DICT,):
        return dict(items[1:])
    return slice(*items[1:]) if marker == (SLICE,) else sequence(items)


def atoms_in(binding: Binding, value: Any) -> list[Atom]:
    return [atom for index in slots(value) if (atom := binding.operands[index]) is not None]


def has_captures(binding: Binding) -> bool:
    """Whether its last argument is left out, since the captures of its bodies stand for it."""
    return [body.role for body in binding.bodies] == CONTROL_ROLES.get(binding.op)
