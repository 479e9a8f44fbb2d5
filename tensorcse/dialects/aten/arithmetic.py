"""How many floating-point operations a call performs, where those set its time."""

import math
from collections.abc import Callable

from tensorcse.dialects.aten import calls, tables
from tensorcse.dialects.aten.operators import Schema
from tensorcse.ir.program import Atom, Binding

_PER_ELEMENT = {"aten._fused_rms_norm": 4.0, "aten._fused_rms_norm_backward": 9.0}
_LEFT_FACTOR_FIRST = (
    tables.SCALED_MATMULS | tables.GROUPED_MATMULS | tables.PACKED_MATMULS | {"aten._int_mm"}
)


def flops(binding: Binding, schema: Schema, shape: Callable[[Atom], tuple[int, ...]]) -> float:
    name = schema.name
    if name in _PER_ELEMENT:
        return _PER_ELEMENT[name] * math.prod(shape(next(binding.uses())))
    if name in _LEFT_FACTOR_FIRST:
        left, right, *_ = binding.uses()
        result = shape(binding.defines()[0])
        if len(shape(left)) == len(shape(right)) == 2:  # any groups share the depth between them
            result = result[-2:]
        per_byte = 2 if str(left.type.dtype).endswith("_x2") else 1
        return 2.0 * math.prod(result) * math.prod(shape(left)[-1:]) * per_byte
    if name in tables.ATTENTION_GRADIENTS or name == "aten.convolution_backward":
        gradient, _, other, *_ = map(shape, binding.uses())
        depth = math.prod(other[1:]) if "convolution" in name else 2.5 * math.prod(other[-2:-1])
        return 4.0 * math.prod(gradient) * depth
    if not (name in tables.MATMULS or name in tables.ATTENTION or name in tables.CONVOLUTIONS):
        return 0.0
    arguments = calls.with_defaults(binding, schema)

    def operand(argument: str) -> tuple[int, ...]:
        return shape(calls.atoms_in(binding, arguments[argument])[0])

    elements = math.prod(shape(binding.defines()[0]))
    if name in tables.MATMULS:
        return 2.0 * elements * math.prod(operand(tables.MATMULS[name][0])[-1:])
    if name in tables.ATTENTION:
        return 4.0 * elements * math.prod(operand("key")[-2:-1])
    if arguments.get("transposed"):
        elements = math.prod(operand("input"))
    return 2.0 * elements * math.prod(operand("weight")[1:])
