"""Result types: from our own rules, else from the operator's schema."""

import contextlib
from collections.abc import Sequence

import onnx

from tensorcse.dialects.onnx import evaluation, layers, protos, shapes
from tensorcse.dialects.onnx.node import NO_ANSWER, Node
from tensorcse.ir import sizes
from tensorcse.ir.constants import Const
from tensorcse.ir.program import Opaque
from tensorcse.ir.sizes import Size
from tensorcse.ir.types import Type, static

_LARGEST_ARGUMENT_BYTES = 1024
_NEW_SIZES_UNCERTAIN = frozenset({"AveragePool", "LpPool", "MaxPool", "Slice", "STFT"})
"""ONNX Runtime and the standard disagree on their edge cases, so only the rank is taken."""


def infer(node: Node, schema: onnx.defs.OpSchema | None) -> Sequence[Type]:
    try:
        types = list(shapes.RULES[node.op](node)) if node.op in shapes.RULES else None
    except NO_ANSWER:
        types = None
    if types is None:
        types = [] if schema is None else _from_schema(node, schema)
    if types and types[0].dtype in ("int64", "bool") and types[0].contents is None:
        with contextlib.suppress(*NO_ANSWER):
            types[0] = types[0]._replace(contents=evaluation.contents(node, types[0]))
    return [_possible(type) for type in types]


def _possible(type: Type) -> Type:
    """A size outside int64's range of counts means a failure, which is for the runtime to say."""
    for size in type.shape or ():
        numbers = [size] if isinstance(size, int) else map(abs, size.terms.values())
        if not all(0 <= number < 1 << 63 for number in numbers):
            return Type(type.dtype)
    return type


def join(a: Type, b: Type) -> Type:
    """What holds of a value that is one or the other."""
    dtype = a.dtype if a.dtype == b.dtype else None
    if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        return Type(dtype)
    shape = tuple(x if x == y else sizes.symbol() for x, y in zip(a.shape, b.shape, strict=True))
    return Type(dtype, shape, a.contents if a.contents == b.contents and static(shape) else None)


def _from_schema(node: Node, schema: onnx.defs.OpSchema) -> list[Type]:
    binding = node.binding
    if binding.bodies or any(isinstance(value, Opaque) for value in binding.attrs.values()):
        return []
    names: dict[Size, str] = {}
    proto = onnx.NodeProto(op_type=schema.name, domain=schema.domain)
    types: dict[str, onnx.TypeProto] = {}
    data: dict[str, onnx.TensorProto] = {}
    for index, atom in enumerate(binding.operands):
        name = "" if atom is None else f"x{index}"
        proto.input.append(name)
        if atom is None:
            continue
        if atom.type.dtype is None:
            return []
        types[name] = onnx.TypeProto()
        protos.write_type(atom.type, types[name], lambda s: names.setdefault(s, f"n{len(names)}"))
        if isinstance(atom, Const) and atom.readable and atom.nbytes <= _LARGEST_ARGUMENT_BYTES:
            protos.write_constant(atom, data.setdefault(name, onnx.TensorProto()))
    proto.output.extend(f"y{i}" if result else "" for i, result in enumerate(binding.results))
    for name, value in binding.attrs.items():
        protos.write_attribute(name, value, proto.attribute.add())
    opsets = [onnx.helper.make_opsetid("", node.opset)]
    try:
        inferred = onnx.shape_inference.infer_node_outputs(schema, proto, types, data, None, opsets)
    except (
        onnx.shape_inference.InferenceError,
        onnx.checker.ValidationError,
        RuntimeError,
        ValueError,
    ):
        return []
    named = {name: size for size, name in names.items()}
    results = [
        protos.read_type(
            inferred.get(y, onnx.TypeProto()), lambda _, n: named.get(n) or sizes.symbol()
        )
        for y in proto.output
    ]
    return [_without_doubtful_sizes(node, type) for type in results]


def _without_doubtful_sizes(node: Node, type: Type) -> Type:
    if type.shape is None:
        return type
    doubtful: Sequence[int] = ()
    if node.op in _NEW_SIZES_UNCERTAIN:
        doubtful = range(2 if node.op.endswith("Pool") else 0, len(type.shape))
    else:
        with contextlib.suppress(*NO_ANSWER):
            doubtful = layers.disputed_axes(node, type.shape)
    shape = (sizes.symbol() if axis in doubtful else size for axis, size in enumerate(type.shape))
    return type._replace(shape=tuple(shape))
