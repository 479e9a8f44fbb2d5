"""Optimizing an ONNX model from end to end. The command line and the Python API share this."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from onnx import ModelProto

from tensorcse.driver.onnx.job import MemoryJob
from tensorcse.driver.pipeline import count_operators, optimize_module
from tensorcse.driver.run_files import PLAN, policy_inputs, profile_inputs
from tensorcse.errors import InputError
from tensorcse.importers.onnx import import_onnx
from tensorcse.ir.program import Module
from tensorcse.onnx_files import reading, writing
from tensorcse.onnx_files.model import OnnxModel
from tensorcse.plan.budget import Budget
from tensorcse.report import Report
from tensorcse.support.files import Input, Output, data_inputs, require_outputs
from tensorcse.support.staging import staging
from tensorcse.support.text import show_bytes

if TYPE_CHECKING:
    from tensorcse.api import Inputs, InputShapes
    from tensorcse.report.explanation import Explanation

OnStep = Callable[[str], object]
"""Told what is being done now, in a few words."""


@dataclass(frozen=True)
class Options:
    """See `tensorcse.optimize`. `page` is where the caller will write the HTML report."""

    check: bool = False
    inputs: Inputs | None = None
    input_shapes: InputShapes = field(default_factory=dict)
    budget: Budget | None = None
    plan: Path | None = None
    save_plan: Path | None = None
    policy: str | PathLike[str] | None = None
    predict_only: bool = False
    details: bool = False
    original_fits: bool = True
    page: Path | None = None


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
    require_files(original, path, output, options)
    module = import_named(original, path)
    memory = MemoryJob(module, original, path, output, options, on_step)

    on_step("optimizing")
    if memory.keeps_existing_plan():
        counts = count_operators(module)
        report, result = Report(counts, counts), original
    else:
        details = memory.details if options.details else None
        report = memory.amended(optimize_module(module, memory.plan, memory.merging(), details))
        with _naming(path):
            result = memory.result()
    report.notes += memory.notes
    if path is not None:
        report.bytes_before = sum(file.stat().st_size for file in (path, *original.data_files))

    with staging(options.save_plan, ()) if options.save_plan else nullcontext() as plan_file:
        if plan_file is not None:
            plan_file.write_model([memory.chosen.to_json().encode()])
        if output is None:
            report.checked = memory.check(result, None)
            return writing.to_proto(result), report
        with writing.staged(
            result, output, lambda n: on_step(f"writing {show_bytes(n)}")
        ) as written:
            report.checked = memory.check(result, written.path)
    report.bytes_after, report.data_file = written.nbytes, written.data_name
    return output, report


def explain_onnx(path: Path, options: Options, on_step: OnStep = lambda _: None) -> Explanation:
    on_step("reading")
    require_files(model := reading.read(path), path, None, options)
    module = import_named(model, path)
    memory = MemoryJob(module, model, path, None, options, on_step)
    if memory.keeps_existing_plan():
        raise InputError(f"{path}: carries a memory plan; explain its original, with --plan")
    on_step("optimizing")
    report = memory.amended(optimize_module(module, memory.plan, memory.merging(), memory.details))
    report.notes += memory.notes
    return memory.explanation(report)


def require_files(
    model: OnnxModel, path: Path | None, output: Path | None, options: Options
) -> None:
    """A model may be optimized in place, and a replayed plan may be saved where it came from."""
    source = Input("the input model", path)
    sample = Path(options.inputs) if isinstance(options.inputs, str | PathLike) else None
    inputs = [source, Input("the sample of inputs", sample), Input(PLAN, options.plan)]
    inputs += [*data_inputs(model.data_files), *policy_inputs(options.policy), *profile_inputs()]
    outputs = [
        Output("the optimized model", output, updates=source.role, has_data=True),
        Output("the saved plan", options.save_plan, updates=PLAN),
        Output("the report", options.page),
    ]
    require_outputs(outputs, inputs)
    if options.page is not None:
        from tensorcse.report import page

        page.require(options.page)


def import_named(model: OnnxModel, path: Path | None) -> Module:
    """Import a model, and name its file in any error."""
    with _naming(path):
        return import_onnx(model)


def _naming(path: Path | None) -> AbstractContextManager[object]:
    return nullcontext() if path is None else reading.naming(f"{path}:")
