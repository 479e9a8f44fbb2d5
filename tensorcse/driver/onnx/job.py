"""Chooses the result for one ONNX model: harmless, within a budget, or as a stored plan says."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from tensorcse.driver.budget import BudgetSearch, Met
from tensorcse.driver.onnx.options import Asked, Options
from tensorcse.driver.onnx.program import OnnxProgram, import_named, naming_file
from tensorcse.driver.pipeline import count_operators, memory_report, rounding_notes
from tensorcse.driver.trials import OnStep, Trials
from tensorcse.errors import BudgetError, CheckError, InputError
from tensorcse.ir.program import Function
from tensorcse.ir.sample import Sample
from tensorcse.onnx_files.keeping import keeping
from tensorcse.onnx_files.model import OnnxModel
from tensorcse.plan import stored
from tensorcse.plan.planner import Outcome
from tensorcse.plan.problem import Problem
from tensorcse.plan.state import State
from tensorcse.report import CheckedRun, MemoryReport, Report
from tensorcse.support.text import show_bytes
from tensorcse.targets.onnxruntime.export import export_onnx
from tensorcse.targets.onnxruntime.lowering.assumptions import input_sizes
from tensorcse.targets.onnxruntime.lowering.fences import FENCE_MARK
from tensorcse.targets.onnxruntime.lowering.loops import LOOP_MARK
from tensorcse.targets.onnxruntime.memory.shapes import Naming
from tensorcse.targets.onnxruntime.no_harm import harmless
from tensorcse.targets.onnxruntime.problem import (
    OnnxProblem,
    sample_of,
    unknown_sizes,
)
from tensorcse.targets.onnxruntime.rewrites.rows import LIKELY_SIZES, likely_sample
from tensorcse.targets.onnxruntime.running import measuring
from tensorcse.targets.onnxruntime.running.bench import Bench, Request
from tensorcse.targets.onnxruntime.running.measuring import can_measure

if TYPE_CHECKING:
    from tensorcse.plan.budget import Budget
    from tensorcse.report.explanation import Explanation

_MAX_FAILED_CHECKS = 8


class Job:
    """Imports only what its options need. `chosen` is the plan to save."""

    def __init__(
        self,
        model: OnnxModel,
        path: Path | None,
        output: Path | None,
        options: Options,
        on_step: OnStep,
    ) -> None:
        self._file = path if options.keep is None else None  # which holds just this model
        model = model if options.keep is None else keeping(model, options.keep)
        self._model, self._path, self._options, self._on_step = model, path, options, on_step
        self._scratch = None if output is None else output.parent
        self._start(removes_rows=True)

    def _start(self, *, removes_rows: bool) -> None:
        self._module, options = import_named(self._model, self._path), self._options
        self._asked = asked = Asked(options, self._module, self._model)
        self._may_run, self._checks = can_measure() and not options.predict_only, asked.checks
        self._original_fits, self._keeps_original = options.original_fits, False
        self._naming = Naming.APART
        self._checked: list[CheckedRun] = []
        self._state: State | None = None
        self._predicted = 0
        self._predicted_after = 0  # where the result is no state's, as the planner would write it
        self._notes: list[str] = []
        merging = None if asked.policy.may_merge is None else asked.policy.name
        removes_rows &= asked.replayed is None or asked.replayed.removes_rows
        self.chosen = stored.Plan(asked.fingerprint, {}, (), False, merging, removes_rows)
        self._skip_check_at_fixed_sizes()

    def run(self) -> Report:
        self._on_step("optimizing")
        if self._keeps_existing_plan():
            self._keeps_original, counts = True, count_operators(self._module)
            return Report(counts, counts, notes=self._notes)
        self._program = program = OnnxProgram(
            self._module, self._asked.merging(), removes_rows=self.chosen.removes_rows
        )
        removed, memory, report = program.removed_rows(self._sample), self._plan(), program.report()
        if removed and self._keeps_original and memory is None:
            self._start(removes_rows=False)
            self._notes.append("Wasted rows stay: without them, the model needs more memory.")
            return self.run()
        report.removed_rows = removed
        if self._keeps_original:
            report = Report(report.before, report.before)
        elif removed and self._asked.feeds is None and input_sizes(self._module):
            self._notes.append(
                f"Arithmetic is counted at {LIKELY_SIZES}; --input-shape sets others."
            )
        report.memory, report.notes = memory, [*self._notes, *rounding_notes(self._state)]
        if self._options.details or self._options.predict_only:
            from tensorcse.driver.details import details

            states = (None, self._state) if self._asked.feeds is None else self._before_and_after
            merges = () if self._keeps_original else program.changes.merges
            report.details = details(self._module.dialect, self._unplanned, merges, *states)
        return report

    def _sample(self) -> Sample:
        if self._asked.feeds is None:
            return likely_sample(self._module)
        return sample_of(self._module, self._asked.shapes())

    def _keeps_existing_plan(self) -> bool:
        """Simplifying would undo fences, and loops hide the sizes that a new plan would need."""
        marks, budget = plan_marks(self._model), self._options.budget
        if not marks:
            return False
        if LOOP_MARK not in marks and (budget is not None or self._asked.replayed):
            self._notes.append("The model's earlier memory plan was replaced.")
            return False
        if self._options.predict_only:
            raise InputError(
                f"{self._path}: carries a memory plan; explain its original, with --plan"
            )
        if budget is not None:
            found = None
            if self._may_run:
                with advising_real_inputs():
                    bench, original = Bench(self._model, self._file), Request("original", None, 0)
                    (found,) = bench.run([original], self._asked.feeds or {})
            if found is None or found.working > budget.in_bytes(found.working):
                has = "" if found is None else f", which needs {show_bytes(found.working)}"
                raise BudgetError(
                    f"the model already carries a memory plan{has}; start from its original"
                )
        self._notes.append("The model already carries a memory plan, and was left as it is.")
        return True

    def _plan(self) -> MemoryReport | None:
        asked, program, shapes = self._asked, self._program, self._asked.shapes()
        if asked.feeds is not None:
            self._predicted = program.original_need(shapes)
            self.chosen = replace(self.chosen, input_shapes=shapes)
        if self._options.budget is None and not asked.replays_moves:
            if asked.policy.may_merge is None:
                self._do_no_harm(None if asked.feeds is None else sample_of(self._module, shapes))
            return None
        problem = program.problem(shapes, asked.feeds if self._may_run else None)
        predicted = self._predicted
        if problem.depends_on_data:  # sizes that the original's own types leave open
            predicted = Outcome.of(State.initial(problem)).predicted
        if asked.replayed is None:
            state, report = self._meet_budget(problem, predicted)
        elif asked.replayed.moves == stored.AS_IT_WAS:
            state, report = None, _unchanged(None, predicted, problem, "replay")
        else:
            state = asked.replayed.replay(problem)
            report = memory_report(Outcome.of(state), None, predicted, "replay")
        moves = stored.AS_IT_WAS if state is None else state.moves
        self.chosen = replace(self.chosen, moves=moves, for_budget=True)
        if state is None:
            self._keep_original()
        else:
            self._state, self._module.main = state, problem.runtime.lower(state.planned())
        return report

    def _do_no_harm(self, sample: Sample | None) -> None:
        runtime = self._program.runtime
        if (candidate := harmless(runtime, self._program.as_loaded, sample)) is None:
            self._keep_original()
            return
        self._module.main, self._naming = candidate.function, candidate.naming
        self._state = candidate.state
        if self._state and (count := len(self._state.planned().recomputed)):
            self._notes.append(f"{count} repeats were kept apart: sharing would cost memory.")
        if sample is not None:
            written = runtime.allocations(candidate.function, candidate.naming)
            self._predicted_after = written.working_memory(sample)

    def _keep_original(self) -> None:
        self._keeps_original, self._predicted_after = True, self._predicted
        self._notes.append("The model was left as it is: simplified, it needs more memory.")

    def result(self) -> OnnxModel:
        """After `run`."""
        if self._keeps_original:
            return self._model
        # For a budget, the same file as was measured: the order within each loop counts too.
        with naming_file(self._path):
            return export_onnx(
                self._module, as_run_order=self.chosen.for_budget, naming=self._naming
            )

    def _meet_budget(
        self, problem: OnnxProblem, predicted: int
    ) -> tuple[State | None, MemoryReport]:
        """No state if the original is within the budget, and no plan is as lean."""
        from tensorcse.targets.onnxruntime.target import OnnxTarget

        budget, bench = self._options.budget, Bench(self._model, self._file, self._scratch)
        assert budget is not None
        target = OnnxTarget(problem, bench, self._asked.feeds or {}, predicted)
        trials, measured = Trials(target, self._on_step, measures=self._may_run), None
        if self._may_run:
            with advising_real_inputs():
                measured = trials.original()
            self._checks, self._original_fits = True, measured is not None
        elif not self._options.predict_only:
            self._notes.append(
                "Nothing was measured: that needs Linux and the 'onnxruntime' extra."
            )
        need = predicted if measured is None else measured
        if not self._original_fits:
            self._notes.append(
                "The original does not fit in this machine, so its need is predicted, "
                "and a percentage refers to that."
            )
            self._skip_check_at_fixed_sizes()
        limit = None if budget.is_least else budget.in_bytes(need)
        try:
            met = self._first_checked(
                BudgetSearch(trials, self._asked.policy), problem, budget, need
            )
        except BudgetError:
            if limit is None or limit < need:
                raise
        else:
            if met.need <= target.ceiling(need):
                report = memory_report(met.plan, limit, need, met.policy.name)
                report.optimized, report.optimized_measured = met.need, self._may_run
                report.original_measured = measured is not None
                return met.plan.state, report
        report, self._checked = _unchanged(limit, need, problem, self._asked.policy.name), []
        report.original_measured = report.optimized_measured = measured is not None
        return None, report

    def _first_checked(
        self, search: BudgetSearch[Outcome], problem: OnnxProblem, budget: Budget, need: int
    ) -> Met[Outcome]:
        failures: list[CheckError] = []
        while len(failures) < _MAX_FAILED_CHECKS:
            try:
                met = search.meet(budget, need)
                if self._checks:
                    self.check(problem.export(met.plan.state), None)
            except CheckError as error:  # some models amplify how a kernel rounds on a piece
                failures.append(error)
                search.reject(met.plan)
            except BudgetError:
                if not failures:
                    raise
                break
            else:
                return met
        raise failures[0]

    @property
    def _unplanned(self) -> Function:
        return self._program.as_loaded if self._keeps_original else self._program.function

    @cached_property
    def _before_and_after(self) -> tuple[State, State]:
        """After `run`, with a sample."""
        runtime, sample = self._program.runtime, sample_of(self._module, self._asked.shapes())
        after = self._state or State.initial(Problem(self._unplanned, runtime, sample))
        return State.initial(Problem(self._program.as_loaded, runtime, after.problem.sample)), after

    def explanation(self, report: Report) -> Explanation:
        from tensorcse.report.explanation import Explanation, Prediction

        start, end = self._before_and_after
        before, after = start.problem.timing.unplanned, Outcome.of(end)
        problem, shapes = end.problem, self._asked.shapes()
        if unknown := unknown_sizes(problem):
            report.notes.append(
                f"The sizes of {unknown} values depend on data or on unknown operators, and count "
                "as 1: the true figures are higher."
            )
        return Explanation(
            Prediction(1e3 * before, self._predicted),
            Prediction(1e3 * after.seconds, self._predicted_after or after.predicted),
            shapes,
            problem.cost.source,
            report,
        )

    def _skip_check_at_fixed_sizes(self) -> None:
        if not self._original_fits and not input_sizes(self._module):
            self._notes.append("The original's sizes are fixed, so outputs could not be compared.")
            self._checks = False

    def check(self, result: OnnxModel, staged: Path | None) -> list[CheckedRun]:
        """A plan for a budget has been checked already, when it was chosen."""
        if self._checks and not self._checked:
            from tensorcse.check.checker import Checker

            fits = self._original_fits
            inputs, shapes = (self._asked.given, self._asked.given_shapes) if fits else (None, {})
            checker = Checker(
                self._model,
                self._path,
                inputs,
                shapes,
                self._on_step,
                large=fits,
                is_edited=self._file is None,
            )
            self._checked = checker.run(result, staged)
        return self._checked


def plan_marks(model: OnnxModel) -> set[str]:
    return {node.doc_string for node in model.proto.graph.node} & {FENCE_MARK, LOOP_MARK}


@contextmanager
def advising_real_inputs() -> Iterator[None]:
    try:
        yield
    except measuring.ModelRejectedError as error:
        from tensorcse.check.checker import ADVICE

        raise InputError(f"{error}; {ADVICE}") from error


def _unchanged(budget: int | None, need: int, problem: Problem, policy: str) -> MemoryReport:
    return MemoryReport(budget, need, need, 0, 0, 1.0, problem.cost.source, policy)
