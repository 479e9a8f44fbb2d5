"""The graphs that a policy is trained on. Each is IR text, so workers need no files or weights."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path

import numpy as np

from tensorcse.check.signature import load_feeds, require_shapes, signature_of
from tensorcse.dialects import dialect_by_name
from tensorcse.driver import capture
from tensorcse.driver.onnx.program import OnnxProgram, import_named
from tensorcse.errors import InputError
from tensorcse.ir.parser import parse
from tensorcse.ir.printer import to_text
from tensorcse.ir.sample import Sample
from tensorcse.ir.verify import MalformedError, verify
from tensorcse.onnx_files import reading
from tensorcse.plan.problem import Problem
from tensorcse.plan.runtime import Runtime
from tensorcse.support.files import Input, data_inputs
from tensorcse.targets.onnxruntime.lowering.runtime import OnnxRuntime
from tensorcse.targets.onnxruntime.problem import nominal_shapes
from tensorcse.targets.onnxruntime.running.measuring import can_measure

Shapes = Mapping[str, tuple[int, ...]]

_MAX_TEXT_BYTES = 256 << 20


@dataclass(frozen=True)
class Graph:
    name: str
    text: str

    def problem(self) -> Problem:
        with reading.naming(f"{self.name}:"):
            module = parse(self.text, dialect_by_name)
            try:
                verify(module)
            except MalformedError as error:
                raise InputError(str(error)) from error
        sample = Sample({})
        runtime: Runtime
        if module.dialect.name == "onnx":
            runtime = OnnxRuntime(module)
        else:
            runtime = import_module("tensorcse.driver.torch.planning").runtime_for_text(module)
        return Problem(module.main, runtime, sample)


def load(
    paths: Sequence[Path], shapes: Shapes, on_step: Callable[[str], object] = lambda _: None
) -> list[Graph]:
    """Files, or folders to search for .onnx and .ir files."""
    found: dict[Graph, None] = {}
    for name, path in (pair for root in paths for pair in _files(root)):
        on_step(f"reading {name}")
        found[Graph(name, _text(path) if _is_text(path) else _onnx_text(path, shapes))] = None
    return list(found)


def inputs(paths: Sequence[Path]) -> list[Input]:
    """All that `load` reads."""
    found = []
    for _, path in (pair for root in paths for pair in _files(root)):
        found.append(Input("in the corpus", path))
        if not _is_text(path):
            found += data_inputs(reading.read(path).data_files)
            found.append(Input(f"for the sample of {path.name}", _sample(path)))
    return found


def _is_text(path: Path) -> bool:
    return path.suffix.lower() == capture.SUFFIX


def _sample(model: Path) -> Path:
    return model.with_suffix(".npz")


def _files(root: Path) -> Iterator[tuple[str, Path]]:
    if not root.is_dir():
        yield root.name, root
        return
    names = (path.relative_to(root) for path in sorted(root.rglob("*")) if path.is_file())
    visible = (name for name in names if not any(part.startswith(".") for part in name.parts))
    chosen = [name for name in visible if name.suffix.lower() in (".onnx", capture.SUFFIX)]
    if not chosen:
        raise InputError(f"{root}: there is no .onnx or {capture.SUFFIX} file in this folder")
    yield from ((name.as_posix(), root / name) for name in chosen)


def _text(path: Path) -> str:
    try:
        if path.stat().st_size > _MAX_TEXT_BYTES:
            raise InputError(f"{path}: a captured graph is at most {_MAX_TEXT_BYTES >> 20} MiB")
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not a captured graph, since it is not text") from error


def _onnx_text(path: Path, given: Shapes) -> str:
    """At the sizes of the .npz file beside it, else at those given, else at a guess."""
    model = reading.read(path)
    module, signature = import_named(model, path), signature_of(model.proto)
    sample = _sample(path)
    feeds = load_feeds(signature, sample) if sample.exists() else None
    if feeds is None:
        only = {"", *signature} if len(signature) == 1 else signature
        shapes = require_shapes(signature, {k: v for k, v in given.items() if k in only})
    else:
        shapes = {name: np.shape(value) for name, value in feeds.items()}
    problem = OnnxProgram(module).problem(
        nominal_shapes(module) | shapes, feeds if can_measure() else None
    )
    return to_text(replace(module, main=problem.function), at=problem.sample.size)
