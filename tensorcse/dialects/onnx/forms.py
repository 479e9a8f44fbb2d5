"""ONNX operators seen as the IR's common forms, and built from them."""

from collections.abc import Sequence

from tensorcse.dialects.onnx import operators, shapes
from tensorcse.dialects.onnx.node import Node, known
from tensorcse.dialects.onnx.protos import DTYPE_CODES
from tensorcse.ir.constants import NUMPY_DTYPES, Const
from tensorcse.ir.dialect import Emitter
from tensorcse.ir.facts import Facts
from tensorcse.ir.forms import Cast, Concat, Expand, Form, Identity, Reshape, Slice, Transpose
from tensorcse.ir.program import Atom
from tensorcse.ir.types import Shape, Type

WITH_FORM = operators.RESHAPES | {"Cast", "Concat", "Expand", "Identity", "Slice", "Transpose"}
END = (1 << 63) - 1
RESHAPED_DTYPES = NUMPY_DTYPES | {"bfloat16", "string", None}
"""ONNX Runtime transposes the packed types, but has no kernel that reshapes them."""


def integers(values: Sequence[int] | int) -> Const:
    return Const.of(values, "int64")


def form(node: Node) -> Form | None:
    source = node.operand()
    if node.op == "Identity":
        return Identity(source)
    if node.op == "Cast":
        dtype = node.result().dtype
        # The 8-bit floats depend on `saturate` and `round_mode` as well.
        plain = dtype in NUMPY_DTYPES or dtype == "bfloat16" or dtype == source.type.dtype
        return Cast(source, dtype) if dtype and plain else None
    if node.op == "Transpose":
        return Transpose(source, shapes.permutation(node))
    if node.op == "Concat":
        sources = tuple(node.operands())
        if len(sources) == 1:
            return Identity(source)
        axis, shape = node.axis(), known(node.result().shape)
        outlines = {
            (*s[:axis], *s[axis + 1 :]) for s in (shape, *map(node.shape, range(len(sources))))
        }
        return Concat(sources, axis) if len(outlines) == 1 else None
    if node.op == "Slice":
        return _slice_form(node)
    shape = known(node.result().shape)
    return Expand(source, shape) if node.op == "Expand" else Reshape(source, shape)


def _slice_form(node: Node) -> Form | None:
    spans = shapes.slice_spans(node)
    cut = [(axis, s) for axis, s in spans.items() if s != (0, node.shape()[axis], 1)]
    if not cut:
        return Identity(node.operand())
    axis, (start, length, step) = cut[0]
    if len(cut) > 1 or step != 1 or start is None:
        return None
    return Slice(node.operand(), axis, start, start + length)


def build(form: Form, out: Emitter, opset: int) -> Atom | None:
    match form:
        case Transpose(source, permutation):
            return out.emit("Transpose", [source], {"perm": permutation})
        case Cast(source, dtype):
            return out.emit("Cast", [source], {"to": DTYPE_CODES[dtype]})
        case Concat(sources, axis):
            return out.emit("Concat", sources, {"axis": axis})
        case Reshape(source, shape):
            return _reshape(source, shape, out, opset)
        case Expand(source, shape):
            target = size_vector(shape, out)
            return target and out.emit("Expand", [source, target])
        case Slice(source, axis, int(start), stop) if source.type.shape is not None:
            end = END if stop == source.type.shape[axis] else stop
            if not isinstance(end, int):
                return None
            if opset < 10:
                return out.emit(
                    "Slice", [source], {"starts": (start,), "ends": (end,), "axes": (axis,)}
                )
            return out.emit("Slice", [source, *(integers([n]) for n in (start, end, axis))])
    return None


def size_vector(values: Shape, out: Emitter) -> Atom | None:
    """A value with these contents that costs no new operator."""
    from_numbers = [value for value in values if isinstance(value, int)]
    if len(from_numbers) == len(values):
        return integers(from_numbers)
    holder = out.holder(Type("int64", (len(values),), values))
    return holder.results[0] if holder else None


def with_axes(op: str, source: Atom, axes: Sequence[int], out: Emitter, opset: int) -> Atom:
    if opset < 13:
        return out.emit(op, [source], {"axes": tuple(axes)})
    return out.emit(op, [source, integers(axes)])


def _reshape(source: Atom, shape: Shape, out: Emitter, opset: int) -> Atom | None:
    before = source.type.shape
    if before is None or source.type.dtype not in RESHAPED_DTYPES:
        return None
    if (target := constant_target(before, shape, out.facts)) is not None:
        return out.emit("Reshape", [source, integers(target)])
    for op, short, long in (("Unsqueeze", before, shape), ("Squeeze", shape, before)):
        if axes := _inserted_ones(short, long):
            return with_axes(op, source, axes, out, opset)
    if all(map(out.facts.positive, shape)) and (vector := size_vector(shape, out)):
        return out.emit("Reshape", [source, vector])
    return None


def constant_target(before: Shape, after: Shape, facts: Facts) -> list[int] | None:
    """A Reshape target of numbers, 0 and -1 that gives `after`, also for empty tensors."""
    target = []
    for axis, size in enumerate(after):
        if isinstance(size, int) and size > 0:
            target.append(size)
        else:
            target.append(0 if before[axis : axis + 1] == (size,) else -1)
    if -1 not in target:
        return target
    others = [size for size, entry in zip(after, target, strict=True) if entry != -1]
    return target if len(others) == len(after) - 1 and all(map(facts.positive, others)) else None


def _inserted_ones(short: Shape, long: Shape) -> list[int] | None:
    axes: list[int] = []
    for axis, size in enumerate(long):
        matched = axis - len(axes)
        if short[matched : matched + 1] != (size,):
            if size != 1:
                return None
            axes.append(axis)
    return axes if len(long) - len(axes) == len(short) else None
