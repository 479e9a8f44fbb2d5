"""The axes that an operator sums over, so that it can run on pieces whose results are added."""

from collections.abc import Iterator

from tensorcse.dialects.aten import tables
from tensorcse.dialects.aten.axes import SCALED_MULTIPLE, Call, has_plain_scales, may_split_groups
from tensorcse.dialects.aten.operators import Schema
from tensorcse.ir.axes import Follow, Sum
from tensorcse.ir.program import Binding, Slot


def sums(binding: Binding, schema: Schema) -> Iterator[Sum]:
    if not binding.defines() or any(atom.type.shape is None for atom in binding.uses()):
        return
    call = Call(binding, schema)

    def along(axes: dict[str, int], *summed: int, axis: int = 0) -> Sum:
        found = {slot: Follow(own) for name, own in axes.items() for slot in call.slots(name)}
        return Sum([found.get(i) for i in range(len(binding.operands))], summed, axis)

    def over_depth(left: Follow) -> Sum:
        others = [None] * (len(binding.operands) - 2)
        return Sum([left, left._replace(axis=0), *others], (0,), 0)

    rank = len(call.source)
    match schema.name:
        case "aten.mm" | "aten.bmm":
            yield along({"self": rank - 1, "mat2": rank - 2}, 0)
        case name if name in tables.SCALED_MATMULS and _is_linear(call):
            yield over_depth(Follow(1, multiple=SCALED_MULTIPLE))
        case "aten._grouped_mm" if rank == len(call.shape(Slot(1))) == 2:
            may_split = may_split_groups(call, 0, 1) and may_split_groups(call, 1, 0)
            if may_split and not call.slots("bias"):
                yield over_depth(Follow(1, unbroken=True))
        case "aten.sum" if (
            call.numbers("dim") is not None and binding.defines()[0].type.dtype != "bool"
        ):
            yield from (along({"self": axis}, 0) for axis in call.axes(rank) or range(rank))
        case "aten.convolution_backward":
            yield along({"grad_output": 0, "input": 0}, 1, 2)
        case "aten.native_layer_norm_backward" | "aten._fused_rms_norm_backward":
            for axis in range(rank - len(call.arguments["normalized_shape"])):
                rows = dict.fromkeys(("grad_out", "input", "mean", "rstd"), axis)
                yield along(rows, 1, 2, axis=axis)


def _is_linear(scaled: Call) -> bool:
    """A bias would be added for each piece, and float8 would clip each part of the sum."""
    is_wide = "float8" not in str(scaled.binding.defines()[0].type.dtype)
    return is_wide and has_plain_scales(scaled) and not scaled.slots("bias", "scale_result")
