"""Rewrites that spare a copy: of a broadcast, a tiling or a padding that its user can do itself."""

from tensorcse.dialects.onnx import forms, layers, shapes
from tensorcse.dialects.onnx.node import Node, Unproven, elements, known
from tensorcse.ir.constants import Const
from tensorcse.ir.dialect import Emitter
from tensorcse.ir.forms import Reshape
from tensorcse.ir.program import Atom, Binding
from tensorcse.ir.types import static


def _made_by(op: str, atom: Atom | None, out: Emitter, *, only_for_this: bool = False) -> Binding:
    binding = out.producer(atom)
    if binding is None or binding.op != op or (only_for_this and not out.used_once(known(atom))):
        raise Unproven
    return binding


def _unexpanded(atom: Atom, out: Emitter) -> Atom | None:
    binding = out.producer(atom)
    if binding is not None and binding.op == "Expand":
        return binding.operands[0]
    if binding is not None and binding.op == "ConstantOfShape":
        value = binding.attrs.get("value", Const.of(0, "float32"))
        if isinstance(value, Const) and value.readable:
            return Const.of(value.array().reshape(()))
    return None


def implicit_broadcast(node: Node, out: Emitter) -> Atom | None:
    """An operator that broadcasts needs no Expand, if its other operands give the shape."""
    if node.op in ("Max", "Min", "Sum", "Mean") and node.opset < 8:
        return None
    operands = node.operands()
    for index, atom in enumerate(operands):
        if (small := _unexpanded(atom, out)) is None or small.type.shape is None:
            continue
        trial = [*operands[:index], small, *operands[index + 1 :]]
        outlines = [known(operand.type.shape) for operand in trial]
        result = known(node.result().shape)
        if node.op == "MatMul":
            if min(map(len, outlines)) < 2 or small.type.shape[-2:] != node.shape(index)[-2:]:
                continue
            outlines, result = [outline[:-2] for outline in outlines], result[:-2]
        elif node.op == "Pow" and index == 1:
            continue  # a scalar exponent selects another kernel
        if shapes.broadcast(outlines) == result:
            return out.emit(node.op, trial, node.binding.attrs)
    return None


def transpose_before_tiling(node: Node, out: Emitter) -> Atom | None:
    source, repeats = _made_by("Tile", node.operand(), out, only_for_this=True).operands
    counts, axes = known(elements(known(repeats))), shapes.permutation(node)
    if tuple(counts[axis] for axis in axes) != counts:
        return None
    return out.emit("Tile", [out.emit("Transpose", [source], {"perm": axes}), repeats])


def tiling_as_broadcast(node: Node, out: Emitter) -> Atom | None:
    """Copies that are stacked along the first axis and then split off it are a broadcast."""
    if node.opset < 8:  # which introduced Expand
        return None
    source, repeats = map(known, _made_by("Tile", node.operand(), out).operands)
    count, *others = known(elements(repeats))
    shape = (count, *known(source.type.shape))
    if set(others) <= {1} and node.result().shape == elements(node.operand(1)) == shape:
        return out.emit("Expand", [source, node.operand(1)])
    return None


def transpose_without_unit_axes(node: Node, out: Emitter) -> Atom | None:
    """Axes of size one that a Reshape adds and a later one drops need not exist."""
    transpose = _made_by("Transpose", node.operand(), out, only_for_this=True)
    inner = known(transpose.operands[0])
    _made_by("Reshape", inner, out, only_for_this=True)
    shape = known(inner.type.shape)
    kept = [axis for axis, size in enumerate(shape) if size != 1]
    axes = shapes.permutation(Node(transpose, {}, node.opset, node.facts))
    order = [axis for axis in axes if axis in kept]
    if tuple(shape[axis] for axis in order) != node.result().shape or len(kept) == len(shape):
        return None
    source = known(known(out.producer(inner)).operands[0])
    squeezed = known(forms.build(Reshape(source, tuple(shape[a] for a in kept)), out, node.opset))
    return out.emit("Transpose", [squeezed], {"perm": tuple(map(kept.index, order))})


def fill_in_final_shape(node: Node, out: Emitter) -> Atom | None:
    fill = _made_by("ConstantOfShape", node.operand(), out)
    target = known(forms.size_vector(known(node.result().shape), out))
    return out.emit("ConstantOfShape", [target], fill.attrs)


def padding_in_convolution(node: Node, out: Emitter) -> Atom | None:
    pad = _made_by("Pad", node.operand(), out)
    padding = Node(pad, {"mode": "constant"}, node.opset, node.facts)
    value = padding.operand(2) if padding.has(2) else Const.of(padding.attr("value", 0.0))
    zeros = isinstance(value, Const) and value.readable and not any(value.array().tobytes())
    widths = [known(static(pair)) for pair in shapes.pad_widths(padding)]
    if padding.attr("mode") != "constant" or not zeros or node.attr("auto_pad") != "NOTSET":
        return None
    if widths[:2] != [(0, 0)] * 2 or min(map(min, widths)) < 0:
        return None
    if not all(map(node.facts.positive, padding.shape()[2:])):
        return None  # ONNX Runtime convolves no empty input, padded or not
    pairs = list(zip(layers.windows(node), widths[2:], strict=True))
    pads = (*(w.before + a for w, (a, _) in pairs), *(w.after + b for w, (_, b) in pairs))
    attrs = {**node.binding.attrs, "pads": pads}
    return out.emit("Conv", [padding.operand(), *node.binding.operands[1:]], attrs)
