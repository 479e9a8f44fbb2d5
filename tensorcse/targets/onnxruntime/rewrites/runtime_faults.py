"""Equal spellings that keep ONNX Runtime's own, unsound rewrites from firing on our output.

Simplifying can expose a pattern to them that the original hid.
"""

from tensorcse.dialects.onnx import forms
from tensorcse.dialects.onnx.forms import integers
from tensorcse.dialects.onnx.node import Node, elements, known
from tensorcse.ir.constants import Const
from tensorcse.ir.dialect import Emitter
from tensorcse.ir.forms import Slice
from tensorcse.ir.program import Atom


def empty_before_expanding(node: Node, out: Emitter) -> Atom | None:
    """ONNX Runtime takes an Expand from one to a constant zero for a no-op, and drops it."""
    if isinstance(node.operand(1), Const):
        before = node.shape()
        for axis, size in enumerate(reversed(known(node.result().shape)[-len(before) :]), 1):
            if size == 0 and before[-axis] != 0:
                empty = forms.build(
                    Slice(node.operand(), len(before) - axis, 0, 0), out, node.opset
                )
                return out.emit("Expand", [empty, node.operand(1)])
    return None


def size_without_unsqueezing(node: Node, out: Emitter) -> Atom | None:
    """In a Reshape target, it matches Unsqueeze(Gather(Shape)) to an axis by the sizes' names."""
    gather = known(out.producer(node.operand()))
    if gather.op != "Gather" or node.shape() != () or node.result().shape != (1,):
        return None
    vector, index = gather.operands
    if known(out.producer(vector)).op != "Shape" or not isinstance(index, Const):
        return None
    return out.emit("Gather", [vector, integers([int(index.array())])])


def stated_in_place_of_copied(node: Node, out: Emitter) -> Atom | None:
    """It turns the one computed size of a target into -1, which fails beside a copied zero."""
    concat = known(out.producer(node.operand(1)))
    target, parts = known(elements(node.operand(1))), list(concat.uses())
    computed = [part for part in parts if not isinstance(part, Const)]
    if concat.op != "Concat" or node.attr("allowzero") or -1 in target or 0 not in target:
        return None
    axis = target.index(0)
    if len(computed) != 1 or computed[0].type.shape != (1,) or node.shape()[axis] == 0:
        return None
    entries = [integers([size]) if isinstance(size, int) else computed[0] for size in target]
    stated = out.emit("Gather", [out.emit("Shape", [node.operand()]), integers([axis])])
    vector = out.emit("Concat", [*entries[:axis], stated, *entries[axis + 1 :]], {"axis": 0})
    return out.emit("Reshape", [node.operand(), vector])
