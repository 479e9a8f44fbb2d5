"""`tensorcse tune`, from a model's file to the chosen plan's."""

import math
import tempfile
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path

from tensorcse.check.samples import sample_feeds
from tensorcse.check.signature import load_feeds, signature_of
from tensorcse.driver.onnx.job import advising_real_inputs, plan_marks
from tensorcse.driver.onnx.largest import Dimension
from tensorcse.driver.onnx.optimizing import optimize_onnx
from tensorcse.driver.onnx.options import Options, require_files
from tensorcse.driver.onnx.program import OnnxProgram, import_named, shapes_of
from tensorcse.driver.trials import OnStep, Trials
from tensorcse.driver.tuning import Tuner
from tensorcse.errors import BudgetError, CheckError, InputError
from tensorcse.onnx_files import reading
from tensorcse.onnx_files.keeping import keeping
from tensorcse.plan import stored
from tensorcse.plan.budget import Budget
from tensorcse.plan.planner import Outcome
from tensorcse.plan.policies import find_policy
from tensorcse.report import Report
from tensorcse.report.tuning import Largest, Tuning
from tensorcse.support.executors import executor
from tensorcse.support.text import show_bytes
from tensorcse.targets.onnxruntime.running import measuring
from tensorcse.targets.onnxruntime.running.bench import Bench, Feeds
from tensorcse.targets.onnxruntime.running.measuring import Setting
from tensorcse.targets.onnxruntime.target import OnnxTarget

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
    keep: Sequence[str] | None = None


def tune_onnx(source: Path, output: Path | None, wishes: Wishes, on_step: OnStep) -> Tuning:
    deadline = time.monotonic() + wishes.seconds
    on_step("reading")
    job = _Job(source, output, wishes, on_step)
    with executor(wishes.cluster) if wishes.cluster else nullcontext() as cluster:
        scratch, setting = output and output.parent, wishes.setting._replace(timed=True)
        bench = Bench(job.model, None if wishes.keep else source, scratch, setting, cluster)
        resumed = bench.resume([source, *job.model.data_files], job.feeds, wishes.keep)
        try:
            with advising_real_inputs():
                tuning = job.run(bench, deadline)
        except BudgetError, CheckError:
            bench.forget()
            raise
    bench.forget()
    tuning.killed = bench.killed
    if resumed:
        tuning.notes.append(f"Resumed with {resumed} trials of an earlier run.")
    return tuning


class _Job:
    def __init__(self, source: Path, output: Path | None, wishes: Wishes, on_step: OnStep) -> None:
        self._source, self._output, self._wishes, self._on_step = source, output, wishes, on_step
        model = reading.read(source)
        self.model = keeping(model, wishes.keep) if wishes.keep else model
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
        feeds, budget, largest, policy = self.feeds, self._wishes.budget, None, find_policy(None)
        trials = Trials(target := self._target(bench, shapes_of(feeds), feeds), self._on_step)
        measured = trials.original(repeats=2)
        need = target.original if measured is None else measured
        if measured is None:
            self._notes.append(
                "The original ran out of memory. "
                f"A percentage refers to its predicted need, {show_bytes(need)}."
            )
        if self._dimension is None or budget is None:
            ranked = (tuner := Tuner(trials, policy, may_keep_original=True)).tune(
                budget, need, deadline
            )
        else:
            largest, trials = self._largest(self._dimension, budget.in_bytes(need), bench, measured)
            feeds = self._dimension.feeds(largest.after or 0)
            tuner = Tuner(trials, policy, may_keep_original=False)
            ranked = tuner.fitting(budget.in_bytes(need))
        chosen, report = self._write(ranked, feeds, original_fits=measured is not None)
        tuning = tuner.result(chosen, has_budget=budget is not None)
        if report.memory is not None:
            report.memory = replace(
                report.memory,
                budget=tuning.budget,
                original=report.memory.original if largest else need,
                optimized=tuning.chosen.working_memory_bytes,
                original_measured=tuning.original is not None,
                optimized_measured=True,
                policy="tuned",
            )
        return replace(tuning, largest=largest, report=report, notes=self._notes + tuning.notes)

    def _target(self, bench: Bench, shapes: Shapes, feeds: Feeds | None) -> OnnxTarget:
        """Without `feeds`, it can only simulate."""
        module = import_named(self.model.copy(), self._source)
        program = OnnxProgram(module, device=self._wishes.setting.device)
        need = program.original_need(shapes)
        return OnnxTarget(program.problem(shapes, feeds), bench, feeds or {}, need)

    def _largest(
        self, dimension: Dimension, limit: int, bench: Bench, own: int | None
    ) -> tuple[Largest, Trials[Outcome]]:
        """`own` is the original's need at the sample. Also the trials at the largest size."""
        name, tried = self._wishes.maximize or "", dict[int, Trials[Outcome]]()

        @lru_cache(2)
        def simulator(size: int) -> OnnxTarget:
            self._on_step(f"planning {name} = {size:,}")
            return self._target(bench, dimension.shapes(size), None)

        def predict(size: int, aim: float) -> float:
            return simulator(size).simulate(aim, find_policy("heuristic"))[0].predicted

        def run(size: int, aim: float, *, planned: bool) -> float:
            if size == dimension.given and own is not None and not planned:
                return own
            target = self._target(bench, dimension.shapes(size), dimension.feeds(size))
            tried[size] = Trials(target, lambda step: self._on_step(f"{step} at {name} = {size:,}"))
            try:
                if planned:
                    return tried[size].need(target.simulate(aim, find_policy(None))[0])
                return math.inf if (need := tried[size].original()) is None else need
            except measuring.ModelRejectedError:
                self._notes += {f"The model rejects some values of {name}."} - {*self._notes}
                return math.inf

        before = dimension.largest(
            limit, lambda n, _: simulator(n).original, partial(run, planned=False)
        )
        after = dimension.largest(
            limit / (1 + OnnxTarget.noise), predict, partial(run, planned=True)
        )
        if after is None:
            raise BudgetError(f"no {name} runs within the memory budget of {show_bytes(limit)}")
        return Largest(name, before, after), tried[after]

    def _write(
        self, ranked: list[Outcome | None], feeds: Feeds, *, original_fits: bool
    ) -> tuple[Outcome | None, Report]:
        """By replaying the plan, which also checks the outputs."""
        wishes = self._wishes
        fingerprint = stored.fingerprint(import_named(self.model.copy(), self._source).main)
        failures: list[CheckError] = []
        with tempfile.TemporaryDirectory(prefix="tensorcse-") as folder:
            for plan in ranked:
                moves = stored.AS_IT_WAS if plan is None else plan.key
                (path := Path(folder, "plan.json")).write_text(
                    stored.Plan(fingerprint, shapes_of(feeds), moves, True).to_json()
                )
                options = Options(
                    True,
                    self.feeds,
                    plan=path,
                    save_plan=wishes.save_plan,
                    details=wishes.page is not None,
                    original_fits=original_fits,
                    keep=wishes.keep,
                )
                try:
                    return plan, optimize_onnx(
                        self._source,
                        self._output or Path(folder, "out.onnx"),
                        options,
                        self._on_step,
                    )[1]
                except CheckError as error:
                    failures.append(error)
        raise failures[0]
