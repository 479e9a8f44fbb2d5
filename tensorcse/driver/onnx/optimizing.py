"""From an ONNX file to the result's. The command line and the Python API share this."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from onnx import ModelProto

from tensorcse.driver.onnx.job import Job
from tensorcse.driver.onnx.options import Options, require_files
from tensorcse.driver.trials import OnStep
from tensorcse.onnx_files import reading, writing
from tensorcse.report import Report
from tensorcse.support.staging import staging
from tensorcse.support.text import show_bytes

if TYPE_CHECKING:
    from tensorcse.report.explanation import Explanation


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
    job = Job(original, path, output, options, on_step)
    report, result = job.run(), job.result()
    if path is not None:
        report.bytes_before = sum(file.stat().st_size for file in (path, *original.data_files))

    with staging(options.save_plan, ()) if options.save_plan else nullcontext() as plan_file:
        if plan_file is not None:
            plan_file.write_model([job.chosen.to_json().encode()])
        if output is None:
            report.checked = job.check(result, None)
            return writing.to_proto(result), report
        with writing.staged(
            result, output, lambda n: on_step(f"writing {show_bytes(n)}")
        ) as written:
            report.checked = job.check(result, written.path)
    report.bytes_after, report.data_file = written.nbytes, written.data_name
    return output, report


def explain_onnx(path: Path, options: Options, on_step: OnStep = lambda _: None) -> Explanation:
    on_step("reading")
    require_files(model := reading.read(path), path, None, options)
    job = Job(model, path, None, replace(options, predict_only=True), on_step)
    return job.explanation(job.run())
