"""`tensorcse.optimize`, one entry for every kind of model, and `tensorcse.tune`."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from tensorcse.errors import InputError
from tensorcse.plan.budget import Budget
from tensorcse.report import Report

if TYPE_CHECKING:
    from onnx import ModelProto
    from torch import Tensor
    from torch.export import ExportedProgram
    from torch.fx import GraphModule
    from torch.nn import Module

    from tensorcse.report.tuning import Tuning

type PathLike = str | os.PathLike[str]
type Inputs = PathLike | Mapping[str, Any]
type InputShapes = Mapping[str, Sequence[int]]


@overload
def optimize(
    model: PathLike | ModelProto,
    *,
    output: None = None,
    check: bool = False,
    inputs: Inputs | None = None,
    input_shapes: InputShapes | None = None,
    keep: str | Sequence[str] | None = None,
    memory_budget: str | int | None = None,
    policy: PathLike | None = None,
    plan: PathLike | None = None,
    save_plan: PathLike | None = None,
) -> tuple[ModelProto, Report]: ...
@overload
def optimize(
    model: PathLike | ModelProto,
    *,
    output: PathLike,
    check: bool = False,
    inputs: Inputs | None = None,
    input_shapes: InputShapes | None = None,
    keep: str | Sequence[str] | None = None,
    memory_budget: str | int | None = None,
    policy: PathLike | None = None,
    plan: PathLike | None = None,
    save_plan: PathLike | None = None,
) -> tuple[Path, Report]: ...
@overload
def optimize(
    model: ExportedProgram,
    *,
    memory_budget: str | int | None = None,
    policy: PathLike | None = None,
) -> tuple[ExportedProgram, Report]: ...
@overload
def optimize(
    model: GraphModule,
    example_inputs: Sequence[Any],
    *,
    memory_budget: str | int | None = None,
    policy: PathLike | None = None,
) -> tuple[GraphModule, Report]: ...
def optimize(
    model: Any,
    example_inputs: Sequence[Any] | None = None,
    *,
    output: PathLike | None = None,
    check: bool = False,
    inputs: Inputs | None = None,
    input_shapes: InputShapes | None = None,
    keep: str | Sequence[str] | None = None,
    memory_budget: str | int | None = None,
    policy: PathLike | None = None,
    plan: PathLike | None = None,
    save_plan: PathLike | None = None,
) -> tuple[Any, Report]:
    """Return a new model without the repeated work, and a report. `model` is left alone.

    Args:
        model: An ONNX path or ModelProto, an ExportedProgram, or a GraphModule.
        example_inputs: The positional arguments of one call. For a GraphModule only.
        output: Write the ONNX result here and return this path in place of a ModelProto.
            Weights then stay on disk, and the model may be larger than 2 GB.
        check: Compare the ONNX result with the original in ONNX Runtime, on invented inputs.
        inputs: Real inputs for the check, by name or as an .npz file. Implies `check`.
        input_shapes: The shapes to expect, by input name. Dynamic sizes stay dynamic.
        keep: The ONNX outputs that you read, or a slice such as "logits[:, -1:]". Others go.
        memory_budget: The working memory to stay within: "512MiB", "25%", "min", or bytes.
        policy: What chooses the plan: a name such as "heuristic", or a trained policy's file.
        plan: Replay the ONNX memory plan in this file.
        save_plan: Store the ONNX memory plan in this file.

    Raises:
        InputError: The model or an argument cannot be used.
        CheckError: The result did not match the original. Nothing was written.
        BudgetError: No plan for an ONNX model meets the budget. Nothing was written.
    """
    budget = None if memory_budget is None else Budget.parse(memory_budget)
    is_graph_module = _is_instance(model, "torch.fx", "GraphModule")
    if example_inputs is not None and not is_graph_module:
        raise InputError("example_inputs is for a GraphModule; ONNX takes output= and inputs=")

    if isinstance(model, str | os.PathLike) or _is_instance(model, "onnx", "ModelProto"):
        from tensorcse.driver.onnx.optimizing import optimize_onnx
        from tensorcse.driver.onnx.options import Options

        source = Path(model) if isinstance(model, str | os.PathLike) else model
        options = Options(
            check,
            inputs,
            input_shapes or {},
            budget,
            _path(plan),
            _path(save_plan),
            policy,
            keep=keep,
        )
        return optimize_onnx(source, _path(output), options)

    if not (is_graph_module or _is_instance(model, "torch.export", "ExportedProgram")):
        raise InputError(
            f"cannot optimize a {type(model).__name__}: pass an ONNX path or ModelProto, "
            "an ExportedProgram (from torch.export.export) or a GraphModule"
        )
    if check or any(
        option is not None for option in (output, inputs, input_shapes, keep, plan, save_plan)
    ):
        raise InputError(
            "output, check, inputs, input_shapes, keep and plans are for ONNX models only"
        )

    from tensorcse.driver.torch import ahead_of_time

    if not is_graph_module:
        return ahead_of_time.optimize_exported(model, memory_budget, policy)
    if example_inputs is None:
        raise InputError("a GraphModule needs example inputs: optimize(module, (x, y))")
    return ahead_of_time.optimize_graph_module(model, example_inputs, memory_budget, policy)


def tune(
    module: Module,
    example_inputs: Sequence[Any] | Mapping[str, Any],
    *,
    memory_budget: str | int | None = None,
    loss: Callable[[Any], Tensor] | None = None,
    backend: str = "tensorcse",
    options: Mapping[str, Any] | None = None,
    time_limit: float = 600,
    report: PathLike | None = None,
) -> Tuning:
    """Measure `module` under several budgets. Pass the result's `options` to `torch.compile`.

    The module's buffers and gradients, and the random state, are left as they were.

    Args:
        example_inputs: The arguments of one call, by position or by name.
        memory_budget: Choose the fastest plan that is measured to stay within it.
        loss: Makes a scalar of the module's output; a step is then a forward and a backward pass.
        backend: "tensorcse" or "tensorcse_eager".
        options: Further options of the backend, which every plan gets.
        time_limit: The seconds after which no optional plan is compiled.
        report: Write an HTML report here.

    Raises:
        BudgetError: No plan meets the budget.
    """
    budget = None if memory_budget is None else Budget.parse(memory_budget)
    if not _is_instance(module, "torch.nn", "Module"):
        raise InputError(
            f"tune takes a torch.nn.Module, not a {type(module).__name__}; "
            "for ONNX, run `tensorcse tune`"
        )
    if report is not None:
        from tensorcse.driver.run_files import policy_inputs
        from tensorcse.report import page

        page.require(Path(report), policy_inputs((options or {}).get("policy")))
    from tensorcse.driver.torch.tuning import tune_module
    from tensorcse.targets.torch.target import TorchTarget

    target = TorchTarget(module, example_inputs, loss, backend, options or {})
    tuning = tune_module(target, budget, time_limit)
    if report is not None:
        page.save(Path(report), type(module).__name__, [tuning])
    return tuning


def _path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path)


def _is_instance(value: object, module: str, name: str) -> bool:
    """Imports nothing: whoever holds an instance has imported its framework already."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
