"""Between the protobuf messages for tensors, types and attributes, and the IR's values."""

from collections.abc import Callable
from typing import Any

from onnx import AttributeProto, TensorProto, TypeProto, numpy_helper

from tensorcse.ir.constants import Const, Data, in_memory
from tensorcse.ir.program import Opaque
from tensorcse.ir.sizes import Size
from tensorcse.ir.types import Type

_NUMPY_NAMES = {"float": "float32", "double": "float64"}
DTYPES: dict[int, str] = {
    code: _NUMPY_NAMES.get(name.lower(), name.lower())
    for name, code in TensorProto.DataType.items()
    if code
}
DTYPE_CODES = {name: code for code, name in DTYPES.items()}


def constant(tensor: TensorProto, data: Data | None = None) -> Const:
    """`data` holds the raw bytes, where the message does not."""
    inline = data is None
    if data is None:
        if tensor.data_type == TensorProto.STRING:
            raw = TensorProto(string_data=tensor.string_data).SerializeToString()
        elif tensor.HasField("raw_data"):
            raw = tensor.raw_data
        else:
            raw = numpy_helper.from_array(numpy_helper.to_array(tensor)).raw_data
        data = in_memory(raw)
    const = Const(Type(DTYPES.get(tensor.data_type), tuple(tensor.dims)), data, tensor.name, tensor)
    if inline and not tensor.HasField("raw_data"):  # a small integer takes one byte there
        const.stored_bytes = min(const.nbytes, tensor.ByteSize())
    return const


def write_constant(const: Const, tensor: TensorProto) -> None:
    """Fill `tensor` with a constant, bytes and all."""
    if const.origin is not None:
        tensor.CopyFrom(const.origin)
        if tensor.data_location != TensorProto.EXTERNAL:
            return
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")
    else:
        describe_constant(const, tensor)
    assert const.data is not None
    tensor.raw_data = b"".join(const.data.blocks())


def describe_constant(const: Const, tensor: TensorProto) -> None:
    tensor.data_type = DTYPE_CODES[const.type.dtype or ""]
    tensor.dims.extend(const.type.static_shape or ())


def attribute_value(
    attribute: AttributeProto, read: Callable[[TensorProto], Const] = constant
) -> Any:
    """References to a function's attributes, and kinds that no rule reads, stay opaque."""
    kind = attribute.type
    if not attribute.ref_attr_name:
        if kind == AttributeProto.INT:
            return attribute.i
        if kind == AttributeProto.INTS:
            return tuple(attribute.ints)
        if kind == AttributeProto.FLOAT:
            return attribute.f
        if kind == AttributeProto.STRING:
            return _text(attribute.s)
        if kind == AttributeProto.TENSOR:
            return read(attribute.t)
        if kind == AttributeProto.FLOATS and attribute.floats:
            return tuple(attribute.floats)
        if kind == AttributeProto.STRINGS and attribute.strings:
            return tuple(map(_text, attribute.strings))
        if kind == AttributeProto.TENSORS and attribute.tensors:
            return tuple(map(read, attribute.tensors))
        return Opaque(attribute.SerializeToString(deterministic=True).hex(), attribute)
    return Opaque(f"@{attribute.ref_attr_name}", attribute)


def write_attribute(
    name: str,
    value: Any,
    attribute: AttributeProto,
    write: Callable[[Const, TensorProto], None] = write_constant,
) -> None:
    first = value[0] if isinstance(value, tuple) and value else value
    many = isinstance(value, tuple)
    if isinstance(value, Opaque):
        attribute.CopyFrom(value.value)
    elif isinstance(first, Const):
        attribute.type = AttributeProto.TENSORS if many else AttributeProto.TENSOR
        for const in value if many else (value,):
            write(const, attribute.tensors.add() if many else attribute.t)
    elif many:
        field = (
            "strings"
            if isinstance(first, str)
            else "floats"
            if isinstance(first, float)
            else "ints"
        )
        attribute.type = getattr(AttributeProto, field.upper())
        getattr(attribute, field).extend(map(_bytes, value) if field == "strings" else value)
    elif isinstance(value, str):
        attribute.type, attribute.s = AttributeProto.STRING, _bytes(value)
    elif isinstance(value, float):
        attribute.type, attribute.f = AttributeProto.FLOAT, value
    else:
        attribute.type, attribute.i = AttributeProto.INT, value
    attribute.name = name


def read_type(proto: TypeProto, size: Callable[[int, str], Size]) -> Type:
    """`size` gets the axis and the name, if any, of each size that is no number."""
    if not proto.HasField("tensor_type"):
        return Type()
    tensor = proto.tensor_type
    shape = tuple(
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else size(i, dim.dim_param)
        for i, dim in enumerate(tensor.shape.dim)
    )
    return Type(DTYPES.get(tensor.elem_type), shape if tensor.HasField("shape") else None)


def write_type(type: Type, proto: TypeProto, name: Callable[[Size], str]) -> None:
    tensor = proto.tensor_type
    tensor.elem_type = DTYPE_CODES[type.dtype or ""]
    if type.shape is not None:
        tensor.shape.SetInParent()
        add = tensor.shape.dim.add
        for size in type.shape:
            if isinstance(size, int):
                add(dim_value=size)
            else:
                add(dim_param=name(size))


def _text(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")


def _bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")
