"""The `torch.compile` backends "tensorcse" and "tensorcse_eager"."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from tensorcse.errors import InputError
from tensorcse.exporters.fx import export_in_place
from tensorcse.importers.fx import Runtime, import_graph
from tensorcse.pipeline import optimize_module
from tensorcse.report import Report
from tensorcse.runtimes import eager, inductor


def inductor_backend(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Remove repeated work, then compile with Inductor.

    `options` are Inductor's own, "mode", and "report", a function that gets each graph's Report.
    """
    rest = dict(options or {})
    optimizer = _Optimizer("inductor", rest.pop("report", None))
    mode = rest.pop("mode", mode)
    compiled = inductor.compile_graph(
        module, inputs, optimizer.rewrite, mode, rest, always_rewrite=optimizer.is_watched
    )
    optimizer.deliver_reports()
    return compiled


# `torch.compiler.reset` looks for it.
inductor_backend.reset = inductor.release_cuda_graphs  # type: ignore[attr-defined]


def eager_backend(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Remove repeated work, and run what is left on PyTorch's own kernels."""
    rest = dict(options or {})
    optimizer = _Optimizer("eager", rest.pop("report", None))
    if unknown := [*rest, *(["mode"] if mode else [])]:
        raise InputError(f"tensorcse_eager has no option {unknown[0]!r}; it takes only 'report'")
    compiled = eager.compile_graph(module, inputs, optimizer.rewrite)
    optimizer.deliver_reports()
    return compiled


class _Optimizer:
    """Holds reports back until compiling has succeeded, since Dynamo may abandon an attempt."""

    def __init__(self, runtime: Runtime, on_report: Callable[[Report], object] | None) -> None:
        if on_report is not None and not callable(on_report):
            raise InputError(f"the option 'report' must be a function, not {on_report!r}")
        self._runtime: Runtime = runtime
        self._on_report = on_report
        self._reports: list[Report] = []

    @property
    def is_watched(self) -> bool:
        return self._on_report is not None

    def rewrite(self, graph: fx.GraphModule) -> None:
        module = import_graph(graph, self._runtime)
        self._reports.append(optimize_module(module))
        export_in_place(module)

    def deliver_reports(self) -> None:
        while self._on_report is not None and self._reports:
            self._on_report(self._reports.pop(0))
