"""The operators that pick rows, scatter them into zeros, or copy them."""

import sys
from dataclasses import replace
from typing import Any

from tensorcse.dialects.aten import calls, tables
from tensorcse.dialects.aten.axes import Call
from tensorcse.dialects.aten.linearity import is_zero
from tensorcse.dialects.aten.movement import size_of
from tensorcse.ir import sizes
from tensorcse.ir.dialect import Makers
from tensorcse.ir.program import Atom, Binding
from tensorcse.ir.rows import Lookup, Pick, Place, Range, index_of, range_of
from tensorcse.ir.types import Shape

PICKING = tables.names("aten", "_unsafe_index gather index index_select narrow select slice")
SCATTERING = tables.names(
    "aten",
    """_unsafe_index_put index_add index_put scatter_add select_backward select_scatter
    slice_backward slice_scatter""",
)
COPYING = tables.FILLS | tables.names("aten", "cat expand repeat repeat_interleave stack")


def picks(call: Call, maker: Makers) -> Pick | None:
    found = _rows(call, call.source, call.result, maker) if call.source else None
    return found and Pick(next(call.binding.uses()), *found)


def scatters(call: Call, maker: Makers) -> Pick | None:
    binding, arguments = call.binding, call.arguments
    if not binding.attrs.get(calls.PHASE, "").startswith("backward") or not call.result:
        return None
    if call.name.endswith("_backward"):
        values = _atom(call, "grad_output")
    elif is_zero(maker(binding.operands[0])) and arguments.get("accumulate", True):
        values = _atom(call, "src", "source", "values")
    else:
        return None
    shape = values.type.shape or ()
    found = _rows(call, call.result, shape, maker) if arguments.get("alpha", 1) == 1 else None
    if found is None or values.type.dtype != binding.defines()[0].type.dtype:
        return None
    if isinstance(rows := found[1], Lookup):
        rest = (*call.result[: found[0]], *call.result[found[0] + len(rows.axes) :])
        if rows.kind == "slice" or sizes.product(shape) != sizes.product((*rest, *rows.counts)):
            return None
    return Pick(values, *found)


def _atom(call: Call, *names: str) -> Atom:
    return calls.atoms_in(call.binding, tuple(map(call.arguments.get, names)))[0]


def _rows(
    call: Call, whole: Shape, part: Shape, maker: Makers
) -> tuple[int, Range | Lookup] | None:
    """The axis and the rows. A pick and its gradient name their arguments alike."""
    arguments = call.arguments
    if "indices" in arguments:
        return _indexed(call, arguments["indices"], whole)
    if (axes := call.axes(len(whole))) is None:
        return None
    axis = axes[0]
    rows: Range | Lookup | None = None
    if call.name in ("aten.gather", "aten.scatter_add"):
        return _per_batch(_atom(call, "index"), axis, whole, maker)
    if call.name in ("aten.index_select", "aten.index_add"):
        return _indexed(call, (*[None] * axis, arguments["index"]), whole)
    if "index" in arguments:
        index = size_of(call.binding, arguments["index"])
        rows = None if index is None else index_of(index, whole[axis])
    elif call.name == "aten.narrow":
        start, length = arguments["start"], arguments["length"]
        if isinstance(start, int) and isinstance(length, int) and length:
            rows = Range(start, start + length or None)
            rows = rows if sizes.at_most(max(start + length, -start), whole[axis]) else None
    else:
        rows = _sliced(call, whole[axis : axis + 1], part[axis : axis + 1])
    return rows and (axis, rows)


def _sliced(call: Call, axes: Shape, count: Shape) -> Range | Lookup | None:
    given = [call.arguments[name] for name in ("start", "end", "step")]
    start, stop = (size_of(call.binding, each) for each in (given[0] or 0, given[1]))
    is_open = given[1] in (None, sys.maxsize)
    is_plain = given[2] == 1 and (is_open or stop is not None)
    if (
        is_plain
        and start is not None
        and (rows := range_of(start, None if is_open else stop, axes[0]))
    ):
        return rows
    return Lookup("slice", calls.decode(tuple(given), call.binding.operands), axes, count)


def _indexed(call: Call, indices: tuple[Any, ...], whole: Shape) -> tuple[int, Lookup] | None:
    """`x[:, i]`, or `x[batch, last]`, with indices of at most one axis."""
    atoms = tuple(calls.atoms_in(call.binding, indices))
    axis = len(indices) - len(atoms)
    counts = {size for atom in atoms for size in atom.type.shape or ()} - {1}
    if None in indices[axis:] or (len(atoms), axis) not in ((1, axis), (2, 0)) or len(counts) > 1:
        return None
    if any(a.type.dtype not in ("int32", "int64") or len(a.type.shape or ()) > 1 for a in atoms):
        return None
    # `index_select` refuses the negative indices that `index` takes.
    kind = "index_select" if call.name in ("aten.index_select", "aten.index_add") else "index"
    count = (*(counts or [1]), 1)[: len(atoms)]
    return axis, Lookup(kind, atoms, whole[axis : axis + len(atoms)], count)


def _per_batch(index: Atom, axis: int, whole: Shape, maker: Makers) -> tuple[int, Lookup] | None:
    """`x.gather(1, last.expand(batch, k, width))`, where `last` is [batch, k, 1]."""
    expand, shape = maker(index), index.type.shape or ()
    if (
        axis != 1
        or expand is None
        or calls.operator_name(expand) not in ("aten.expand", "aten.repeat")
    ):
        return None
    narrow = next(expand.uses())
    if narrow.type.shape != (*shape[:2], *[1] * len(whole[2:])):
        return None
    is_alike = (shape[0], *shape[2:]) == (whole[0], *whole[2:])
    return (0, Lookup("gather", (narrow,), whole[:2], shape[:2])) if is_alike else None


def copies(call: Call) -> list[Place]:
    result, binding = call.result, call.binding
    source = (1,) * (len(result) - len(call.source)) + call.source
    if call.name in tables.FILLS:
        found = [Place(axis, size) for axis, size in enumerate(result)]
    elif call.name == "aten.expand":
        found = [Place(axis, size) for axis, size in enumerate(result) if source[axis] == 1]
    elif call.name == "aten.repeat":
        counts = (size_of(binding, each) for each in call.arguments["repeats"])
        found = [Place(axis, n or 1, inner=source[axis]) for axis, n in enumerate(counts)]
    elif (axes := call.axes(len(result))) is None:
        return []
    elif call.name == "aten.repeat_interleave":
        is_even = binding.op.endswith(".self_int") and call.arguments["output_size"] is None
        count = size_of(binding, call.arguments["repeats"]) if is_even else None
        found = [Place(axes[0], count or 1, outer=source[axes[0]])]
    else:
        inner = source[axes[0]] if call.name == "aten.cat" else 1
        count = len(binding.operands) if len(set(binding.operands)) == 1 else 1
        found = [Place(axes[0], count, inner=inner)]
    return [place for place in found if place.rows not in (0, 1) and 0 not in result]


def for_last_query(call: Call, axis: int) -> Binding | None:
    """A causal mask hides no key from the last of as many queries."""
    query, key, *_ = (atom.type.shape or () for atom in call.binding.uses())
    if call.arguments["is_causal"] is not True or axis != len(query) - 2 or query[-2] != key[-2]:
        return None
    return replace(call.binding, attrs={**call.binding.attrs, "is_causal": False})
