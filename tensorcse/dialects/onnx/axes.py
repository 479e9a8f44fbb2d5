"""Which operand axes each result axis follows, and how much arithmetic an operator does."""

import math
from collections.abc import Callable
from fractions import Fraction

from tensorcse.dialects.onnx import layers, operators, shapes
from tensorcse.dialects.onnx.node import Node, elements, known, wrap
from tensorcse.ir import sizes
from tensorcse.ir.axes import REGROUPED, Follow, Follows, Sum, through_broadcast
from tensorcse.ir.constants import Const
from tensorcse.ir.program import Atom, Binding

OLDEST_OPSET = 11
"""Older opsets lack the operators that a loop over pieces is made of."""
_SHORTEST_PIECE = 2  # rows besides its halo: a loop leaves at least these to its last piece

Rule = Callable[[Node, int], Follows | None]
RULES: dict[str, Rule] = {}


def _rule(*ops: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, function))
        return function

    return register


def _first(node: Node, follow: Follow | None) -> Follows:
    return [follow, *[None] * (len(node.binding.operands) - 1)]


def _unless(node: Node, axis: int, barred: bool) -> Follows | None:
    return None if barred else _first(node, Follow(axis))


@_rule(*operators.UNARY, *operators.BROADCASTING, *operators.COMPARISONS)
@_rule("Cast", "Clip", "IsInf", "IsNaN", "Where")
def _elementwise(node: Node, axis: int) -> Follows | None:
    outlines = [atom.type.shape if atom else () for atom in node.binding.operands]
    return through_broadcast(outlines, known(node.result().shape), axis)


@_rule("LayerNormalization", "RMSNormalization")
def _layer_norm(node: Node, axis: int) -> Follows | None:
    return _elementwise(node, axis) if axis < node.axis() else None


@_rule(*operators.SOFTMAXES, "LpNormalization", "Split", "TopK")
def _along_one_axis(node: Node, axis: int) -> Follows | None:
    flattens = node.op in operators.SOFTMAXES and node.opset < 13
    return _unless(node, axis, axis >= node.axis() if flattens else axis == node.axis())


@_rule("CumSum")
def _cumulative(node: Node, axis: int) -> Follows | None:
    return _unless(node, axis, axis in known(node.axes(1, len(node.shape()))))


@_rule("Trilu")
def _triangle(node: Node, axis: int) -> Follows | None:
    return _unless(node, axis, axis >= len(node.shape()) - 2)


@_rule("GroupNormalization", "InstanceNormalization", "DepthToSpace", "SpaceToDepth", "LRN")
def _per_sample(node: Node, axis: int) -> Follows | None:
    return _unless(node, axis, axis != 0)


@_rule("GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool")
def _per_plane(node: Node, axis: int) -> Follows | None:
    return _unless(node, axis, axis > 1)


@_rule("BatchNormalization")
def _batch_norm(node: Node, axis: int) -> Follows | None:
    training = len(node.binding.results) > 1 or node.attr("training_mode")
    return _unless(node, axis, axis == 1 or bool(training))


@_rule(*operators.REDUCTIONS, "ArgMax", "ArgMin")
def _reduction(node: Node, axis: int) -> Follows | None:
    reduced = shapes.reduced_axes(node)
    if node.attr("keepdims"):
        return _unless(node, axis, axis in reduced)
    return _first(node, Follow([i for i in range(len(node.shape())) if i not in reduced][axis]))


@_rule("MatMul", "MatMulInteger")
def _matmul(node: Node, axis: int) -> Follows | None:
    a, b, result = node.shape(0), node.shape(1), known(node.result().shape)
    zero_points = node.binding.operands[2:]
    if min(len(a), len(b)) < 2 or (node.has(2) and node.shape(2) not in ((), (1,))):
        return None
    if node.has(3) and len(node.shape(3)) > 1:
        return None
    follows: Follows | None = [Follow(len(a) - 2), None]
    if axis < len(result) - 2:
        follows = through_broadcast([a[:-2], b[:-2]], result[:-2], axis)
    elif axis == len(result) - 1:  # a runtime packs a weight once, and a slice of it every time
        follows = None if zero_points or _is_weight(node, 1) else [None, Follow(len(b) - 1)]
    return follows and [*follows, *[None] * len(zero_points)]


SUMMING = ("MatMul", "ReduceSum")


def sums(node: Node) -> list[Sum]:
    """The axes that one of `SUMMING` adds up."""
    if node.result().dtype not in ("float16", "float32", "float64", "int32", "int64"):
        return []
    if node.op == "ReduceSum":
        return [Sum(_first(node, Follow(axis)), (0,), 0) for axis in shapes.reduced_axes(node)]
    left, right = len(node.shape(0)) - 1, max(len(node.shape(1)) - 2, 0)
    return [Sum([Follow(left), Follow(right)], (0,), 0)]


def _is_weight(node: Node, index: int) -> bool:
    return isinstance(node.operand(index), Const)


@_rule("Gemm")
def _gemm(node: Node, axis: int) -> Follows | None:
    """From opset 29 on the first operand has any rank, and `transA` swaps its last two axes."""
    result = known(node.result().shape)
    outlines = [atom.type.shape if atom else () for atom in node.binding.operands[2:]]
    bias = through_broadcast(outlines, result, axis)
    if axis == len(result) - 1 or bias is None:
        return None
    swapped = bool(node.attr("transA")) and axis == len(result) - 2
    return [Follow(axis + swapped), None, *bias]


@_rule("Einsum")
def _einsum(node: Node, axis: int) -> Follows | None:
    inputs, arrow, output = node.attr("equation").replace(" ", "").partition("->")
    if not arrow or "." in inputs:
        return None
    follows: list[Follow | None] = []
    for index, term in enumerate(inputs.split(",")):
        own = term.find(output[axis])
        if term.count(output[axis]) > 1:
            return None
        if own >= 0 and node.shape(index)[own] != known(node.result().shape)[axis]:
            return None
        follows.append(Follow(own) if own >= 0 else None)
    return follows


@_rule("Transpose")
def _transpose(node: Node, axis: int) -> Follows | None:
    return [Follow(shapes.permutation(node)[axis])]


@_rule(*operators.RESHAPES)
def _reshape(node: Node, axis: int) -> Follows | None:
    if node.op == "Squeeze" and not node.ints("axes", 1):
        return None  # it would also drop the axis of a piece of one row
    if node.op == "Reshape" and not node.attr("allowzero"):
        # A 0 copies the operand's size there, which must be cut just as the result's is.
        before, after = node.shape(), known(node.result().shape)
        copied = [i for i, size in enumerate(known(elements(node.operand(1)))) if size == 0]
        if any(sizes.product(before[:i]) != sizes.product(after[:i]) for i in copied):
            return None
    return _first(node, REGROUPED)


@_rule("Expand")
def _expand(node: Node, axis: int) -> Follows | None:
    result = known(node.result().shape)
    follows = through_broadcast([node.shape(), elements(node.operand(1))], result, axis)
    return follows and [follows[0], None]


@_rule("ConstantOfShape")
def _fill(node: Node, axis: int) -> Follows | None:
    return [None] if elements(node.operand()) else None


def size_argument(binding: Binding, axis: int) -> tuple[int, int] | None:
    """The operand, and the element of it, that states the size of that result axis."""
    index = {"ConstantOfShape": 0, "Expand": 1, "Reshape": 1}.get(binding.op)
    if index is None:
        return None
    target = known(elements(known(binding.operands[index])))
    entry = axis - len(known(binding.defines()[0].type.shape)) + len(target)
    implicit = (1,) if binding.op == "Expand" else (0, -1)
    return None if entry < 0 or target[entry] in implicit else (index, entry)


@_rule("Tile")
def _tile(node: Node, axis: int) -> Follows | None:
    return _unless(node, axis, known(elements(node.operand(1)))[axis] != 1)


@_rule("Concat")
def _concat(node: Node, axis: int) -> Follows | None:
    extents = {known(atom.type.shape)[axis] for atom in node.operands()}
    if axis == node.axis() or len(extents) > 1:
        return None
    return [Follow(axis)] * len(node.binding.operands)


@_rule("Slice")
def _slice(node: Node, axis: int) -> Follows | None:
    return _unless(node, axis, axis in shapes.slice_spans(node))


@_rule("Gather")
def _gather(node: Node, axis: int) -> Follows | None:
    first, rank = node.axis(), len(node.shape(1))
    if first <= axis < first + rank:
        return [None, Follow(axis - first)]
    return [Follow(axis if axis < first else axis - rank + 1), None]


@_rule("GatherElements")
def _gather_elements(node: Node, axis: int) -> Follows | None:
    if axis == node.axis():
        return [None, Follow(axis)]
    return [Follow(axis)] * 2 if node.shape(0)[axis] == node.shape(1)[axis] else None


@_rule("Pad")
def _pad(node: Node, axis: int) -> Follows | None:
    before, after = shapes.pad_widths(node)[axis]
    if before == after == 0:
        return _first(node, Follow(axis))
    if node.attr("mode") == "wrap" or not (isinstance(before, int) and isinstance(after, int)):
        return None
    if min(before, after) < 0:
        return None
    widest = max(before, after)
    copied = widest + 1 if node.attr("mode") == "reflect" else 1
    return _first(node, Follow(axis, margin=max(widest + 1, _to_keep(copied, before + after))))


def _to_keep(rows: int, growth: int) -> int:
    """The margin that leaves every piece that many operand rows, if the result is longer."""
    return rows + growth - _SHORTEST_PIECE


@_rule("AveragePool", "Conv", "ConvInteger", "ConvTranspose", "LpPool", "MaxPool")
def _windowed(node: Node, axis: int) -> Follows | None:
    if axis == 1 or len(node.binding.defines()) > 1 or (axis and node.attr("output_shape")):
        return None
    if axis == 0:
        return _first(node, Follow(0))
    reach, stride, before, after = layers.windows(node)[axis - 2]
    if node.op == "ConvTranspose":
        return _first(node, Follow(axis, Fraction(1, stride), math.ceil(reach / stride) + 1))
    # Padding and rounding make the lengths of operand and result differ, which needs a margin too.
    margin = max(before, after, int(reach > 1), _to_keep(1, before + after - reach + 1))
    return _first(node, Follow(axis, Fraction(stride), margin + stride - 1))


@_rule("Resize")
def _resize(node: Node, axis: int) -> Follows | None:
    scales, transform = node.operand(2), node.attr("coordinate_transformation_mode")
    if not isinstance(scales, Const) or not scales.nbytes or transform == "tf_crop_and_resize":
        return None
    rank = len(node.shape())
    axes = [wrap(index, rank) for index in node.attr("axes") or range(rank)]
    scale = float(scales.array()[axes.index(axis)]) if axis in axes else 1.0
    if scale == 1:
        return _first(node, Follow(axis))
    # Other scales and transforms place a row by float rounding, or by the whole length.
    if scale not in (2, 4, 8) or transform not in (
        "asymmetric",
        "half_pixel",
        "pytorch_half_pixel",
    ):
        return None
    return _first(node, Follow(axis, Fraction(1, int(scale)), 2))


def flops(binding: Binding, shape: Callable[[Atom], tuple[int, ...]]) -> float:
    if binding.op not in (
        "Conv",
        "ConvInteger",
        "ConvTranspose",
        "Einsum",
        "Gemm",
        "MatMul",
        "MatMulInteger",
    ):
        return 0.0
    operands, results = [shape(atom) for atom in binding.uses()], binding.defines()
    if len(operands) < 2 or not results:
        return 0.0
    a, b, result = operands[0], operands[1], shape(results[0])
    if binding.op.startswith("Conv"):
        return 2.0 * math.prod(a if binding.op == "ConvTranspose" else result) * math.prod(b[1:])
    inner = a[-2:][:1] if binding.attrs.get("transA") else a[-1:]
    return 2.0 * math.prod(result) * math.prod(inner)
