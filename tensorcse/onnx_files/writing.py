"""Models to files and to memory. Weights pass through in blocks."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from onnx import ModelProto, TensorProto

from tensorcse.errors import InputError
from tensorcse.ir.constants import Data, in_memory
from tensorcse.onnx_files import formats, wire
from tensorcse.onnx_files.formats import text_format_of
from tensorcse.onnx_files.model import OnnxModel
from tensorcse.onnx_files.tensors import LARGE_BYTES, all_tensors, raw_size, stored_tensors
from tensorcse.support.staging import Stage, staging

MAX_INLINE_BYTES = 2**31 - 1 - 2**20
"""Protobuf's limit, less room for the headers that streaming adds."""

# Large tensors start on a page, so that they can be mapped. Padding stays below 2% of a file.
_PAGE_BYTES, _PAGED_FROM_BYTES, _ALIGNMENT = 4096, 1 << 18, 16
_MAX_INDEX_VECTOR_BYTES = 1 << 16

OnBytes = Callable[[int], object]
"""Told how much of the current file is written."""


@dataclass(frozen=True)
class Written:
    """A complete model at `path`. `nbytes` includes its data file, which lies beside it."""

    path: Path
    data_name: str | None
    nbytes: int


def write(model: OnnxModel, path: str | os.PathLike[str]) -> None:
    """Replace `path` with the model, or raise InputError and leave every file as it was."""
    with staged(model, Path(path)):
        pass


@contextmanager
def staged(model: OnnxModel, path: Path, on_bytes: OnBytes = lambda _: None) -> Iterator[Written]:
    """Write the model to a hidden folder, and move it to `path` if the block raises nothing."""
    with staging(path, model.data_files) as stage:
        copy = model.copy()
        inline_bytes = copy.proto.ByteSize() + sum(data.nbytes for _, data in _payloads(copy))
        if model.external or inline_bytes > MAX_INLINE_BYTES:
            _move_to_data_file(copy, stage, on_bytes)
        if name := formats.text_format_of(path):
            pieces: Iterable[bytes] = [formats.to_text(_embed_all(copy), name)]
        else:
            pieces = _serialize(copy, path)
        stage.write_model(_counted(pieces, on_bytes))
        yield Written(stage.model_path, stage.data_name, stage.nbytes)


def to_proto(model: OnnxModel) -> ModelProto:
    """A new protobuf that holds all its weights."""
    return _embed_all(model.copy())


def _payloads(model: OnnxModel) -> list[tuple[TensorProto, Data]]:
    pairs = ((tensor, model.payload(tensor)) for tensor in all_tensors(model.proto))
    return [(tensor, data) for tensor, data in pairs if data is not None]


def _embed_all(model: OnnxModel) -> ModelProto:
    for tensor, data in _payloads(model):
        model.embed(tensor, data)
    return model.proto


def _move_to_data_file(model: OnnxModel, stage: Stage, on_bytes: OnBytes) -> None:
    placed: list[tuple[TensorProto, int, int]] = []

    def pieces() -> Iterator[bytes]:
        end = 0
        for tensor in movable:
            data = model.payload(tensor) or in_memory(tensor.raw_data)
            padding = -end % (_PAGE_BYTES if data.nbytes >= _PAGED_FROM_BYTES else _ALIGNMENT)
            yield bytes(padding)
            yield from data.blocks()
            placed.append((tensor, end + padding, data.nbytes))
            end += padding + data.nbytes

    # onnx.load would not load the external data of a sparse tensor.
    dense = (stored for stored in stored_tensors(model.proto) if isinstance(stored, TensorProto))
    movable = [tensor for tensor in dense if _belongs_outside(tensor)]
    if not movable:
        return
    location = stage.write_data(_counted(pieces(), on_bytes))
    for tensor, offset, length in placed:
        tensor.ClearField("raw_data")
        del tensor.external_data[:]
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in {"location": location, "offset": offset, "length": length}.items():
            tensor.external_data.add(key=key, value=str(value))


def _belongs_outside(tensor: TensorProto) -> bool:
    if tensor.data_location != TensorProto.EXTERNAL and not tensor.HasField("raw_data"):
        return False
    # Shape inference must be able to read even a long operand, such as the sizes of a Split.
    indices = tensor.data_type == TensorProto.INT64 and len(tensor.dims) == 1
    return (raw_size(tensor) or 0) >= (_MAX_INDEX_VECTOR_BYTES if indices else LARGE_BYTES)


def _serialize(model: OnnxModel, path: Path) -> Iterator[bytes]:
    """Takes `model` apart. Fields may come in any order, so the weights go last."""
    graph = model.proto.graph
    initializers: list[Data] = []
    for tensor in graph.initializer:
        data = model.payload(tensor)
        if data is None:
            head, tail = tensor.SerializeToString(), []
        else:
            model.detach(tensor)
            head, tail = (
                tensor.SerializeToString() + wire.header(wire.RAW_DATA, data.nbytes),
                [data],
            )
        length = len(head) + sum(data.nbytes for data in tail)
        initializers += [in_memory(wire.header(wire.INITIALIZER, length) + head), *tail]
    graph.ClearField("initializer")
    _embed_all(model)
    parts = [in_memory(graph.SerializeToString()), *initializers]
    length = sum(part.nbytes for part in parts)
    model.proto.ClearField("graph")
    start = model.proto.SerializeToString() + wire.header(wire.GRAPH, length)
    if len(start) + length >= 2**31:
        raise InputError(f"{path}: the model passes protobuf's 2 GB limit even with external data")
    yield start
    for part in parts:
        yield from part.blocks()


def _counted(pieces: Iterable[bytes], on_bytes: OnBytes) -> Iterator[bytes]:
    total = 0
    for piece in pieces:
        yield piece
        total += len(piece)
        on_bytes(total)


@contextmanager
def runnable(model: OnnxModel, path: Path | None) -> Iterator[Path]:
    """The model's own file where ONNX Runtime can load that, or else a temporary one."""
    # It reads no text format, and needs a path in UTF-8.
    if path is not None and text_format_of(path) is None and str(path).isprintable():
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="tensorcse-") as folder:
        write(model, copy := Path(folder, "model.onnx"))
        yield copy
