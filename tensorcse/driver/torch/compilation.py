"""One call of a backend: from Dynamo's graph to the function that stands for it."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from tensorcse.dialects.aten import fake_values
from tensorcse.driver.run_files import policy_inputs
from tensorcse.driver.torch.planning import StockIsEnoughError, TorchPlanning
from tensorcse.driver.torch.ranges import MakeRuntime
from tensorcse.driver.torch.traffic import Sizes, Traffic
from tensorcse.driver.torch.watch import SEVERAL_GRAPHS, Promise, Watch
from tensorcse.errors import InputError
from tensorcse.importers.fx import Runtime, import_graph
from tensorcse.report import Report
from tensorcse.support.files import Input
from tensorcse.targets.torch import dynamo
from tensorcse.targets.torch.eager import compiler, untraced
from tensorcse.targets.torch.eager.runtime import EagerRuntime
from tensorcse.targets.torch.merged_rows import keep_rows_merged
from tensorcse.targets.torch.training import partitioning
from tensorcse.targets.torch.training.partitioning import Passes
from tensorcse.targets.torch.training.two_passes import UnsplittableError

Compiled = Callable[..., Any]


class Compilation:
    """Holds back what it has to say until it has succeeded: Dynamo may abandon an attempt."""

    runtime: Runtime

    def __init__(
        self, graph: fx.GraphModule, inputs: Sequence[Any], own: Mapping[str, Any]
    ) -> None:
        """`own` are the options that are not the runtime's."""
        report = own.get("report")
        if not (report is None or callable(report) or isinstance(report, str | os.PathLike)):
            raise InputError(f"the option 'report' must be a function or a file, not {report!r}")
        if isinstance(report, str | os.PathLike):
            report = _page_writer(Path(report).absolute(), *policy_inputs(own.get("policy")))
        self._on_report = report
        self._graph, self._inputs, self._own = graph, inputs, own
        self._planning = self._new_planning(own.get("memory_budget"))
        self._reports: list[Report] = []

    def _new_planning(self, budget: object) -> TorchPlanning:
        options = self._own.get("policy"), self._own.get("capture")
        planning = TorchPlanning(self._model(steered=budget is not None), budget, *options)
        planning.detailed = self._on_report is not None
        return planning

    def _model(self, *, steered: bool) -> MakeRuntime:
        raise NotImplementedError

    def _compile(self) -> tuple[Compiled, Promise]:
        raise NotImplementedError

    def compile(self) -> Compiled:
        planning = self._planning
        if planning.budget is None:
            return self._compile()[0]
        weights = (each for each in self._inputs if isinstance(each, torch.nn.Parameter))
        model = tuple(fake_values.hint(weight.numel()) for weight in weights)
        key = self.runtime, planning.budget, torch.is_grad_enabled(), model
        traffic = dynamo.frame_notes().setdefault(key, Traffic())
        axes = dynamo.input_sizes(self._graph, self._inputs)
        planning.sizes, planning.share = (sizes := Sizes(axes, traffic)), traffic.share
        compiled, promise = self._compile()
        for condition in planning.fit.guards if planning.fit else ():
            fake_values.guard(condition)
        sizes.note_compilation()
        traffic.add(axes, promise.allowed, sizes.now)
        if dynamo.is_last_compilation():
            planning.warnings.append(
                "Dynamo has reached its recompile_limit, so a call that no graph so far serves "
                "will run uncompiled, outside the memory budget"
            )
        if dynamo.ends_at_a_break(self._graph):
            promise.is_told = True
            planning.warnings.append(SEVERAL_GRAPHS)
        watch = Watch(compiled, self._inputs, axes, traffic, promise)
        dynamo.guard_flag(watch, "holds")
        return watch

    def deliver(self) -> None:
        self._planning.warn()
        while self._on_report is not None and self._reports:
            self._on_report(self._reports.pop(0))

    def _promise(self) -> Promise:
        """Of the plan that has just been made."""
        planning = self._planning
        if (fit := planning.fit) is not None:
            return Promise(fit.allowed, fit.used)
        if planning.budget is not None and not planning.warnings:
            planning.warnings.append(
                "the memory budget is not applied, since PyTorch skipped our hooks"
            )
        return Promise(None)

    def _rewrite(self, planning: TorchPlanning, graph: fx.GraphModule) -> None:
        if planning.sizes is not None and planning.sizes.now:
            keep_rows_merged(graph.graph)
        module, report = planning.rewrite(graph, self.runtime)
        self._reports.append(report)
        if module.dialect.differentiated and planning.budget is None:
            partitioning.save_reads_of_overwritten_inputs(graph.graph)

    def _partition(
        self, joint: fx.GraphModule, stock: Callable[[], Passes], outputs: int
    ) -> Passes:
        must_save = partitioning.marked_to_save(joint.graph)  # the user's, before any other
        partitioning.save_reads_of_overwritten_inputs(joint.graph)
        theirs, module = stock(), import_graph(joint, self.runtime)
        try:
            function = partitioning.two_passes(module, outputs, must_save, theirs[1].graph)
        except UnsplittableError as error:
            self._planning.warnings.append(f"the memory budget is not applied, since {error}")
            return theirs
        planned = self._planning.plan_training(module, function, self._reports[-1])
        return partitioning.split(module, planned, outputs)


class EagerCompilation(Compilation):
    runtime = "eager"

    def _model(self, *, steered: bool) -> MakeRuntime:
        return EagerRuntime

    def _compile(self) -> tuple[Compiled, Promise]:
        rewrite = functools.partial(self._rewrite, self._planning)
        partition = None if self._planning.budget is None else self._partition
        self._planning.plain_need = untraced.need(self._graph, self._inputs)
        try:
            compiled = compiler.compile_graph(self._graph, self._inputs, rewrite, partition)
        except StockIsEnoughError:
            compiled, note = self._graph.forward, "It runs as it is, since it writes in place."
            memory = self._planning.memory_report() if self._planning.fit else None
            self._reports = [Report(memory=memory, notes=[note])]
        return compiled, self._promise()


@functools.cache
def _page_writer(path: Path, *inputs: Input) -> Callable[[Report], None]:
    """A page shows every graph that this process has compiled for it."""
    from tensorcse.report import page

    page.require(path, inputs)
    reports: list[Report] = []

    def add(report: Report) -> None:
        reports.append(report)
        page.save(path, "torch.compile", reports)

    return add
