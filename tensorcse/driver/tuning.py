"""Plans across budgets, measures the promising plans, and plans again with what that taught."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from tensorcse.cost import fitting
from tensorcse.cost.learned import LearnedCost
from tensorcse.cost.roofline import Roofline
from tensorcse.driver.budget import NOISE_SHARE, BudgetSearch
from tensorcse.ir.regions import CHUNKED
from tensorcse.onnx_files.model import OnnxModel
from tensorcse.plan.budget import Budget
from tensorcse.plan.moves import Move
from tensorcse.plan.planner import Outcome, Planner
from tensorcse.plan.policies import find_policy
from tensorcse.plan.problem import Problem
from tensorcse.plan.state import State
from tensorcse.report.tuning import Point
from tensorcse.targets.onnxruntime.problem import OnnxProblem
from tensorcse.targets.onnxruntime.running.bench import Bench, Feeds, Request
from tensorcse.targets.onnxruntime.running.measuring import Measurement

Moves = tuple[Move, ...]

_SHARES = (0.25, 0.5, 0.12, 0.35, 0.7, 0.18)  # of the original's need, the most telling first
_AROUND = (1.0, 1.15, 0.85)  # of the budget, since predictions err both ways
_SEARCH_SHARE = 0.75  # of the time; the rest is for measuring the best again
_TRUST = 30.0  # this model's own measurements, against the cost model's prior
_FINALISTS, _REPEATS = 3, 2


class Tuner:
    """For one model at one sample. `on_step` is told what is being measured."""

    def __init__(
        self, problem: OnnxProblem, feeds: Feeds, bench: Bench, on_step: Callable[[str], object]
    ) -> None:
        self._problem, self._feeds, self._bench, self._on_step = problem, feeds, bench, on_step
        self._sample = repr([(name, value.shape) for name, value in feeds.items()])
        self.outcomes: dict[Moves, Outcome] = {}
        self._trials: dict[Moves, list[Measurement | None]] = {}
        self.loaded: int | None = None
        self._incumbent: Moves | None = None
        self.ran_out_of_time = False

    def original(self, model: OnnxModel, predicted: int, repeats: int = 1) -> Point | None:
        self._on_step("measuring the original")
        names = (f"{self._sample} original {turn}" for turn in range(repeats))
        found = self._bench.run(
            [Request(name, lambda: model, self._feeds, predicted) for name in names]
        )
        self.loaded = found[0] and found[0].loaded
        return self._point("original", found)

    def meet(self, budget: Budget, original: int) -> int:
        """Measure what `optimize` would write, and return the budget in bytes."""

        def weigh(outcome: Outcome) -> int | None:
            self._measure([outcome])
            point = self.point(outcome.state.moves)
            return point.working_memory_bytes if point else None

        search = BudgetSearch(self._problem, find_policy(None), weigh, self._on_step)
        outcome, report = search.meet(budget, original)
        self._incumbent = outcome.state.moves
        return report.budget or int(1.02 * (1 + NOISE_SHARE) * report.optimized)

    def try_within(self, aim: float) -> Point | None:
        outcome = Planner(self._problem, find_policy(None)).within(aim)
        self._measure([outcome])
        return self.point(outcome.state.moves)

    def explore(self, limit: int, original: int, deadline: float) -> None:
        """Near the limit and along the front, then both again with a corrected cost model."""
        stop = deadline - (1 - _SEARCH_SHARE) * (deadline - time.monotonic())
        problem: Problem = self._problem
        aims = [limit * share for share in _AROUND] + [original * s for s in _SHARES]
        for turn in range(2):
            planner = Planner(problem, find_policy(None))
            self._measure([planner.unplanned])
            for aim in [*aims, *[0] * (not turn)]:
                if time.monotonic() > stop:
                    self.ran_out_of_time = True
                    return
                self._on_step("planning")
                self._measure(
                    planner.promising(aim / self._bias(aim), 2) if aim else [planner.least()]
                )
            problem = self._problem.priced_by(self._corrected_cost())

    def ranked(self, limit: int, deadline: float) -> list[Moves]:
        """Those that fit, the best first. Only a clear win displaces the plan of `optimize`."""
        for _ in range(_REPEATS):
            finalists = dict.fromkeys([*self._fitting(limit)[:_FINALISTS], self._incumbent])
            if time.monotonic() < deadline:
                self._measure((self.outcomes[m] for m in finalists if m is not None), again=True)
        order = self._fitting(limit)
        if self._incumbent in order:
            best, held = (self.point(moves) for moves in (order[0], self._incumbent))
            assert best is not None and held is not None and self._incumbent is not None
            if best.latency_ms + best.latency_noise_ms + held.latency_noise_ms > held.latency_ms:
                order.sort(key=lambda moves: moves != self._incumbent)
        return order

    def _fitting(self, limit: int) -> list[Moves]:
        safe, points = limit / (1 + NOISE_SHARE), self.points()
        fit = (
            m
            for m, p in points.items()
            if p.working_memory_bytes <= (limit if m == self._incumbent else safe)
        )
        return sorted(fit, key=lambda moves: points[moves].latency_ms)

    def points(self) -> dict[Moves, Point]:
        return {moves: point for moves in self._trials if (point := self.point(moves))}

    def point(self, moves: Moves) -> Point | None:
        return self._point(_describe(self.outcomes[moves].state), self._trials[moves])

    def _point(self, plan: str, trials: Sequence[Measurement | None]) -> Point | None:
        if len(found := list(filter(None, trials))) < len(trials):
            return None
        baseline = self.loaded if self.loaded is not None else math.inf
        working = [each.working + int(max(0, each.loaded - baseline)) for each in found]
        seconds = [second for each in found for second in each.seconds]
        return Point.of(plan, working, max(each.process_peak for each in found), seconds)

    def _measure(self, outcomes: Iterable[Outcome], *, again: bool = False) -> None:
        new = {o.state.moves: o for o in outcomes if again or o.state.moves not in self._trials}
        self._on_step(f"measuring: {len(self._trials)} plans so far")
        requests = [
            Request(
                f"{self._sample} {moves} {len(self._trials.get(moves, ()))}",
                partial(self._problem.export, outcome.state),
                self._feeds,
                outcome.predicted,
            )
            for moves, outcome in new.items()
        ]
        for (moves, outcome), found in zip(new.items(), self._bench.run(requests), strict=True):
            self.outcomes.setdefault(moves, outcome)
            self._trials.setdefault(moves, []).append(found)

    def _bias(self, aim: float) -> float:
        """Measured over predicted memory, for the plans nearest to that need."""
        pairs = [
            (p.working_memory_bytes, self.outcomes[m].predicted) for m, p in self.points().items()
        ]
        nearest = sorted(pairs, key=lambda pair: abs(pair[0] - aim))[:3]
        return statistics.median([*(max(a, 1) / max(b, 1) for a, b in nearest)] or [1])

    def _corrected_cost(self) -> LearnedCost | Roofline:
        prior, timing = self._problem.cost, self._problem.timing
        assert isinstance(prior, LearnedCost | Roofline)
        plans = [
            fitting.Timed(timing.runs(self.outcomes[moves].state), point.latency_ms / 1e3)
            for moves, point in self.points().items()
        ]
        return (
            fitting.fit([fitting.Trial(plans, _TRUST)], prior, 0, steps=200)
            if len(plans) > 2
            else prior
        )


def _describe(state: State) -> str:
    planned = state.planned()
    regions = [binding.origin for binding in planned.function.bindings if binding.op == CHUNKED]
    parts = []
    if regions:
        parts.append(f"{len(regions)} regions in {sum(r.trips for r in regions)} pieces")
    if planned.recomputed:
        parts.append(f"{len(planned.recomputed)} recomputed")
    if planned.reserved:
        parts.append("reserved")
    return ", ".join(parts) or ("reordered" if planned.reordered else "simplified")
