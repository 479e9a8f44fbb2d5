"""Ways to send a function through the optimizer and compare it with eager mode."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from tensorcse.driver.pipeline import count_operators
from tensorcse.exporters.fx import export_graph
from tensorcse.importers.fx import Runtime, import_graph
from tensorcse.ir.program import Module
from tensorcse.ir.verify import verify
from tensorcse.passes.simplify import simplify
from tensorcse.report import Report
from tests.support.torch_cases import _compare as compare

__all__ = ["Wrapped", "compare", "compiled", "count", "operators_left", "simplified", "traced"]

Function = Callable[..., Any]


class Wrapped(torch.nn.Module):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Any) -> Any:
        return self.function(*inputs)


def traced(function: Function, *inputs: torch.Tensor, mode: str = "fake") -> fx.GraphModule:
    """An ATen graph that keeps in-place operators, unlike those of `torch.compile`."""
    return make_fx(Wrapped(function), tracing_mode=mode)(*inputs)


def simplified(graph: fx.GraphModule, runtime: Runtime = "eager") -> Module:
    module = import_graph(graph, runtime)
    verify(module)
    simplify(module, after_pass=verify)
    return module


def operators_left(function: Function, *inputs: torch.Tensor, mode: str = "fake") -> dict[str, int]:
    """Counts of the simplified graph, which has been checked against eager mode."""
    module = simplified(traced(function, *inputs, mode=mode))
    counts = count_operators(module)
    compare(export_graph(module), function, *inputs)
    return counts


def count(operators: dict[str, int], name: str) -> int:
    """Over all overloads of an operator such as "mm"."""
    return sum(number for op, number in operators.items() if name in op.split(".")[1:2])


def compiled(
    function: Function, backend: str = "tensorcse_eager", **settings: Any
) -> tuple[Function, list[Report]]:
    reports: list[Report] = []
    options = {"report": reports.append, **settings.pop("options", {})}
    return torch.compile(function, backend=backend, options=options, **settings), reports
