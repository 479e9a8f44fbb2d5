"""Models from files and from memory, with their weights left where they are."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any

from google.protobuf.message import DecodeError, Message
from onnx import ModelProto, TensorProto

from tensorcse.errors import InputError
from tensorcse.ir.constants import Computed, Data
from tensorcse.onnx_files import formats, wire
from tensorcse.onnx_files.model import OnnxModel
from tensorcse.onnx_files.sources import FileRange, Source
from tensorcse.onnx_files.tensors import LARGE_BYTES, all_tensors, raw_size

_IR_VERSION_TAG = b"\x08"  # the first byte of every model that protobuf wrote


def read(path: str | os.PathLike[str]) -> OnnxModel:
    """Raises InputError, naming the file, unless it is a model with all its data at hand."""
    path = Path(path)
    with naming(f"{path}:"):
        source = Source(path)
        proto, inline = _parse(source)
        _require_model(proto)
        model = OnnxModel(proto)
        files = _DataFiles(path)
        for tensor in all_tensors(proto):
            if tensor.data_location == TensorProto.EXTERNAL:
                _attach(model, tensor, files.locate(tensor))
            elif size := len(tensor.raw_data):
                _require_size(tensor, size)
        for index, span in inline.items():
            tensor = proto.graph.initializer[index]
            if span.length and tensor.data_location != TensorProto.EXTERNAL:
                _attach(model, tensor, FileRange(source, *span))
    model.data_files = list(dict.fromkeys(file.path for file in files.sources.values()))
    model.external = bool(model.data_files)
    return model


def from_proto(proto: ModelProto) -> OnnxModel:
    """A model that reads its weights from `proto`, and never changes it."""
    with naming("the ModelProto"):
        _require_model(proto)
    for tensor in all_tensors(proto):
        if tensor.data_location == TensorProto.EXTERNAL:
            raise InputError(
                f"the external data of tensor {tensor.name!r} is not loaded; "
                "pass the model's path, or call onnx.load_external_data_for_model first"
            )
        if size := len(tensor.raw_data):
            _require_size(tensor, size)
    model = OnnxModel(ModelProto(**_fields_except(proto, "graph")))
    graph = model.proto.graph
    graph.MergeFrom(type(graph)(**_fields_except(proto.graph, "initializer")))
    for tensor in proto.graph.initializer:
        size = raw_size(tensor) or 0
        if size >= LARGE_BYTES and tensor.raw_data:
            copy = graph.initializer.add(**_fields_except(tensor, "raw_data"))
            model.attach(copy, _raw_data_of(tensor, size))
        else:
            graph.initializer.append(tensor)
    return model


@contextmanager
def naming(subject: str) -> Iterator[None]:
    """Put `subject` before the message of an InputError."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{subject} {error}") from error.__cause__


def _parse(source: Source) -> tuple[ModelProto, dict[int, wire.Span]]:
    if source.size == 0:
        raise InputError("is empty")
    with source.open() as file:
        if name := formats.text_format_of(source.path):
            return formats.parse_text(file.read(), name), {}
        starts_well = file.read(1) == _IR_VERSION_TAG
        try:
            skeleton, weights = wire.split_weights(file, source.size)
            return ModelProto.FromString(skeleton), weights
        except DecodeError as error:
            if not starts_well:
                raise InputError("is not an ONNX model") from error
            fault = "cut off" if isinstance(error, wire.CutOffError) else "damaged"
            raise InputError(f"is {fault}, or is not an ONNX model") from error


def _require_model(proto: ModelProto) -> None:
    """Protobuf accepts other messages, and a file that ends between two fields."""
    if not proto.HasField("graph"):
        raise InputError("is not an ONNX model, or is cut off: it has no graph")
    if not proto.opset_import:
        raise InputError("is not an ONNX model, or is cut off: it imports no operator set")


def _require_size(tensor: TensorProto, size: int) -> None:
    if raw_size(tensor) not in (None, size):
        raise InputError(
            f"tensor {tensor.name!r} has {size:,} bytes, "
            f"but its type and shape call for {raw_size(tensor):,}"
        )


def _attach(model: OnnxModel, tensor: TensorProto, data: Data) -> None:
    _require_size(tensor, data.nbytes)
    tensor.ClearField("raw_data")
    if data.nbytes >= LARGE_BYTES:
        model.attach(tensor, data)
    else:
        model.embed(tensor, data)


def _raw_data_of(tensor: TensorProto, size: int) -> Data:
    return Computed(size, lambda: tensor.raw_data)


def _fields_except(message: Message, name: str) -> dict[str, Any]:
    return {field.name: value for field, value in message.ListFields() if field.name != name}


class _DataFiles:
    """The external data of one model."""

    def __init__(self, model_path: Path) -> None:
        self.sources: dict[str, Source] = {}
        self._model_path = model_path

    def locate(self, tensor: TensorProto) -> FileRange:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location")
        if not location or not isinstance(location, str) or "\0" in location:
            raise InputError(f"tensor {tensor.name!r} has external data but no valid location")
        with naming(f"external data {location!r}"):
            if location not in self.sources:
                self.sources[location] = Source(self._confined(location))
            source = self.sources[location]
            numbers = [entries.get(key) or "0" for key in ("offset", "length")]
            if not all(text.isascii() and text.isdigit() and len(text) < 20 for text in numbers):
                raise InputError(f"has an invalid offset or length for tensor {tensor.name!r}")
            offset, length = map(int, numbers)
            if not length:
                expected = raw_size(tensor)
                length = max(source.size - offset, 0) if expected is None else expected
            if offset + length > source.size:
                raise InputError(
                    f"is cut off: it has {source.size:,} bytes, "
                    f"and tensor {tensor.name!r} ends at {offset + length:,}"
                )
        return FileRange(source, offset, length)

    def _confined(self, location: str) -> Path:
        """A model must not copy an arbitrary file of the user's into the output."""
        path = self._model_path.parent / location
        # In a Hugging Face cache the model and its data are both links, into one store.
        homes = [_real(self._model_path.parent), _real(self._model_path).parent]
        climbs = Path(os.path.normpath(location)).parts[:1] == ("..",)
        absolute = PureWindowsPath(location).root
        if absolute or climbs or not any(_real(path).is_relative_to(home) for home in homes):
            raise InputError("points outside the model's folder")
        return path


def _real(path: Path) -> Path:
    """Unlike Path.resolve, this leaves a loop of links for opening the file to report."""
    return Path(os.path.realpath(path))
