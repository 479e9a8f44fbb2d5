"""The `torch.compile` backends "tensorcse" and "tensorcse_eager"."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import fx

from tensorcse.dialects.aten.two_passes import UnsplittableError
from tensorcse.errors import InputError
from tensorcse.exporters.fx import export_in_place
from tensorcse.importers.fx import Runtime, import_graph
from tensorcse.report import Report
from tensorcse.runtimes import eager, inductor, inductor_steering, partitioning
from tensorcse.runtimes.eager_memory import EagerRuntime
from tensorcse.runtimes.inductor_memory import InductorRuntime
from tensorcse.runtimes.partitioning import Passes
from tensorcse.torch_planning import TorchPlanning

PLANNING_OPTIONS = ("memory_budget", "policy", "capture")


def inductor_backend(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Remove repeated work, then compile with Inductor.

    `options` are Inductor's own, "mode", "memory_budget", "policy", "capture", and "report", a
    function that gets each graph's Report or the path of an HTML page.
    """
    rest = dict(options or {})
    optimizer = _Optimizer("inductor", rest, module)
    mode = rest.pop("mode", mode)
    key = optimizer.planning.identity()
    if optimizer.planning.budget is not None:
        rest = inductor_steering.OPTIONS | rest
        key = key, inductor.sizes_at_hand(inputs), optimizer.is_part
    # A hit in the cache would skip a warning, so a graph that has had one is planned again.
    mark = inductor.mark_of(module, key)
    compiled = inductor.compile_graph(
        module,
        inputs,
        optimizer.rewrite,
        mode,
        rest,
        key=key,
        always_rewrite=optimizer.is_watched or mark.exists(),
        partition=optimizer.partition,
    )
    if optimizer.planning.warnings:
        mark.touch()
    optimizer.deliver()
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
    optimizer = _Optimizer("eager", rest, module)
    if unknown := [*rest, *(["mode"] if mode else [])]:
        raise InputError(
            f"tensorcse_eager has no option {unknown[0]!r}; "
            "it takes 'memory_budget', 'policy', 'capture' and 'report'"
        )
    compiled = eager.compile_graph(module, inputs, optimizer.rewrite, optimizer.partition)
    optimizer.deliver()
    return compiled


@functools.cache
def _page_writer(path: Path) -> Callable[[Report], None]:
    """A page shows every graph that this process has compiled for it."""
    from tensorcse.report import page

    page.require(path)
    reports: list[Report] = []

    def add(report: Report) -> None:
        reports.append(report)
        page.save(path, "torch.compile", reports)

    return add


class _Optimizer:
    """Holds back what it has to say until compiling has succeeded: Dynamo may abandon an attempt.

    It takes its own options out of `options`.
    """

    def __init__(self, runtime: Runtime, options: dict[str, Any], graph: fx.GraphModule) -> None:
        report = options.pop("report", None)
        if not (report is None or callable(report) or isinstance(report, str | os.PathLike)):
            raise InputError(f"the option 'report' must be a function or a file, not {report!r}")
        self._on_report = (
            _page_writer(Path(report).absolute())
            if isinstance(report, str | os.PathLike)
            else report
        )
        self._runtime: Runtime = runtime
        steered = options.get("memory_budget") is not None
        inductor_model = inductor_steering.SteeredRuntime if steered else InductorRuntime
        model = inductor_model if runtime == "inductor" else EagerRuntime
        self.planning = TorchPlanning(
            model, *(options.pop(name, None) for name in PLANNING_OPTIONS)
        )
        self.planning.detailed = report is not None
        self._reports: list[Report] = []
        self.partition = None if self.planning.budget is None else self._partition
        self.is_part = getattr(
            getattr(graph, "compile_subgraph_reason", None), "graph_break", False
        )

    @property
    def is_watched(self) -> bool:
        return any((self._on_report, self.planning.capture))

    def rewrite(self, graph: fx.GraphModule) -> None:
        if self._runtime == "inductor" and self.planning.budget is not None:
            inductor_steering.reshape_by_views(graph.graph)
        module = import_graph(graph, self._runtime)
        self._reports.append(self.planning.optimize(module, training=module.dialect.differentiated))
        export_in_place(module)
        if module.dialect.differentiated and self.partition is None:
            partitioning.save_reads_of_overwritten_inputs(graph.graph)

    def _partition(
        self, joint: fx.GraphModule, stock: Callable[[], Passes], outputs: int
    ) -> Passes:
        must_save = partitioning.marked_to_save(joint.graph)  # the user's, before any other
        partitioning.save_reads_of_overwritten_inputs(joint.graph)
        theirs, module = stock(), import_graph(joint, self._runtime)
        try:
            function = partitioning.two_passes(module, outputs, must_save, theirs[1].graph)
        except UnsplittableError as error:
            self.planning.warnings.append(f"the memory budget is not applied, since {error}")
            return theirs
        if self.is_part:
            self.planning.warnings.append(
                "a graph break leaves the memory budget unenforced: each graph meets it alone, but "
                "what they save for the backward pass adds up; fullgraph=True shows the break"
            )
        planned = self.planning.plan_training(module, function, self._reports[-1])
        return partitioning.split(module, planned, outputs)

    def deliver(self) -> None:
        self.planning.warn()
        while self._on_report is not None and self._reports:
            self._on_report(self._reports.pop(0))
