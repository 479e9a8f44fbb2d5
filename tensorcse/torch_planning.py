"""Plans the memory of an imported PyTorch graph, with a budget or without."""

from __future__ import annotations

import warnings
from collections.abc import Callable

from tensorcse.importers.fx_types import traced_sizes
from tensorcse.ir.program import Function, Module
from tensorcse.pipeline import optimize_module
from tensorcse.plan.budget import Budget
from tensorcse.plan.no_harm import keep_apart
from tensorcse.plan.planner import Planner
from tensorcse.plan.problem import Problem
from tensorcse.plan.sample import Sample
from tensorcse.report import MemoryReport, Report
from tensorcse.report.text import show_bytes
from tensorcse.runtimes.eager_memory import EagerRuntime


class TorchPlanning:
    """Serves one call of a backend or of `optimize`."""

    def __init__(self, runtime: Callable[[Module, Sample], EagerRuntime], budget: object) -> None:
        self._runtime = runtime
        self.budget = None if budget is None else Budget.parse(budget)
        self._warnings: list[str] = []

    def optimize(self, module: Module, *, training: bool) -> Report:
        if not training:
            return optimize_module(module, lambda original: self._plan(module, original))
        if self.budget is not None:
            self._warnings.append(
                "memory_budget is not applied to a graph that needs gradients; "
                "for inference, call the model under torch.no_grad()"
            )
        return optimize_module(module)

    def _plan(self, module: Module, original: Function) -> MemoryReport | None:
        sample = Sample(traced_sizes(original))
        runtime = self._runtime(module, sample)
        if self.budget is None:
            if (state := keep_apart(original, runtime, sample, search=True)) is not None:
                module.main = runtime.realize(state.planned())
            return None
        need = runtime.unplanned_memory(original, sample)
        planner = Planner(Problem(module.main, runtime, sample))
        limit = None if self.budget.is_least else self.budget.in_bytes(need)
        outcome = (
            planner.least() if limit is None else planner.within(limit * runtime.margin, exact=True)
        )
        if limit is not None and outcome.predicted > limit:
            least = f"{show_bytes(outcome.predicted)} (predicted), which is used"
            self._warnings.append(outcome.shortfall(limit, least))
        if outcome.state.moves:
            module.main = runtime.realize(outcome.state.planned())
        return outcome.report(limit, need)

    def warn(self) -> None:
        while self._warnings:
            warnings.warn(f"tensorcse: {self._warnings.pop(0)}", stacklevel=3)
