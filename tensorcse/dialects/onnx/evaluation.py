"""Operators computed with NumPy: on constants to fold them, and on sizes to track contents.

Only operators whose result IEEE 754 or the standard fixes to the bit are here. A runtime's
`Log` or `MatMul` may round differently from NumPy's, so those are left to it.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from tensorcse.dialects.onnx import operators, shapes
from tensorcse.dialects.onnx.node import Node, Unproven, elements, known
from tensorcse.ir import sizes
from tensorcse.ir.constants import Array
from tensorcse.ir.program import Atom, Opaque
from tensorcse.ir.sizes import Size
from tensorcse.ir.types import MAX_CONTENTS, Shape, Type

Evaluator = Callable[[Node, Sequence[Any], tuple[int, ...]], Any]


def _slice(node: Node, x: Sequence[Array], _: object) -> Array:
    result = x[0]
    for axis, (start, length, step) in shapes.slice_spans(node).items():
        if not isinstance(start, int) or not isinstance(length, int):
            raise ValueError("unknown bounds")
        result = np.take(result, start + step * np.arange(length), axis)
    return result


def _fill(node: Node, _: object, shape: tuple[int, ...]) -> Array:
    value = node.attr("value")
    return np.full(shape, 0 if value is None else value.array().reshape(()))


_MOVES: dict[str, Evaluator] = {
    **dict.fromkeys((*operators.RESHAPES, "Identity"), lambda _, x, shape: x[0].reshape(shape)),
    "Concat": lambda node, x, _: np.concatenate(x, node.axis()),
    "Expand": lambda _, x, shape: np.broadcast_to(x[0], shape),
    "Gather": lambda node, x, _: np.take(x[0], x[1].astype(np.int64), node.axis()),
    "Slice": _slice,
    "Tile": lambda _, x, __: np.tile(x[0], x[1].astype(np.int64)),
    "Transpose": lambda node, x, _: x[0].transpose(shapes.permutation(node)),
    "Where": lambda _, x, __: np.where(x[0].astype(bool), x[1], x[2]),
}
_CONTROLLING_OPERAND = {"Gather": 1, "Tile": 1, "Where": 0}


def _divide(a: Array, b: Array) -> Any:
    if a.dtype.kind == "f":
        return a / b
    if not np.all(b > 0):
        raise ValueError("may trap")
    return (a - np.fmod(a, b)) // b


def _cast(node: Node, x: Sequence[Array], _: object) -> Array:
    source, target = x[0], np.dtype(known(node.result().dtype))
    if source.dtype.kind == "f" and target.kind in "iu":
        limits = np.iinfo(target)
        if not all(limits.min <= value <= limits.max for value in source.ravel().tolist()):
            raise ValueError("undefined out of range")
    if target == np.float16 and source.dtype != np.float32:
        raise ValueError("runtimes round twice")
    return source.astype(target)


def _range(_: Node, x: Sequence[Array], shape: tuple[int, ...]) -> Any:
    return x[0].reshape(()) + x[2].reshape(()) * np.arange(shape[0])


def _trilu(node: Node, x: Sequence[Array], _: object) -> Array:
    diagonal = int(x[1].item()) if node.has(1) else 0
    return np.triu(x[0], diagonal) if node.attr("upper") else np.tril(x[0], diagonal)


_UFUNCS: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Ceil": np.ceil,
    "Div": _divide,
    "Equal": np.equal,
    "Floor": np.floor,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Xor": np.logical_xor,
}
_ON_CONSTANTS: dict[str, Evaluator] = {
    **_MOVES,
    "Cast": _cast,
    "ConstantOfShape": _fill,
    "Range": _range,
    "Trilu": _trilu,
}


def evaluator(node: Node) -> Callable[[Sequence[Array | None]], Array] | None:
    if any(isinstance(value, Opaque) for value in node.binding.attrs.values()):
        return None  # each caller of its function gives the attribute
    shape = node.result().static_shape or ()
    if (evaluate := _ON_CONSTANTS.get(node.op)) is not None:
        return lambda arrays: evaluate(node, arrays, shape)
    # A runtime may keep a chain of float16 arithmetic in float32.
    if (ufunc := _UFUNCS.get(node.op)) is not None and node.dtype() != "float16":
        return lambda arrays: ufunc(*arrays)
    return None


def _less(node: Node, a: Size, b: Size) -> int:
    if node.at_most(a + 1, b):
        return 1
    if node.at_most(b, a):
        return 0
    raise Unproven


def _equal(node: Node, a: Size, b: Size) -> int:
    if a == b or node.at_most(a + 1, b) or node.at_most(b + 1, a):
        return int(a == b)
    raise Unproven


def _quotient(node: Node, a: Size, b: Size) -> Size:
    if not node.facts.positive(b):
        raise Unproven
    return sizes.floordiv(a, b) if node.facts.nonnegative(a) else sizes.truncdiv(a, b)


def _remainder(node: Node, a: Size, b: Size) -> Size:
    quotient = _quotient(node, a, b)
    return a - b * (quotient if node.attr("fmod") else sizes.floordiv(a, b))


def _least(node: Node, *values: Size) -> Size:
    return reduce(node.least, values)


def _greatest(node: Node, *values: Size) -> Size:
    largest = (a for a in values if all(node.at_most(b, a) for b in values))
    return next(largest, sizes.maximum(*values))


def _arithmetic(function: Callable[..., Size]) -> Callable[..., Size]:
    return lambda _, *values: function(*values)


_ON_SIZES: dict[str, Callable[..., Size]] = {
    "Add": _arithmetic(operator.add),
    "Sub": _arithmetic(operator.sub),
    "Mul": _arithmetic(operator.mul),
    "Neg": _arithmetic(operator.neg),
    "Div": _quotient,
    "Mod": _remainder,
    "Min": _least,
    "Max": _greatest,
    "Equal": _equal,
    "Less": _less,
    "Greater": lambda node, *pair: _less(node, *pair[::-1]),
    "LessOrEqual": lambda node, *pair: 1 - _less(node, *pair[::-1]),
    "GreaterOrEqual": lambda node, *pair: 1 - _less(node, *pair),
}
_LARGEST_COEFFICIENT = 1 << 24  # beyond it, arithmetic on a size might wrap around


def contents(node: Node, result: Type) -> Shape | None:
    """The elements of a short int64 or boolean result, in terms of sizes."""
    shape = result.static_shape
    if shape is None or math.prod(shape) > MAX_CONTENTS:
        return None
    if node.op == "ReduceProd" and math.prod(shape) == 1:
        values = [sizes.product(known(elements(node.operand())))]
    elif node.op == "Cast" and node.dtype() == result.dtype:
        return node.operand().type.contents
    elif node.op == "OneHot" and node.attr("axis") == -1:  # how `repeat_interleave` is exported
        (index,), (off, on) = known(node.ints("indices", 0)), known(elements(node.operand(2)))
        hot = range(shape[-1])[index]
        values = [on if position == hot else off for position in range(shape[-1])]
    elif node.op in _MOVES:
        moved = _MOVES[node.op](node, _object_arrays(node), shape)
        return tuple(np.asarray(moved, object).ravel().tolist())
    elif node.op in _ON_SIZES and node.dtype() == "int64":
        columns = (np.broadcast_to(x, shape).ravel() for x in _object_arrays(node))
        values = [_ON_SIZES[node.op](node, *args) for args in zip(*columns, strict=True)]
    else:
        return None
    return tuple(values) if all(map(_cannot_overflow, values)) else None


def _object_arrays(node: Node) -> list[Array]:
    operands = node.operands()
    if node.op == "Concat" and node.dtype() == "int64" and any(map(_holds_sizes, operands)):
        for index in range(len(operands)):
            node.as_sizes(index)
    if node.op not in _CONTROLLING_OPERAND and node.op not in _ON_SIZES and node.op != "Concat":
        operands = operands[:1]
    arrays = []
    for index, atom in enumerate(operands):
        values = known(elements(atom))
        if index == _CONTROLLING_OPERAND.get(node.op) and _holds_sizes(atom):
            raise Unproven
        array = np.empty(len(values), object)
        array[:] = values
        arrays.append(array.reshape(known(atom.type.static_shape)))
    return arrays


def _holds_sizes(atom: Atom) -> bool:
    return any(not isinstance(value, int) for value in atom.type.contents or ())


def _cannot_overflow(value: Size) -> bool:
    if isinstance(value, int):
        return -(1 << 63) <= value < 1 << 63
    return all(abs(coefficient) <= _LARGEST_COEFFICIENT for coefficient in value.terms.values())
