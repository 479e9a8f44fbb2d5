"""Rewrites of one operator. Each returns a value equal to the first result."""

from collections.abc import Callable
from itertools import groupby

import numpy as np

from tensorcse.dialects.onnx import forms, operators, shapes
from tensorcse.dialects.onnx.forms import integers
from tensorcse.dialects.onnx.node import Node, Unproven, known
from tensorcse.dialects.onnx.protos import DTYPE_CODES
from tensorcse.ir.constants import Const
from tensorcse.ir.dialect import Emitter
from tensorcse.ir.program import Atom
from tensorcse.ir.types import Shape, Type
from tensorcse.targets.onnxruntime.rewrites import layout_rewrites, runtime_faults

Rewrite = Callable[[Node, Emitter], Atom | None]
_LARGEST_SCANNED_BYTES = 1 << 16


def sizes_from_their_source(node: Node, out: Emitter) -> Atom | None:
    """A run of one tensor's sizes is one Shape, of the first tensor whose shape was read."""
    contents = known(node.result().contents)
    if node.result().shape != (len(contents),) or (holder := out.holder(contents[0])) is None:
        return None
    source = holder.operands[0]
    if holder.op != "Shape" or source is None or (node.op == "Shape" and node.operand() is source):
        return None
    shape = known(source.type.shape)
    if shape == contents:
        return out.emit("Shape", [source])
    for start in range(len(shape)) if node.opset >= 15 else ():
        if shape[start : start + len(contents)] == contents:
            return out.emit("Shape", [source], {"start": start, "end": start + len(contents)})
    return None


def sizes_from_their_parts(node: Node, out: Emitter) -> Atom | None:
    """However a vector of sizes was shuffled together, it is one Concat of parts that exist."""
    contents = known(node.result().contents)
    if node.op in ("Concat", "Shape") or len(contents) < 2 or len(known(node.result().shape)) != 1:
        return None
    parts: list[Atom] = []
    for numbers, run in groupby(contents, lambda size: isinstance(size, int)):
        values = tuple(run)
        pieces: list[Shape] = [values] if numbers else [(size,) for size in values]
        parts += (known(forms.size_vector(piece, out)) for piece in pieces)
    makers = [out.producer(part) for part in parts]
    if node.op == "Slice" and all(m and m.operands[0] is node.operand() for m in makers):
        return None  # a Concat of its neighbouring slices would turn back into this Slice
    return out.emit("Concat", parts, {"axis": 0})


def scalar_from_its_vector(node: Node, out: Emitter) -> Atom | None:
    """Squeezing a size that exists as a vector spares the Shape that a Gather reads."""
    if node.op != "Gather" or node.result().shape != ():
        return None
    holder = out.holder(Type("int64", (1,), known(node.result().contents)))
    return out.emit("Squeeze", holder.results) if holder else None


def constant_reshape_target(node: Node, out: Emitter) -> Atom | None:
    if isinstance(node.operand(1), Const):
        return None
    target = forms.constant_target(node.shape(), known(node.result().shape), node.facts)
    return None if target is None else out.emit("Reshape", [node.operand(), integers(target)])


def constant_expand_target(node: Node, out: Emitter) -> Atom | None:
    """Axes that keep their size need only a 1 in the target."""
    if isinstance(node.operand(1), Const):
        return None
    after = known(node.result().shape)
    before = (1,) * (len(after) - len(node.shape())) + node.shape()
    target = [1 if old == new else new for old, new in zip(before, after, strict=True)]
    if not all(isinstance(size, int) for size in target):
        return None
    return out.emit("Expand", [node.operand(), forms.size_vector(tuple(target), out)])


def _is_all(atom: Atom, value: float) -> bool:
    """Compares bits, so that 0.0 is not -0.0."""
    if not isinstance(atom, Const) or not atom.readable or atom.nbytes > _LARGEST_SCANNED_BYTES:
        return False
    array = atom.array()
    return array.tobytes() == np.full_like(array, value).tobytes()


_NEUTRAL = {"Add": -0.0, "Sub": 0.0, "Mul": 1, "Div": 1, "And": 1, "Or": 0}


def neutral_operand(node: Node, _: Emitter) -> Atom | None:
    """x*1, x/1, x-0.0 and x+(-0.0) keep every bit of x; x+0.0 does not."""
    for kept in (0,) if node.op in ("Sub", "Div") else (0, 1):
        other = node.operand(1 - kept)
        if _is_all(other, _NEUTRAL[node.op]) and _keeps_shape(node, kept, other):
            return node.operand(kept)
    return None


def _keeps_shape(node: Node, index: int, other: Atom) -> bool:
    return other.type.shape == () or node.shape(index) == node.result().shape


def constant_condition(node: Node, _: Emitter) -> Atom | None:
    for index, truth in ((1, True), (2, False)):
        if _is_all(node.operand(), truth) and node.shape(index) == node.result().shape:
            return node.operand(index)
    return None


def involution(node: Node, out: Emitter) -> Atom | None:
    inner = out.producer(node.operand())
    return inner.operands[0] if inner is not None and inner.op == node.op else None


def no_padding(node: Node, _: Emitter) -> Atom | None:
    return node.operand() if all(width == (0, 0) for width in shapes.pad_widths(node)) else None


def single_tile(node: Node, _: Emitter) -> Atom | None:
    return node.operand() if set(known(node.ints("repeats", 1))) <= {1} else None


def inference_dropout(node: Node, _: Emitter) -> Atom | None:
    return node.operand()


def cast_like_known_type(node: Node, out: Emitter) -> Atom | None:
    to = DTYPE_CODES[known(node.dtype(1))]
    return out.emit("Cast", [node.operand()], {**node.binding.attrs, "to": to})


def single_operand(node: Node, _: Emitter) -> Atom | None:
    return node.operand() if len(node.binding.operands) == 1 else None


def element_of_known_sequence(node: Node, out: Emitter) -> Atom | None:
    sequence = known(out.producer(node.operand()))
    (position,) = known(node.ints("position", 1))
    return sequence.operands[position] if sequence.op == "SequenceConstruct" else None


_ON_SIZES = (sizes_from_their_source, sizes_from_their_parts, scalar_from_its_vector)
_BROADCASTING = (operators.BROADCASTING - {"PRelu"}) | operators.COMPARISONS | {"MatMul"}
_BY_OPERATOR: dict[str, tuple[Rewrite, ...]] = {
    **dict.fromkeys(_BROADCASTING, (layout_rewrites.implicit_broadcast,)),
    **dict.fromkeys(_NEUTRAL, (neutral_operand, layout_rewrites.implicit_broadcast)),
    **dict.fromkeys(("Max", "Min", "Sum"), (single_operand, layout_rewrites.implicit_broadcast)),
    "CastLike": (cast_like_known_type,),
    "Conv": (layout_rewrites.padding_in_convolution,),
    "Dropout": (inference_dropout,),
    "Expand": (constant_expand_target, runtime_faults.empty_before_expanding),
    "Neg": (involution,),
    "Not": (involution,),
    "Pad": (no_padding,),
    "Reshape": (
        layout_rewrites.tiling_as_broadcast,
        layout_rewrites.fill_in_final_shape,
        layout_rewrites.transpose_without_unit_axes,
        constant_reshape_target,
        runtime_faults.stated_in_place_of_copied,
    ),
    "SequenceAt": (element_of_known_sequence,),
    "Tile": (single_tile,),
    "Transpose": (layout_rewrites.transpose_before_tiling,),
    "Unsqueeze": (runtime_faults.size_without_unsqueezing,),
    "Where": (constant_condition, layout_rewrites.implicit_broadcast),
}


def rewrite(node: Node, out: Emitter) -> Atom | None:
    if any(node.binding.results[1:]):
        return None
    candidates = _BY_OPERATOR.get(node.op, ())
    if node.result().contents and node.result().dtype == "int64":
        candidates = _ON_SIZES + candidates
    for candidate in candidates:
        try:
            if (atom := candidate(node, out)) is not None:
                return atom
        except Unproven:
            continue
    return None
