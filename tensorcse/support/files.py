"""The files of one run, and the rule that no output replaces another of them."""

import itertools
import os
import re
import sys
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from tensorcse.errors import InputError

_MAX_STEM_BYTES = 200  # leaves room for a suffix within the usual limit of 255


class Input(NamedTuple):
    """`role` names it in a message, as in "the plan"."""

    role: str
    path: Path | None


class Output(NamedTuple):
    """Attributes:

    updates: The role of the one input that it may replace.
    has_data: Whether it is a model, which may get a data file beside it.
    """

    role: str
    path: Path | None
    updates: str | None = None
    has_data: bool = False


def data_inputs(files: Iterable[Path]) -> list[Input]:
    return [Input("a model's external data", file) for file in files]


def require_outputs(outputs: list[Output], inputs: list[Input]) -> None:
    """Call this before the work begins: the outputs are apart, and each can be written."""
    require_apart(outputs, inputs)
    for output in outputs:
        if output.path is not None:
            _require_writable(output.path)


def require_apart(outputs: list[Output], inputs: list[Input]) -> None:
    """Raise InputError if an output is another of these files, by any name or link."""
    taken = [(file.role, _identity(file.path)) for file in inputs if file.path]
    models = [(file.role, file.path) for file in outputs if file.path and file.has_data]
    for role, path, updates, _ in outputs:
        if path is None:
            continue
        identity = _identity(path)
        clashes = [other for other, same in taken if same == identity and other != updates]
        clashes += [f"for the data of {other}" for other, model in models if _is_data(path, model)]
        if clashes:
            raise InputError(f"{path}: {role} needs a file of its own; this one is {clashes[0]}")
        taken.append((f"for {role}", identity))


def data_names(model: Path) -> Iterator[str]:
    """Those that its data file may get, the preferred one first."""
    numbers = itertools.chain([""], map(str, itertools.count(1)))
    return (_data_name(model.name, number) for number in numbers)


@contextmanager
def reporting(path: Path) -> Iterator[None]:
    """A failure to write becomes an InputError that names `path`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}") from error


def _require_writable(path: Path) -> None:
    with reporting(path):
        if not path.parent.is_dir():
            raise InputError(f"{path}: cannot be written: its folder does not exist")
        if not os.access(path.parent, os.W_OK):
            raise InputError(f"{path}: cannot be written: its folder is read-only")
        if path.exists() and not path.is_file():
            kind = "a folder" if path.is_dir() else "not a regular file"
            raise InputError(f"{path}: cannot be written: it is {kind}")


def _identity(path: Path) -> Hashable:
    """A file that does not exist yet is known by its folder and its name."""
    real = Path(os.path.realpath(path))
    try:
        status = real.stat()
    except OSError:
        return _folded(real.name), real.name and _identity(real.parent)
    return status.st_dev, status.st_ino or real  # some file systems number no files


def _is_data(path: Path, model: Path) -> bool:
    number = path.stem.rpartition(".")[2]
    names = {_folded(_data_name(model.name, n)) for n in ("", number) if not n or n.isdecimal()}
    return _folded(path.name) in names and _identity(path.parent) == _identity(model.parent)


def _data_name(model_name: str, number: str) -> str:
    # A location must be valid UTF-8, and onnx refuses one that has two dots in a row.
    stem = model_name.encode(errors="ignore")[:_MAX_STEM_BYTES].decode(errors="ignore")
    return re.sub(r"\.{2,}", ".", f"{stem}.{number}.data")


def _folded(name: str) -> str:
    """Their file systems ignore letter case."""
    return name.casefold() if sys.platform in ("darwin", "win32") else name
