"""Operators that only move data, as forms and back."""

import sys
from typing import Any

import torch

from tensorcse.dialects.aten import calls, layouts, tables
from tensorcse.dialects.aten.operators import Schema
from tensorcse.ir import sizes
from tensorcse.ir.dialect import Emitter
from tensorcse.ir.forms import Cast, Concat, Expand, Form, Identity, Reshape, Slice, Transpose
from tensorcse.ir.program import Atom, Binding, Opaque, Slot
from tensorcse.ir.sizes import Size
from tensorcse.ir.types import Shape, Type, static

_PRIMS_CAST = "prims.convert_element_type.default"
_RESHAPES = ("aten.view.default", "aten._unsafe_view.default", "aten.unsqueeze.default")
_CASTS = ("aten._to_copy.default", "aten.to.dtype", _PRIMS_CAST)
_CONTIGUOUS = Opaque(repr(torch.contiguous_format))
_COPIES = ("aten.clone.default", "aten.cat.default", *_CASTS)


def form(binding: Binding, schema: Schema) -> Form | None:
    source = binding.operands[0] if binding.operands else None
    if source is None or source.type.shape is None or len(binding.results) != 1:
        return None
    if schema.name in tables.VIEWS:
        return _view_form(binding, schema, source, len(source.type.shape))
    if binding.op in _COPIES:
        return _copy_form(binding, schema, source, len(source.type.shape))
    return None


def _view_form(binding: Binding, schema: Schema, source: Atom, rank: int) -> Form | None:
    arguments = calls.with_defaults(binding, schema)
    shape = next((result.type.shape for result in binding.defines()), None)
    if shape is None and "size" in arguments:
        shape = _stated_shape(binding, arguments["size"])
    if binding.op in _RESHAPES or schema.name == "aten.squeeze":
        return None if shape is None else Reshape(source, shape)
    match binding.op:
        case "aten.alias.default":
            return Identity(source)
        case "aten.expand.default" if shape is not None:
            return Expand(source, shape)
        case "aten.permute.default" if static(arguments["dims"]) is not None:
            return Transpose(source, tuple(axis % rank for axis in arguments["dims"]))
        case "aten.t.default":
            return Transpose(source, tuple(range(rank))[::-1])
        case "aten.transpose.int" if rank and static((arguments["dim0"], arguments["dim1"])):
            a, b = arguments["dim0"] % rank, arguments["dim1"] % rank
            return Transpose(source, tuple({a: b, b: a}.get(axis, axis) for axis in range(rank)))
        case "aten.slice.Tensor" if arguments["step"] == 1 and isinstance(arguments["dim"], int):
            axis = arguments["dim"] % rank
            extent = (source.type.shape or ())[axis]
            start = _position(binding, arguments["start"] or 0, extent)
            stop = _position(binding, arguments["end"], extent)
            if start is not None and stop is not None and sizes.at_most(start, stop):
                return Slice(source, axis, start, stop)
    return None


def _copy_form(binding: Binding, schema: Schema, source: Atom, rank: int) -> Form | None:
    arguments = calls.with_defaults(binding, schema)
    options = {name for name, value in arguments.items() if value not in (None, False)} - {"self"}
    is_dense = arguments.get("memory_format") == _CONTIGUOUS and layouts.is_contiguous(source.type)
    if binding.op == "aten.clone.default" and (is_dense or not options):
        return Identity(source)
    if binding.op in _CASTS and options <= {"a", "dtype"}:
        dtype = arguments["dtype"]
        return Cast(source, dtype.text.removeprefix("torch.")) if dtype else Identity(source)
    if binding.op == "aten.cat.default" and isinstance(arguments["dim"], int):
        parts = tuple(calls.atoms_in(binding, arguments["tensors"]))
        if {(p.type.dtype, len(p.type.shape or ())) for p in parts} == {(source.type.dtype, rank)}:
            return Concat(parts, arguments["dim"] % rank)
    return None


def size_of(binding: Binding, argument: Any) -> Size | None:
    if isinstance(argument, Slot):
        (atom,) = calls.atoms_in(binding, argument)
        return atom.type.contents[0] if atom.type.contents else None
    return argument if isinstance(argument, int) else None


def _stated_shape(binding: Binding, arguments: tuple[Any, ...]) -> Shape | None:
    stated = (size_of(binding, argument) for argument in arguments)
    shape = tuple(size for size in stated if size is not None and sizes.at_most(0, size))
    return shape if len(shape) == len(arguments) else None


def _position(binding: Binding, argument: Any, extent: Size) -> Size | None:
    """An end of a slice, from the start of its axis and within it."""
    if argument is None or argument == sys.maxsize:
        return extent
    if (index := size_of(binding, argument)) is None:
        return None
    if sizes.at_most(index, -1):
        index = extent + index
    if sizes.at_most(extent, index):
        return extent
    return index if sizes.at_most(0, index) and sizes.at_most(index, extent) else None


def build(form: Form, out: Emitter, *, prims: bool) -> Atom | None:
    if layouts.type_of(form) is None:
        return None
    match form:
        case Reshape() | Expand():
            return _build_resized(form, out)
        case Transpose(source, permutation):
            return out.emit("aten.permute.default", [source], {"dims": permutation})
        case Cast(source, dtype):
            attrs = {"dtype": Opaque(f"torch.{dtype}", getattr(torch, dtype))}
            return out.emit(_PRIMS_CAST if prims else "aten._to_copy.default", [source], attrs)
        case Slice(source, axis, start, stop):
            extent = (source.type.shape or ())[axis]
            first, last = _index(start, extent), _index(stop, extent)
            if first is not None and last is not None:
                ends = {"dim": axis, "start": first, "end": last}
                return out.emit("aten.slice.Tensor", [source], ends)
        case Concat(parts, axis):
            tensors = tuple(map(Slot, range(len(parts))))
            return out.emit("aten.cat.default", parts, {"tensors": tensors, "dim": axis})
    return None


def _index(position: Size, extent: Size) -> int | None:
    if isinstance(position, int):
        return position
    from_end = position - extent
    return (from_end or sys.maxsize) if isinstance(from_end, int) else None


def _build_resized(form: Reshape | Expand, out: Emitter) -> Atom | None:
    """Dynamic sizes are read from the source, so the result needs no other value."""
    have = form.source.type.shape or ()
    if any(sizes.bounds(size)[0] < 0 for size in (*have, *form.shape)):
        return None  # PyTorch may be unable to prove a view of data-dependent sizes
    operands = [form.source]
    target: list[int | Slot] = []
    for size in form.shape:
        if isinstance(size, int):
            target.append(size)
        elif size in have:
            target.append(Slot(len(operands)))
            operands.append(out.emit("aten.sym_size.int", [form.source], {"dim": have.index(size)}))
        else:
            return None
    op = "aten.view.default" if isinstance(form, Reshape) else "aten.expand.default"
    return out.emit(op, operands, {"size": tuple(target)})


def built_type(binding: Binding, schema: Schema | None) -> Type | None:
    """The type of the result, for the operators that `build` emits."""
    if binding.op == "aten.sym_size.int":
        shape, axis = next(binding.uses()).type.shape, binding.attrs["dim"]
        return None if shape is None else layouts.integer(shape[axis])
    found = form(binding, schema) if schema else None
    return layouts.type_of(found) if found else None
