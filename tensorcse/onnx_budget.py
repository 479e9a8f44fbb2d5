"""Meeting a budget in the real ONNX Runtime: plan, measure, and plan again if that was wrong."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tensorcse.check.checker import ADVICE, runnable
from tensorcse.errors import BudgetError, InputError
from tensorcse.onnx_files import writing
from tensorcse.onnx_files.model import OnnxModel
from tensorcse.onnx_planning import OnnxProblem
from tensorcse.plan.budget import Budget
from tensorcse.plan.planner import Outcome, Planner
from tensorcse.report import MemoryReport
from tensorcse.report.text import show_bytes
from tensorcse.runtimes import measuring

_MAX_ATTEMPTS = 8
_NOISE_SHARE, _NOISE_BYTES = 0.01, 256 << 10  # so that measuring again still finds it within


class Scale:
    """Weighs the original once, and then each candidate against it."""

    def __init__(self, feeds: Mapping[str, Any], scratch: Path | None) -> None:
        self._feeds, self._scratch, self._loaded = feeds, scratch, 0

    def original(self, model: OnnxModel, path: Path | None, predicted: int) -> int | None:
        """None if it does not fit in this machine."""
        machine_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        with runnable(model, path) as file:
            try:
                if predicted < 0.8 * machine_bytes:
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
    safe = aim = limit * (1 - _NOISE_SHARE) - min(_NOISE_BYTES, limit * _NOISE_SHARE)
    tried: dict[object, tuple[Outcome, float]] = {}
    for attempt in range(_MAX_ATTEMPTS):
        last = budget.is_least or attempt == _MAX_ATTEMPTS - 1
        outcome = planner.least() if last else planner.within(aim)
        if outcome.state.moves not in tried:
            on_step(f"measuring plan {len(tried) + 1}")
            weighed = scale.candidate(problem.export(outcome.state)) if scale else outcome.predicted
            tried[outcome.state.moves] = outcome, float("inf") if weighed is None else weighed
        _, need = tried[outcome.state.moves]
        if need <= safe or (budget.is_least and need < float("inf")):
            report = outcome.report(None if budget.is_least else limit, original)
            report.optimized, report.optimized_measured = int(need), scale is not None
            return outcome, report
        if last or outcome.predicted > aim:
            break
        aim = outcome.predicted * min(0.95, max(0.5, 0.97 * safe / need))
    outcome, need = min(tried.values(), key=lambda pair: pair[1])
    if need == float("inf"):
        raise BudgetError(outcome.shortfall(limit, "more than this machine has"))
    how = "measured" if scale else "predicted"
    raise BudgetError(outcome.shortfall(limit, f"{show_bytes(int(need))} ({how})"))
