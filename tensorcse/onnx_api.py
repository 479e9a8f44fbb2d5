"""Optimizing an ONNX model from end to end. The command line and the Python API share this."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from onnx import ModelProto

from tensorcse.exporters.onnx import export_onnx
from tensorcse.importers.onnx import import_onnx
from tensorcse.ir.program import Module
from tensorcse.onnx_files import reading, writing
from tensorcse.onnx_files.model import OnnxModel
from tensorcse.onnx_files.staging import require_target
from tensorcse.pipeline import optimize_module
from tensorcse.report import Report
from tensorcse.report.text import show_bytes

if TYPE_CHECKING:
    from tensorcse.api import Inputs, InputShapes
    from tensorcse.check.checker import Checker

OnStep = Callable[[str], object]
"""Told what is being done now, in a few words."""


@dataclass(frozen=True)
class Options:
    """See `tensorcse.optimize`."""

    check: bool = False
    inputs: Inputs | None = None
    input_shapes: InputShapes = field(default_factory=dict)


def optimize_onnx(
    source: Path | ModelProto,
    output: Path | None,
    options: Options,
    on_step: OnStep = lambda _: None,
) -> tuple[Path | ModelProto, Report]:
    """Write the result to `output`, or return it as a protobuf if there is none."""
    on_step("reading")
    path = source if isinstance(source, Path) else None
    original = reading.read(source) if isinstance(source, Path) else reading.from_proto(source)
    if output is not None:
        require_target(output, original.data_files)
    checker = _prepare_check(original, path, options, on_step)
    module = import_named(original, path)

    on_step("optimizing")
    report = optimize_module(module)
    with _naming(path):
        result = export_onnx(module)
    if path is not None:
        report.bytes_before = sum(file.stat().st_size for file in (path, *original.data_files))

    if output is None:
        report.checked = checker.run(result, None) if checker else []
        return writing.to_proto(result), report
    with writing.staged(result, output, lambda n: on_step(f"writing {show_bytes(n)}")) as written:
        report.checked = checker.run(result, written.path) if checker else []
    report.bytes_after, report.data_file = written.nbytes, written.data_name
    return output, report


def import_named(model: OnnxModel, path: Path | None) -> Module:
    """Import a model, and name its file in any error."""
    with _naming(path):
        return import_onnx(model)


def _naming(path: Path | None) -> AbstractContextManager[object]:
    return nullcontext() if path is None else reading.naming(f"{path}:")


def _prepare_check(
    original: OnnxModel, path: Path | None, options: Options, on_step: OnStep
) -> Checker | None:
    """Refuses bad options before any long work. Imports only what they call for."""
    if options.input_shapes:
        from tensorcse.check.signature import require_shapes, signature_of

        require_shapes(signature_of(original.proto), options.input_shapes)
    if not options.check and options.inputs is None:
        return None
    from tensorcse.check.checker import Checker

    return Checker(original, path, options.inputs, options.input_shapes, on_step)
