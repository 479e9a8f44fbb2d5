"""`tensorcse tune`, from a model's file to the chosen plan's."""

from __future__ import annotations

import math
import tempfile
import time
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path

from tensorcse.check.checker import ADVICE
from tensorcse.check.samples import sample_feeds
from tensorcse.check.signature import load_feeds, signature_of
from tensorcse.driver.budget import NOISE_SHARE, no_more_than
from tensorcse.driver.onnx.job import plan_marks
from tensorcse.driver.onnx.largest import Dimension
from tensorcse.driver.onnx.optimizing import (
    OnStep,
    Options,
    import_named,
    optimize_onnx,
    require_files,
)
from tensorcse.driver.tuning import Moves, Tuner
from tensorcse.errors import BudgetError, CheckError, InputError
from tensorcse.onnx_files import reading, writing
from tensorcse.passes.lifting import lift, snapshot
from tensorcse.passes.simplify import simplify
from tensorcse.plan import no_harm, stored
from tensorcse.plan.budget import Budget
from tensorcse.plan.planner import Planner
from tensorcse.plan.policies import find_policy
from tensorcse.report import Report
from tensorcse.report.tuning import Largest, Point, Tuning
from tensorcse.support.executors import executor
from tensorcse.support.text import show_bytes
from tensorcse.targets.onnxruntime.lowering.runtime import OnnxRuntime
from tensorcse.targets.onnxruntime.problem import OnnxProblem, default_shapes, sample_of
from tensorcse.targets.onnxruntime.running import measuring, time_limits
from tensorcse.targets.onnxruntime.running.bench import Bench, Feeds
from tensorcse.targets.onnxruntime.running.measuring import Setting

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Wishes:
    """The command's options."""

    inputs: Path | None
    shapes: Shapes = field(default_factory=dict)
    budget: Budget | None = None
    maximize: str | None = None
    setting: Setting = field(default_factory=Setting)
    seconds: float = 240
    cluster: str | None = None
    save_plan: Path | None = None
    page: Path | None = None


def tune_onnx(source: Path, output: Path | None, wishes: Wishes, on_step: OnStep) -> Tuning:
    deadline = time.monotonic() + wishes.seconds
    on_step("reading")
    job = _Job(source, output, wishes, on_step)
    with executor(wishes.cluster) if wishes.cluster else nullcontext() as cluster:
        files, scratch = [source, *job.model.data_files], output and output.parent
        limit = time_limits.for_original(job.model.proto, job.feeds)
        bench = Bench(
            files, job.feeds, wishes.setting._replace(timed=True), cluster, scratch, limit
        )
        try:
            tuning = job.run(bench, deadline)
        except measuring.ModelRejectedError as error:
            raise InputError(f"{error}; {ADVICE}") from error
        except (BudgetError, CheckError):
            bench.forget()
            raise
    bench.forget()
    tuning.killed = bench.killed
    if bench.resumed:
        tuning.notes.append(f"Resumed with {bench.resumed} trials of an earlier run.")
    return tuning


class _Job:
    def __init__(self, source: Path, output: Path | None, wishes: Wishes, on_step: OnStep) -> None:
        self._source, self._output, self._wishes, self._on_step = source, output, wishes, on_step
        self.model = model = reading.read(source)
        files = Options(inputs=wishes.inputs, save_plan=wishes.save_plan, page=wishes.page)
        require_files(model, source, output, files)
        if plan_marks(model):
            raise InputError(f"{source}: carries a memory plan; tune its original")
        if wishes.maximize is not None and (wishes.budget is None or wishes.budget.is_least):
            raise InputError("--maximize needs a --memory-budget; 100% is the original's need")
        if wishes.inputs is not None and wishes.shapes:
            raise InputError("tuning takes its sizes from --inputs or from --input-shape, not both")
        self.feeds: Feeds = (
            sample_feeds(model.proto, wishes.shapes)
            if wishes.inputs is None
            else load_feeds(signature_of(model.proto), wishes.inputs)
        )
        measuring.require_tensors(self.feeds)
        self._dimension = (
            None if wishes.maximize is None else Dimension(wishes.maximize, model.proto, self.feeds)
        )
        self._notes: list[str] = []

    def run(self, bench: Bench, deadline: float) -> Tuning:
        feeds, budget, largest = self.feeds, self._wishes.budget, None
        tuner, original, need = self._start(feeds, bench, repeats=2)
        original_fits = original is not None
        if original is None:
            self._notes.append(
                "The original ran out of memory. "
                f"A percentage refers to its predicted need, {show_bytes(need)}."
            )
        if self._dimension is not None and budget is not None:
            limit, own = budget.in_bytes(need), need if original else None
            largest, tuner = self._largest(self._dimension, limit, bench, tuner.loaded, own)
            feeds, original = self._dimension.feeds(largest.after or 0), None
        else:
            limit = self._limit(tuner, original, need)
            tuner.explore(limit, need, deadline)
        most = min(limit, int(no_more_than(need))) if budget and original else limit
        ranked, points = tuner.ranked(most, deadline if largest is None else 0), tuner.points()
        if not ranked and original is not None and need <= limit:
            ranked, points[stored.AS_IT_WAS] = [stored.AS_IT_WAS], original
        if not ranked:
            raise BudgetError(f"no plan that was measured runs within {show_bytes(limit)}")
        if tuner.ran_out_of_time:
            self._notes.append("The time limit ended the search early.")
        moves, report = self._write(ranked, feeds, original_fits=original_fits)
        if report is not None and report.memory is not None:
            report.memory = replace(
                report.memory,
                budget=limit if budget else None,
                original=report.memory.original if largest else need,
                optimized=points[moves].working_memory_bytes,
                original_measured=original is not None,
                optimized_measured=True,
                policy="tuned",
            )
        shown = limit if budget else None
        return Tuning(
            original, list(points.values()), points[moves], shown, 0, largest, report, self._notes
        )

    def _limit(self, tuner: Tuner, original: Point | None, need: int) -> int:
        if (budget := self._wishes.budget) is None:
            return int(no_harm.allowance(need))
        try:
            return tuner.meet(budget, need)
        except BudgetError:
            if original is None or budget.in_bytes(need) < need:
                raise
            return budget.in_bytes(need)  # the original itself meets it

    def _problem(self, shapes: Shapes, feeds: Feeds | None) -> tuple[OnnxProblem, int]:
        """Also the original's predicted need."""
        lift(module := import_named(self.model.copy(), self._source))
        original, device = snapshot(module.main), self._wishes.setting.device
        simplify(module)
        shapes = default_shapes(module) | shapes
        runtime = OnnxRuntime(module, None, device)
        need = runtime.unplanned_memory(
            no_harm.as_run(original, runtime), sample_of(module, shapes)
        )
        return OnnxProblem(module, shapes, feeds, device), need

    def _tuner(self, feeds: Feeds, bench: Bench, where: str = "") -> tuple[Tuner, int]:
        problem, need = self._problem(_shapes(feeds), feeds)
        return Tuner(problem, feeds, bench, lambda step: self._on_step(step + where)), need

    def _start(self, feeds: Feeds, bench: Bench, repeats: int) -> tuple[Tuner, Point | None, int]:
        tuner, predicted = self._tuner(feeds, bench)
        if (original := tuner.original(self.model, predicted, repeats)) is not None:
            return tuner, original, original.working_memory_bytes
        if self._wishes.cluster is None and self._wishes.setting.device == "cpu":
            with writing.runnable(self.model, self._source) as path:
                tuner.loaded = measuring.loaded_memory(path)
        return tuner, None, predicted

    def _largest(
        self, dimension: Dimension, limit: int, bench: Bench, loaded: int | None, own: int | None
    ) -> tuple[Largest, Tuner]:
        """`own` is the original's need at the sample. Also the tuner that ran the largest size."""
        name, tuners = self._wishes.maximize or "", dict[int, Tuner]()

        @lru_cache(2)
        def problem(size: int) -> tuple[OnnxProblem, int]:
            self._on_step(f"planning {name} = {size:,}")
            return self._problem(dimension.shapes(size), None)

        def predict(size: int, aim: float) -> float:
            return Planner(problem(size)[0], find_policy("heuristic")).within(aim).predicted

        def run(size: int, aim: float, *, planned: bool) -> float:
            if size == dimension.given and own is not None and not planned:
                return own
            tuner, need = self._tuner(dimension.feeds(size), bench, f" at {name} = {size:,}")
            tuner.loaded, tuners[size] = loaded, tuner
            try:
                point = tuner.try_within(aim) if planned else tuner.original(self.model, need)
            except measuring.ModelRejectedError:
                self._notes += {f"The model rejects some values of {name}."} - {*self._notes}
                return math.inf
            return point.working_memory_bytes if point else math.inf

        before = dimension.largest(limit, lambda n, _: problem(n)[1], partial(run, planned=False))
        after = dimension.largest(limit / (1 + NOISE_SHARE), predict, partial(run, planned=True))
        if after is None:
            raise BudgetError(f"no {name} runs within the memory budget of {show_bytes(limit)}")
        return Largest(name, before, after), tuners[after]

    def _write(
        self, ranked: list[Moves], feeds: Feeds, *, original_fits: bool
    ) -> tuple[Moves, Report | None]:
        """By replaying the plan, which also checks the outputs."""
        wishes = self._wishes
        fingerprint = stored.fingerprint(import_named(self.model.copy(), self._source).main)
        failures: list[CheckError] = []
        with tempfile.TemporaryDirectory(prefix="tensorcse-") as folder:
            for moves in ranked:
                (path := Path(folder, "plan.json")).write_text(
                    stored.Plan(fingerprint, _shapes(feeds), moves, True).to_json()
                )
                options = Options(
                    True,
                    self.feeds,
                    plan=path,
                    save_plan=wishes.save_plan,
                    details=wishes.page is not None,
                    original_fits=original_fits,
                )
                try:
                    return moves, optimize_onnx(
                        self._source,
                        self._output or Path(folder, "out.onnx"),
                        options,
                        self._on_step,
                    )[1]
                except CheckError as error:
                    failures.append(error)
        raise failures[0]


def _shapes(feeds: Feeds) -> Shapes:
    return {name: value.shape for name, value in feeds.items()}
