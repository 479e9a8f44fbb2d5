"""Optimizing PyTorch programs ahead of time. Results share their weights with the original."""

from collections.abc import Sequence
from typing import Any

from torch import fx
from torch.export import ExportedProgram

from tensorcse.driver.torch.planning import TorchPlanning
from tensorcse.errors import InputError
from tensorcse.exporters.fx import export_graph
from tensorcse.report import Report
from tensorcse.targets.torch import exported
from tensorcse.targets.torch.eager.runtime import EagerRuntime


def optimize_exported(
    program: ExportedProgram, memory_budget: str | int | None = None, policy: object = None
) -> tuple[ExportedProgram, Report]:
    """A budget says that the program is for inference, even if its parameters need gradients."""
    planning = TorchPlanning(EagerRuntime, memory_budget, policy)
    module, report = planning.optimize(
        program.graph_module,
        "export",
        for_inference=planning.budget is not None,
    )
    planning.warn()
    return exported.with_graph(program, export_graph(module)), report


def optimize_graph_module(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    memory_budget: str | int | None = None,
    policy: object = None,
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
    optimized, report = optimize_exported(program, memory_budget, policy)
    return optimized.module(), report
