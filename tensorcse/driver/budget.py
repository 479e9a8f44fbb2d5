"""Meeting a budget in the real ONNX Runtime: plan, measure, and plan again if that was wrong."""

from __future__ import annotations

import math
import os
import tempfile
from collections.abc import Callable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from tensorcse.errors import BudgetError, InputError
from tensorcse.onnx_files import writing
from tensorcse.onnx_files.model import OnnxModel
from tensorcse.plan.budget import Budget
from tensorcse.plan.moves import Move
from tensorcse.plan.planner import Outcome, Planner
from tensorcse.plan.policies.base import Heuristic, Policy
from tensorcse.report import MemoryReport
from tensorcse.support.text import show_bytes
from tensorcse.targets.onnxruntime.problem import OnnxProblem, obstacle
from tensorcse.targets.onnxruntime.running import measuring, time_limits

_MAX_ATTEMPTS, _LEANEST_MEASURED = 6, 10
_WORTH_MEASURING = 0.9  # of the least need so far
_HOPELESS = 1.3  # times the budget; the leanest plans differ by less
_MEASURED_IF_HOPELESS = 3
NOISE_SHARE = 0.015  # so that measuring again still finds it within
_NOISE_BYTES = 1 << 20


def no_more_than(original: int) -> float:
    """The most that cannot be told from the original's need by measuring."""
    return original + max(NOISE_SHARE * original, _NOISE_BYTES)


def machine_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


class Scale:
    """Weighs the original once, and then each candidate against it."""

    def __init__(self, feeds: Mapping[str, Any], scratch: Path | None) -> None:
        self._feeds, self._scratch, self._loaded = feeds, scratch, 0
        self._limit: float | None = None

    def original(self, model: OnnxModel, path: Path | None, predicted: int) -> int | None:
        """None if it does not fit in this machine."""
        from tensorcse.check.checker import ADVICE  # predictions do without the runtime

        self._limit = time_limits.for_original(model.proto, self._feeds)
        with writing.runnable(model, path) as file:
            try:
                if predicted < 0.8 * machine_bytes():
                    self._loaded, working, _, seconds = measuring.working_memory(
                        file, self._feeds, predicted=predicted, time_limit=self._limit
                    )
                    self._limit = time_limits.for_result(max(seconds))
                    return working
            except measuring.OutOfMemoryError:
                pass
            except measuring.ModelRejectedError as error:
                raise InputError(f"{error}; {ADVICE}") from error
            self._loaded = measuring.loaded_memory(file)
        return None

    def candidate(self, model: OnnxModel, predicted: int = 0) -> int | None:
        with tempfile.TemporaryDirectory(prefix=".tensorcse-", dir=self._scratch) as folder:
            writing.write(model, file := Path(folder, "result.onnx"))
            try:
                return measuring.working_memory(
                    file, self._feeds, self._loaded, predicted=predicted, time_limit=self._limit
                ).working
            except measuring.OutOfMemoryError:
                return None


class BudgetSearch:
    """`scale` measures a plan, or gives None if memory runs out. Without one, it is predicted."""

    def __init__(
        self,
        problem: OnnxProblem,
        policy: Policy,
        scale: Callable[[Outcome], int | None] | None,
        on_step: Callable[[str], object],
    ) -> None:
        on_step("planning")
        self._problem, self._scale, self._on_step = problem, scale, on_step
        self._policies = [policy, *[Heuristic()] * policy.guarded]
        self._planners: dict[Policy, Planner] = {}
        self._needs: dict[Outcome, float] = {}
        self._weighed: dict[tuple[Move, ...], float] = {}

    def meet(self, budget: Budget, original: int) -> tuple[Outcome, MemoryReport]:
        limit = budget.in_bytes(original)
        safe = min(limit / (1 + NOISE_SHARE), no_more_than(original))
        for policy in self._policies:  # measurements steer each down its own path
            if policy not in self._planners:
                self._planners[policy] = Planner(self._problem, policy)
            best = self._best(self._planners[policy], safe)
            if budget.is_least or not safe < self._need(best) < _HOPELESS * safe:
                break
        need, advice = self._need(best), obstacle(self._problem.runtime.module)
        if need == math.inf:
            raise BudgetError(best.shortfall(limit, "more than this machine has") + advice)
        if need * (1 + NOISE_SHARE) > limit and not budget.is_least:
            least = show_bytes(int(need * (1 + NOISE_SHARE)))
            how = "measured, with room for noise" if self._scale else "predicted"
            raise BudgetError(best.shortfall(limit, f"{least} ({how})") + advice)
        report = best.report(None if budget.is_least else limit, original, policy.name)
        report.optimized, report.optimized_measured = int(need), self._scale is not None
        return best, report

    def reject(self, outcome: Outcome) -> None:
        self._needs[outcome] = self._weighed[outcome.state.moves] = math.inf

    def _best(self, planner: Planner, safe: float) -> Outcome:
        """The fastest plan found within `safe`, or else the leanest."""
        aim = safe
        for _ in range(_MAX_ATTEMPTS if safe else 0):
            outcome = planner.within(aim)
            if self._need(outcome) <= safe:
                return outcome
            if outcome.predicted > aim:
                break
            aim = outcome.predicted * min(0.97, max(0.5, safe / self._need(outcome)))
        allowed = (o for o in planner.leanest() if self._needs.get(o) != math.inf)
        candidates = [planner.unplanned, *self._needs]
        for index, outcome in enumerate(islice(allowed, _LEANEST_MEASURED)):
            least = min(map(self._need, candidates))
            if index >= _MEASURED_IF_HOPELESS and 0 < _HOPELESS * safe < least:
                break
            if outcome.predicted < _WORTH_MEASURING * least:
                candidates.append(outcome)
        enough = safe or 1.02 * min(map(self._need, candidates))
        return min(candidates, key=lambda o: (max(self._need(o), enough), o.state.extra_seconds))

    def _need(self, outcome: Outcome) -> float:
        if self._scale is None:
            return outcome.predicted
        if (moves := outcome.state.moves) not in self._weighed:
            self._on_step(f"measuring plan {len(self._weighed) + 1}")
            weighed = self._scale(outcome)
            self._weighed[moves] = math.inf if weighed is None else weighed
        return self._needs.setdefault(outcome, self._weighed[moves])
