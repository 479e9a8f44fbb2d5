"""Just enough of protobuf's wire format to leave weights on disk and to stream them back."""

from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple

from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, TensorProto

from tensorcse.errors import InputError
from tensorcse.onnx_files.tensors import LARGE_BYTES, MAX_NODES, TOO_MANY_NODES

GRAPH = ModelProto.GRAPH_FIELD_NUMBER
INITIALIZER = GraphProto.INITIALIZER_FIELD_NUMBER
NODE = GraphProto.NODE_FIELD_NUMBER
RAW_DATA = TensorProto.RAW_DATA_FIELD_NUMBER

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_MAX_VARINT_BYTES = 10


class CutOffError(DecodeError):
    """A field claims more bytes than there are."""


class Span(NamedTuple):
    offset: int
    length: int


def header(number: int, length: int) -> bytes:
    """What precedes the `length` bytes of a nested message or a bytes field."""
    return _encode(number << 3 | _DELIMITED) + _encode(length)


def split_weights(file: BinaryIO, size: int) -> tuple[bytes, dict[int, Span]]:
    """A serialized model without the raw data of its main graph's large initializers.

    Also returns where that data lies in the file, by the index of its initializer.
    """
    weights: dict[int, Span] = {}
    index = -1

    def cut_raw_data(span: Span) -> bytes:
        weights[index] = span
        return b""

    def cut_initializer(span: Span) -> bytes:
        nonlocal index
        index += 1
        if span.length < LARGE_BYTES:
            return _read(file, span)
        return _rewrite(file, span, RAW_DATA, cut_raw_data)

    def cut_graph(span: Span) -> bytes:
        return _rewrite(file, span, INITIALIZER, cut_initializer)

    return _rewrite(file, Span(0, size), GRAPH, cut_graph), weights


def _rewrite(file: BinaryIO, message: Span, number: int, new: Callable[[Span], bytes]) -> bytes:
    """A message in which `new` gives the contents of each field with this number."""
    pieces = []
    done = message.offset
    for start, contents in _find(file, message, number):
        replacement = new(contents)
        pieces += [_read(file, Span(done, start - done)), header(number, len(replacement))]
        pieces.append(replacement)
        done = sum(contents)
    return b"".join([*pieces, _read(file, Span(done, sum(message) - done))])


def _find(file: BinaryIO, message: Span, number: int) -> Iterator[tuple[int, Span]]:
    """The start and the contents of each length-delimited field with this number."""
    start, end, nodes = message.offset, sum(message), 0
    while start < end:
        file.seek(start)
        head = file.read(2 * _MAX_VARINT_BYTES)
        tag, used = _decode(head, 0)
        kind = tag & 7
        if kind == _DELIMITED:
            length, used = _decode(head, used)
        elif kind == _VARINT:
            length, used = 0, _decode(head, used)[1]
        elif kind in _FIXED_BYTES:
            length = _FIXED_BYTES[kind]
        else:
            raise DecodeError
        if tag >> 3 == 0:
            raise DecodeError
        if start + used + length > end:
            raise CutOffError
        nodes += number == INITIALIZER and tag == NODE << 3 | _DELIMITED
        if nodes > MAX_NODES:  # before protobuf spends memory on them
            raise InputError(TOO_MANY_NODES)
        if tag == number << 3 | _DELIMITED:
            yield start, Span(start + used, length)
        start += used + length


def _read(file: BinaryIO, span: Span) -> bytes:
    file.seek(span.offset)
    return file.read(span.length)


def _decode(data: bytes, position: int) -> tuple[int, int]:
    value = shift = 0
    for byte in data[position : position + _MAX_VARINT_BYTES]:
        value |= (byte & 0x7F) << shift
        position += 1
        if byte < 0x80:
            return value, position
        shift += 7
    raise CutOffError


def _encode(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
