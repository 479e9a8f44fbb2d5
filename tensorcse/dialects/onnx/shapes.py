"""Symbolic shapes of the operators that select, arrange or create data.

A rule returns the type of each result, and records the equalities that its operator forces.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest
from typing import NamedTuple

from tensorcse.dialects.onnx import operators
from tensorcse.dialects.onnx.node import Node, Unproven, known, wrap
from tensorcse.dialects.onnx.protos import DTYPES
from tensorcse.ir import sizes
from tensorcse.ir.sizes import Size
from tensorcse.ir.types import Shape, Type

Rule = Callable[[Node], Sequence[Type]]
RULES: dict[str, Rule] = {}
ENDLESS = 1 << 62  # no tensor is this long


def rule(*ops: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, function))
        return function

    return register


def shaped(node: Node, shape: Iterable[Size]) -> list[Type]:
    """One result, with the dtype of the first operand."""
    return [Type(node.dtype(), tuple(shape))]


def broadcast(shapes: Sequence[Shape | None]) -> Shape | None:
    if None in shapes:
        return None
    if shapes.count(shapes[0]) == len(shapes):
        return shapes[0]
    columns = zip_longest(*(reversed(shape or ()) for shape in shapes), fillvalue=1)
    return tuple(_broadcast_size(column) for column in columns)[::-1]


def _broadcast_size(column: Sequence[Size]) -> Size:
    distinct = set(column) - {1}
    return distinct.pop() if len(distinct) == 1 else sizes.broadcast(*distinct)


@rule(*operators.UNARY, *operators.SOFTMAXES, "Clip", "CumSum", "Trilu", "LpNormalization", "LRN")
@rule("InstanceNormalization", "GroupNormalization", "ScatterND", "ScatterElements")
def _like_first(node: Node) -> list[Type]:
    return [Type(node.dtype(), node.operand().type.shape)]


@rule(*operators.BROADCASTING, *operators.COMPARISONS, "Where")
def _broadcasting(node: Node) -> list[Type]:
    dtype = "bool" if node.op in operators.COMPARISONS else node.dtype(int(node.op == "Where"))
    outlines = [atom.type.shape for atom in node.operands()]
    shape = broadcast(outlines)
    for outline in outlines if shape else ():
        if outline != shape:
            for size, stretched in zip(
                reversed(outline or ()), reversed(shape or ()), strict=False
            ):
                _rule_out_fallback(node, size, stretched)
    return [Type(dtype, shape)]


def _rule_out_fallback(node: Node, size: Size, stretched: Size) -> None:
    """or_else(n, 8) broadcasts to n only where n is not zero."""
    match sizes.arguments(size, "or_else"):
        case (wanted, int(fallback)) if wanted == stretched and fallback > 1:
            node.facts.equate(size, wanted)
            node.facts.note_positive(wanted)


@rule("IsInf", "IsNaN")
def _predicate(node: Node) -> list[Type]:
    return [Type("bool", node.operand().type.shape)]


@rule("Cast", "CastLike")
def _cast(node: Node) -> list[Type]:
    dtype = DTYPES.get(node.attr("to")) if node.op == "Cast" else node.dtype(1)
    return [Type(dtype, node.operand().type.shape)]


def shape_slice(node: Node) -> slice:
    """The axes that a Shape operator reads."""
    return slice(node.attr("start"), node.attr("end"))


@rule("Shape")
def _shape(node: Node) -> list[Type]:
    if node.operand().type.shape is None:
        return [Type("int64", (sizes.symbol(),))]
    contents = node.shape()[shape_slice(node)]
    return [Type("int64", (len(contents),), contents)]


@rule("Size")
def _size(node: Node) -> list[Type]:
    shape = node.operand().type.shape
    return [Type("int64", (), None if shape is None else (sizes.product(shape),))]


@rule("Reshape")
def _reshape(node: Node) -> list[Type]:
    facts, source = node.facts, node.operand().type.shape
    target, zero_copies = node.as_sizes(1), not node.attr("allowzero")
    shape: list[Size] = []
    for axis, size in enumerate(target):
        if size != -1 and not facts.nonnegative(size):
            size = sizes.symbol()  # it may be -1
        elif size != -1 and zero_copies and not facts.positive(size):
            if source is None:
                size = sizes.symbol()
            elif axis < len(source):
                size = sizes.or_else(size, source[axis])
        shape.append(size)
    if -1 in target:
        axis = target.index(-1)
        others = shape[:axis] + shape[axis + 1 :]
        if zero_copies:
            for size in others:
                facts.note_positive(size)
        whole = sizes.symbol() if source is None else sizes.product(source)
        shape[axis] = _exact_division(whole, others)
    elif source is not None:
        left, right = _cancel(sizes.product(source), shape, facts.positive)
        facts.equate(left, right)
    return shaped(node, map(facts.resolve, shape))


def _exact_division(whole: Size, divisors: Sequence[Size]) -> Size:
    rest, divisor = _cancel(whole, divisors, lambda _: True)
    return sizes.floordiv(rest, divisor)


def _cancel(
    whole: Size, parts: Sequence[Size], nonzero: Callable[[Size], bool]
) -> tuple[Size, Size]:
    """`whole` and the product of `parts`, without the parts that divide both."""
    rest: Size = 1
    for part in parts:
        quotient = sizes.exact_quotient(whole, part) if nonzero(part) else None
        whole, rest = (whole, rest * part) if quotient is None else (quotient, rest)
    return whole, rest


@rule("Flatten")
def _flatten(node: Node) -> list[Type]:
    shape, axis = node.shape(), node.attr("axis")
    return shaped(node, (sizes.product(shape[:axis]), sizes.product(shape[axis:])))


@rule("Squeeze")
def _squeeze(node: Node) -> list[Type]:
    shape = node.shape()
    axes = node.axes(1, len(shape))
    if axes is None:
        return shaped(node, (size for size in known(node.operand().type.static_shape) if size != 1))
    if not axes:
        raise Unproven  # runtimes disagree on whether this squeezes all or nothing
    for axis in axes:
        node.facts.equate(shape[axis], 1)
    return shaped(node, (size for axis, size in enumerate(shape) if axis not in axes))


@rule("Unsqueeze")
def _unsqueeze(node: Node) -> list[Type]:
    shape = list(node.shape())
    rank = len(shape) + len(known(node.ints("axes", 1)))
    for axis in sorted(known(node.axes(1, rank))):
        shape.insert(axis, 1)
    return shaped(node, shape)


def permutation(node: Node) -> tuple[int, ...]:
    rank = len(node.shape())
    axes = tuple(node.attr("perm") or reversed(range(rank)))
    if sorted(axes) != list(range(rank)):
        raise Unproven
    return axes


@rule("Transpose")
def _transpose(node: Node) -> list[Type]:
    shape = node.shape()
    return shaped(node, (shape[axis] for axis in permutation(node)))


@rule("Expand")
def _expand(node: Node) -> list[Type]:
    return shaped(node, known(broadcast([node.shape(), node.as_sizes(1)])))


@rule("Tile")
def _tile(node: Node) -> list[Type]:
    return shaped(node, (a * b for a, b in zip(node.shape(), node.as_sizes(1), strict=True)))


@rule("ConstantOfShape")
def _constant_of_shape(node: Node) -> list[Type]:
    value = node.attr("value")
    return [Type("float32" if value is None else value.type.dtype, node.as_sizes(0))]


@rule("Range")
def _range(node: Node) -> list[Type]:
    if node.dtype() != "int64":
        return shaped(node, (sizes.symbol(),))
    (start,), (stop,), (step,) = (node.as_sizes(index) for index in range(3))
    if not isinstance(step, int) or step == 0:
        raise Unproven
    span = node.distance(start, stop) if step > 0 else node.distance(stop, start)
    return shaped(node, (sizes.floordiv(span + abs(step) - 1, abs(step)),))


@rule("Concat")
def _concat(node: Node) -> list[Type]:
    axis = node.axis()
    shapes = [known(atom.type.shape) for atom in node.operands()]
    # ONNX Runtime skips an empty operand without looking at its other sizes.
    filled = [shape for shape in shapes if node.facts.positive(shape[axis])]
    result: list[Size] = []
    for index, column in enumerate(zip(*(filled or shapes), strict=True)):
        size = column[0]
        if index == axis:
            size = sum(shape[axis] for shape in shapes)
        elif filled:
            for other in column[1:]:
                size = node.facts.equate(size, other)
        elif len(set(column)) > 1:
            size = sizes.symbol()
        result.append(size)
    return shaped(node, result)


def split_sizes(node: Node) -> Shape:
    if parts := node.sizes("split", 1):
        return parts
    count, whole = len(node.binding.results), node.shape()[node.axis()]
    even = node.opset < 18
    part = sizes.floordiv(whole if even else whole + count - 1, count)
    return (part,) * (count - 1) + (part if even else whole - part * (count - 1),)


@rule("Split")
def _split(node: Node) -> list[Type]:
    shape, axis = node.shape(), node.axis()
    return [Type(node.dtype(), (*shape[:axis], n, *shape[axis + 1 :])) for n in split_sizes(node)]


class Span(NamedTuple):
    """What a Slice takes from one axis. `start` is None where it is not known."""

    start: Size | None
    length: Size
    step: int


def slice_spans(node: Node) -> dict[int, Span]:
    shape = node.shape()
    starts, ends = _bounds(node, "starts", 1), _bounds(node, "ends", 2)
    axes = node.axes(3, len(shape)) or list(range(len(starts)))
    steps = node.ints("steps", 4) or (1,) * len(starts)
    if len(set(axes)) < len(axes) or 0 in steps:
        raise Unproven
    return {
        axis: _span(node, shape[axis], start, end, step)
        for axis, start, end, step in zip(axes, starts, ends, steps, strict=True)
    }


def _bounds(node: Node, name: str, index: int) -> Sequence[Size | None]:
    try:
        return known(node.sizes(name, index))
    except Unproven:
        (count,) = known(node.operand(index).type.static_shape)
        return [None] * count


def _span(node: Node, size: Size, start: Size | None, end: Size | None, step: int) -> Span:
    if step < 0:
        # ONNX Runtime reads the largest int32 and int64 as "to the front" here, the standard not.
        if isinstance(start, int) and isinstance(end, int) and end < (1 << 31) - 1:
            if isinstance(size, int) and start >= -size:
                taken = range(size)[start:end:step]
                return Span(taken.start, len(taken), step)
            if start == step == -1 and end <= -ENDLESS:
                return Span(size - 1, size, step)
        return Span(None, sizes.symbol(), step)
    first, last = _clamp(node, start, size), _clamp(node, end, size)
    if first is None or last is None:
        return Span(None, sizes.symbol(), step)
    span = last if first == 0 else node.distance(first, last)
    return Span(first, sizes.floordiv(span + step - 1, step), step)


def _clamp(node: Node, index: Size | None, size: Size) -> Size | None:
    if index is None or index == 0:
        return index
    if isinstance(index, int) and abs(index) >= ENDLESS:
        return size if index > 0 else 0
    if node.facts.nonnegative(index):
        return node.least(index, size)
    return node.distance(-index, size) if node.facts.positive(-index) else None


@rule("Slice")
def _slice(node: Node) -> list[Type]:
    spans = slice_spans(node)
    return shaped(node, (spans[i].length if i in spans else n for i, n in enumerate(node.shape())))


@rule("Gather")
def _gather(node: Node) -> list[Type]:
    shape, axis = node.shape(), node.axis()
    return shaped(node, (*shape[:axis], *node.shape(1), *shape[axis + 1 :]))


@rule("GatherElements")
def _gather_elements(node: Node) -> list[Type]:
    return [Type(node.dtype(), node.operand(1).type.shape)]


def pad_widths(node: Node) -> list[tuple[Size, Size]]:
    """What a Pad adds before and after each axis."""
    rank = len(node.shape())
    pads = node.as_sizes(1) if node.has(1) else known(node.attr("pads"))
    axes = node.axes(3, rank) or range(rank)
    widths = dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :], strict=True), strict=True))
    return [widths.get(axis, (0, 0)) for axis in range(rank)]


@rule("Pad")
def _pad(node: Node) -> list[Type]:
    widths = pad_widths(node)
    return shaped(node, (n + a + b for n, (a, b) in zip(node.shape(), widths, strict=True)))


@rule("NonZero")
def _nonzero(node: Node) -> list[Type]:
    return [Type("int64", (len(node.shape()) or sizes.symbol(), sizes.symbol()))]


def reduced_axes(node: Node) -> list[int]:
    rank = len(node.shape())
    if node.op in ("ArgMax", "ArgMin"):
        return [wrap(node.attr("axis"), rank)]
    return node.axes(1, rank) or ([] if node.attr("noop_with_empty_axes") else list(range(rank)))


@rule(*operators.REDUCTIONS, "ArgMax", "ArgMin")
def _reduction(node: Node) -> list[Type]:
    axes, keep = reduced_axes(node), node.attr("keepdims")
    shape = (1 if i in axes else n for i, n in enumerate(node.shape()) if keep or i not in axes)
    return [Type(node.dtype() if node.op in operators.REDUCTIONS else "int64", tuple(shape))]
