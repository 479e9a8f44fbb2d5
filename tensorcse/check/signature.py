"""The inputs that a model declares, and whether a user's shapes and arrays fit them."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from onnx import ModelProto, ValueInfoProto, helper

from tensorcse.check.npz import read_npz
from tensorcse.errors import InputError
from tensorcse.onnx_files.reading import naming
from tensorcse.support.text import listed, show_shape

Shapes = dict[str, tuple[int, ...]]
Feeds = dict[str, Any]

UNNAMED = "?"


@dataclass(frozen=True)
class Input:
    """A graph input, or the tensors within it if it is a sequence or an optional.

    Attributes:
        dtype: None for what is no tensor, such as a map.
        dims: Numbers and the names of dynamic sizes; None if even the rank is open.
        required: False if an initializer gives it a default, or if it is an optional.
    """

    name: str
    dtype: np.dtype[Any] | None
    dims: tuple[int | str, ...] | None
    sequence: bool
    required: bool


def signature_of(model: ModelProto) -> dict[str, Input]:
    defaults = {tensor.name for tensor in model.graph.initializer}
    defaults |= {tensor.values.name for tensor in model.graph.sparse_initializer}
    return {
        value.name: _describe(value, value.name in defaults)
        for value in model.graph.input
        # Before IR version 4, every weight had to be listed as an input.
        if model.ir_version >= 4 or value.name not in defaults
    }


def require_shapes(signature: Mapping[str, Input], shapes: Mapping[str, Sequence[int]]) -> Shapes:
    """The same shapes, validated. An empty name stands for the model's only input."""
    valid = {}
    required = [name for name, spec in signature.items() if spec.required]
    with naming("input shapes:"):
        for name, shape in shapes.items():
            if not name and len(required) != 1:
                raise InputError(f"name the input, as in name:1,3,224,224: {listed(required)}")
            spec = _find(signature, name or required[0])
            if not isinstance(shape, Iterable) or not all(
                isinstance(size, Integral) and int(size) >= 0 for size in shape
            ):
                raise InputError(f"{shape!r} is not a sequence of sizes, for {spec.name!r}")
            valid[spec.name] = tuple(map(int, shape))
            _require_fit(spec, valid[spec.name])
    return valid


def load_feeds(
    signature: Mapping[str, Input], inputs: str | os.PathLike[str] | Mapping[str, Any]
) -> Feeds:
    """A user's inputs, validated."""
    with naming("inputs:" if isinstance(inputs, Mapping) else f"{os.fspath(inputs)}:"):
        given = inputs if isinstance(inputs, Mapping) else read_npz(inputs)
        feeds = {name: _as_feed(_find(signature, name), value) for name, value in given.items()}
        if missing := [
            name for name, spec in signature.items() if spec.required and name not in feeds
        ]:
            raise InputError(f"has no array for the model's input {listed(missing)}")
    return feeds


def _describe(value: ValueInfoProto, has_default: bool) -> Input:
    type = value.type
    optional = type.HasField("optional_type")
    if optional:
        type = type.optional_type.elem_type
    sequence = type.HasField("sequence_type")
    tensor = (type.sequence_type.elem_type if sequence else type).tensor_type
    dtype = None
    if tensor.elem_type in helper.get_all_tensor_dtypes():
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    dims = tuple(
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else dim.dim_param or UNNAMED
        for dim in tensor.shape.dim
    )
    required = not (has_default or optional)
    return Input(value.name, dtype, dims if tensor.HasField("shape") else None, sequence, required)


def _find(signature: Mapping[str, Input], name: str) -> Input:
    if name not in signature:
        raise InputError(f"the model has no input {name!r}; its inputs are {listed(signature)}")
    return signature[name]


def _require_fit(spec: Input, shape: tuple[int, ...]) -> None:
    if spec.dims is not None and (
        len(shape) != len(spec.dims)
        or any(isinstance(dim, int) and dim != n for dim, n in zip(spec.dims, shape, strict=True))
    ):
        raise InputError(
            f"{spec.name!r} has shape {show_shape(shape)}, "
            f"but the model takes {show_shape(spec.dims)}"
        )


def _as_feed(spec: Input, value: Any) -> Any:
    if spec.dtype is None:
        return value
    if spec.sequence:
        if not np.iterable(value):
            raise InputError(f"{spec.name!r} is one value, but the model takes a sequence")
        return [_as_array(spec, item) for item in value]
    return _as_array(spec, value)


def _as_array(spec: Input, value: Any) -> Any:
    array = np.asarray(value)
    if array.dtype.kind in "SU":
        try:
            array = array.astype(str).astype(object)
        except ValueError as error:
            raise InputError(f"{spec.name!r} is not text: {error}") from error
    if array.dtype.newbyteorder("=") != spec.dtype:
        raise InputError(f"{spec.name!r} is {array.dtype}, but the model takes {spec.dtype}")
    _require_fit(spec, array.shape)
    return np.asarray(array, spec.dtype, order="C")
