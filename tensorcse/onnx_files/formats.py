"""ONNX's text formats, which a file's extension selects."""

import warnings
from pathlib import Path

from google.protobuf import json_format, text_format
from onnx import ModelProto, parser
from onnx.serialization import registry

from tensorcse.errors import InputError
from tensorcse.support.text import one_line

_PARSE_ERRORS = (json_format.Error, text_format.Error, parser.ParseError, ValueError, RuntimeError)


def text_format_of(path: Path) -> str | None:
    """None for the binary format, which every unknown extension means."""
    name = registry.get_format_from_file_extension(path.suffix.lower())
    return None if name == "protobuf" else name


def parse_text(data: bytes, name: str) -> ModelProto:
    try:
        # Editors and shells on Windows add a byte order mark, and some write UTF-16.
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        with warnings.catch_warnings(action="ignore"):  # that onnxtxt is experimental
            return registry.get(name).deserialize_proto(text, ModelProto())
    except _PARSE_ERRORS as error:
        raise InputError(f"is not an ONNX model in the {name} format: {one_line(error)}") from error


def to_text(proto: ModelProto, name: str) -> bytes:
    return bytes(registry.get(name).serialize_proto(proto))
