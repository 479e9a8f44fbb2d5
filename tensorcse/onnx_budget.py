"""Meeting a budget in the real ONNX Runtime: plan, measure, and plan again if that was wrong."""

from __future__ import annotations

import math
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tensorcse.check.checker import ADVICE, runnable
from tensorcse.errors import BudgetError, InputError
from tensorcse.onnx_files import writing
from tensorcse.onnx_files.model import OnnxModel
from tensorcse.onnx_planning import OnnxProblem, obstacle
from tensorcse.plan.budget import Budget
from tensorcse.plan.planner import Outcome, Planner
from tensorcse.report import MemoryReport
from tensorcse.report.text import show_bytes
from tensorcse.runtimes import measuring

_MAX_ATTEMPTS, _LEANEST_MEASURED = 6, 3
_NOISE_SHARE = 0.015  # so that measuring again still finds it within


def machine_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


class Scale:
    """Weighs the original once, and then each candidate against it."""

    def __init__(self, feeds: Mapping[str, Any], scratch: Path | None) -> None:
        self._feeds, self._scratch, self._loaded = feeds, scratch, 0

    def original(self, model: OnnxModel, path: Path | None, predicted: int) -> int | None:
        """None if it does not fit in this machine."""
        with runnable(model, path) as file:
            try:
                if predicted < 0.8 * machine_bytes():
                    self._loaded, working = measuring.working_memory(file, self._feeds)
                    return working
            except measuring.OutOfMemoryError:
                pass
            except measuring.ModelRejectedError as error:
                raise InputError(f"{error}; {ADVICE}") from error
            self._loaded = measuring.loaded_memory(file)
        return None

    def candidate(self, model: OnnxModel) -> int | None:
        with tempfile.TemporaryDirectory(prefix=".tensorcse-", dir=self._scratch) as folder:
            writing.write(model, file := Path(folder, "result.onnx"))
            try:
                return measuring.working_memory(file, self._feeds, self._loaded).working
            except measuring.OutOfMemoryError:
                return None


def meet_budget(
    problem: OnnxProblem,
    budget: Budget,
    original: int,
    scale: Scale | None,
    on_step: Callable[[str], object],
) -> tuple[Outcome, MemoryReport]:
    """Without a `scale`, the prediction has to do."""
    on_step("planning")
    planner = Planner(problem)
    limit = budget.in_bytes(original)
    safe = aim = limit / (1 + _NOISE_SHARE)
    needs: dict[Outcome, float] = {}

    def need(outcome: Outcome) -> float:
        if outcome not in needs:
            on_step(f"measuring plan {len(needs) + 1}")
            weighed = scale.candidate(problem.export(outcome.state)) if scale else outcome.predicted
            needs[outcome] = math.inf if weighed is None else weighed
        return needs[outcome]

    for _ in range(0 if budget.is_least else _MAX_ATTEMPTS):
        best = planner.within(aim)
        if need(best) <= safe or best.predicted > aim:
            break
        aim = best.predicted * min(0.97, max(0.5, safe / need(best)))
    if min(needs.values(), default=math.inf) > safe:
        candidates = [*planner.leanest()[:_LEANEST_MEASURED], planner.unplanned, *needs]
        enough = max(safe, 1.02 * min(map(need, candidates)) * budget.is_least)
        best = min(candidates, key=lambda o: (max(need(o), enough), o.state.extra_seconds))
    advice = obstacle(problem.runtime.module)
    if need(best) == math.inf:
        raise BudgetError(best.shortfall(limit, "more than this machine has") + advice)
    if need(best) > safe and not budget.is_least:
        least = show_bytes(int(need(best) * (1 + _NOISE_SHARE)))
        how = "measured, with room for noise" if scale else "predicted"
        raise BudgetError(best.shortfall(limit, f"{least} ({how})") + advice)
    report = best.report(None if budget.is_least else limit, original)
    report.optimized, report.optimized_measured = int(need(best)), scale is not None
    return best, report
