"""Optimizing PyTorch programs ahead of time. Results share their weights with the original."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import fx
from torch.export import ExportedProgram

from tensorcse.errors import InputError
from tensorcse.exporters.fx import export_graph
from tensorcse.importers.fx import import_graph
from tensorcse.pipeline import optimize_module
from tensorcse.report import Report
from tensorcse.runtimes import exported


def optimize_exported(program: ExportedProgram) -> tuple[ExportedProgram, Report]:
    module = import_graph(program.graph_module, "export")
    report = optimize_module(module)
    return exported.with_graph(program, export_graph(module)), report


def optimize_graph_module(
    module: fx.GraphModule, example_inputs: Sequence[Any]
) -> tuple[fx.GraphModule, Report]:
    """Lower `module` to ATen by tracing it. The result rejects sizes that the trace rules out."""
    if not isinstance(example_inputs, tuple | list):
        kind = type(example_inputs).__name__
        raise InputError(f"example_inputs must be a tuple of the module's arguments, not a {kind}")
    try:
        program = exported.trace(module, example_inputs)
    except Exception as error:  # whatever the module itself raises on these inputs
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"cannot trace the module on the example inputs: {cause}") from error
    optimized, report = optimize_exported(program)
    return optimized.module(), report
