"""What makes one operator take different code paths, as words for the cost model."""

import math
from collections.abc import Iterator
from itertools import pairwise

from tensorcse.cost.kernels import LOOKUP
from tensorcse.ir.constants import Const
from tensorcse.ir.program import Binding
from tensorcse.ir.sample import Sample

_LOOKUPS = ("Gather", "GatherElements", "GatherND", "Shape", "Size", "Slice")
_ALONG_AN_AXIS = {"ArgMax", "CumSum", "Gather", "GatherElements", "LogSoftmax", "Softmax"}
_ALONG_AN_AXIS |= {f"Reduce{kind}" for kind in ("L2", "Max", "Mean", "Sum")}


def _axis(binding: Binding) -> object:
    """The last one that it names."""
    if binding.op == "CumSum" or binding.op.startswith("Reduce"):
        given = binding.operands[1] if len(binding.operands) > 1 else None
        return ((given and given.type.contents) or binding.attrs.get("axes") or [-1])[-1]
    return binding.attrs.get("axis", -1 if binding.op.endswith("Softmax") else 0)


def code_paths(binding: Binding, sample: Sample) -> Iterator[str]:
    op, attrs, operands = binding.op, binding.attrs, list(binding.uses())
    shapes = [sample.shape(atom) for atom in operands]
    second = operands[1] if len(operands) > 1 else None
    if op in _LOOKUPS:
        yield LOOKUP
    if op in _ALONG_AN_AXIS and shapes and isinstance(axis := _axis(binding), int):
        is_last = axis in (-1, len(shapes[0]) - 1)
        if is_last and op == "Gather":
            yield "single elements"
        elif not is_last and op != "Gather":
            yield "inner axis"
    if op in ("Gemm", "MatMul", "MatMulInteger") and second and len(shapes[1]) == 2:
        yield "packed" if isinstance(second, Const) else "one matrix"
    elif op.startswith("Conv") and second and len(shapes[1]) > 2:
        yield f"{len(shapes[1]) - 2}-d"
        traits = {
            "depthwise": shapes[1][1] == 1 and attrs.get("group", 1) != 1,
            "grouped": shapes[1][1] > 1 and attrs.get("group", 1) != 1,
            "few channels": shapes[1][1] < 8 and attrs.get("group", 1) == 1,
            "pointwise": math.prod(shapes[1][2:]) == 1,
            "strided": set(attrs.get("strides", ())) - {1},
            "dilated": set(attrs.get("dilations", ())) - {1},
        }
        yield from (word for word, holds in traits.items() if holds)
    elif op == "Transpose" and shapes and isinstance(order := attrs.get("perm"), tuple) and order:
        blocks = 1 + sum(b != a + 1 for a, b in pairwise(order))
        moved = blocks - (order[0] == 0) - (order[-1] == len(order) - 1)
        yield "swaps two blocks" if moved <= 2 else "shuffles"
        yield "keeps rows" if order[-1] == len(order) - 1 else "breaks rows"
    elif op == "Pow" and isinstance(second, Const) and second.type.shape in ((), (1,)):
        if second.readable and second.array().item() in (2, 3):
            yield "square or cube"
    elif op == "Resize":
        if attrs.get("mode", "nearest") != "nearest":
            yield "interpolates"
    elif op == "Where" and any(math.prod(shape) == 1 for shape in shapes[1:]):
        yield "one side constant"
