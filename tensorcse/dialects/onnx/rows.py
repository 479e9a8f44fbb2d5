"""The operators that pick rows, or copy them."""

from tensorcse.dialects.onnx import shapes
from tensorcse.dialects.onnx.node import Node, elements, known
from tensorcse.ir.dialect import Makers
from tensorcse.ir.rows import Lookup, Pick, Place, Range, index_of, range_of

PICKING = ("Gather", "GatherElements", "GatherND", "Slice")
COPYING = ("Concat", "ConstantOfShape", "Expand", "Tile")


def picks(node: Node, maker: Makers) -> Pick | None:
    if node.result().contents is not None:
        return None
    source, whole, part = node.operand(), node.shape(), known(node.result().shape)
    if node.op == "Slice":
        return _slice(node)
    indices, shape = node.operand(1), node.shape(1)
    if node.op == "GatherND":
        if node.attr("batch_dims") or shape[1:] != (2,):
            return None
        return Pick(source, 0, Lookup(node.op, (indices,), whole[:2], (shape[0], 1)))
    axis = node.axis()
    if node.op == "GatherElements":  # by [batch, k, 1], expanded
        if axis != 1 or (expand := known(maker(indices))).op != "Expand":
            return None
        narrow = known(expand.operands[0])
        is_narrow = narrow.type.shape == (*part[:2], *[1] * len(part[2:]))
        if not is_narrow or (part[0], *part[2:]) != (whole[0], *whole[2:]):
            return None
        return Pick(source, 0, Lookup(node.op, (narrow,), whole[:2], part[:2]))
    if len(shape) > 1:
        return None
    stated = None if shape else elements(indices)
    rows: Range | Lookup | None = index_of(stated[0], whole[axis]) if stated else None
    return Pick(source, axis, rows or Lookup(node.op, (indices,), (whole[axis],), shape or (1,)))


def _slice(node: Node) -> Pick:
    ((axis, span),) = shapes.slice_spans(node).items()
    source, extent = node.operand(), node.shape()[axis]
    starts, stops = (elements(node.operand(index)) for index in (1, 2))
    if starts and stops and span.step == 1:
        is_open = isinstance(stops[0], int) and stops[0] >= shapes.ENDLESS
        if rows := range_of(starts[0], None if is_open else stops[0], extent):
            return Pick(source, axis, rows)
    arguments = node.operand(1), node.operand(2), span.step
    return Pick(source, axis, Lookup("slice", arguments, (extent,), (span.length,)))


def copies(node: Node) -> list[Place]:
    if node.result().contents is not None:
        return []
    result = known(node.result().shape)
    if node.op == "Concat":
        count = len(node.binding.operands) if len(set(node.binding.operands)) == 1 else 1
        found = [Place(node.axis(), count, inner=node.shape()[node.axis()])]
    elif node.op == "Tile":
        pairs = zip(known(elements(node.operand(1))), node.shape(), strict=True)
        found = [Place(axis, count, inner=size) for axis, (count, size) in enumerate(pairs)]
    else:
        known(elements(node.operand(-1)))
        source = node.shape() if node.op == "Expand" else ()
        source = (1,) * (len(result) - len(source)) + source
        found = [Place(axis, size) for axis, size in enumerate(result) if source[axis] == 1]
    return [place for place in found if place.rows not in (0, 1) and 0 not in result]
