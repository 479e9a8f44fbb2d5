"""What a user's options ask of the planner and of the check, for one ONNX model."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tensorcse.check.signature import Feeds, load_feeds, require_shapes, signature_of
from tensorcse.driver.pipeline import Merges
from tensorcse.errors import BudgetError, CheckError, InputError
from tensorcse.ir.program import Function, Module
from tensorcse.onnx_files.model import OnnxModel
from tensorcse.onnx_files.reading import naming
from tensorcse.passes.cse import MayMerge
from tensorcse.plan import stored
from tensorcse.plan.planner import Outcome
from tensorcse.plan.policies import NAMES, find_policy
from tensorcse.plan.policies.base import Policy
from tensorcse.plan.problem import Problem
from tensorcse.plan.state import State
from tensorcse.report import CheckedRun, MemoryReport, Report
from tensorcse.support.text import show_bytes
from tensorcse.targets.onnxruntime.export import export_onnx
from tensorcse.targets.onnxruntime.lowering.assumptions import input_sizes
from tensorcse.targets.onnxruntime.lowering.fences import FENCE_MARK
from tensorcse.targets.onnxruntime.lowering.loops import LOOP_MARK
from tensorcse.targets.onnxruntime.lowering.runtime import OnnxRuntime
from tensorcse.targets.onnxruntime.memory.shapes import Naming
from tensorcse.targets.onnxruntime.no_harm import Candidate, harmless
from tensorcse.targets.onnxruntime.problem import (
    OnnxProblem,
    default_shapes,
    nominal_shapes,
    sample_of,
    unknown_sizes,
)
from tensorcse.targets.onnxruntime.running.measuring import can_measure
from tensorcse.targets.onnxruntime.running.session import require_installed
from tensorcse.targets.onnxruntime.source import as_loaded

if TYPE_CHECKING:
    from tensorcse.driver.budget import BudgetSearch
    from tensorcse.driver.onnx.optimizing import OnStep, Options
    from tensorcse.plan.budget import Budget
    from tensorcse.report.details import Details
    from tensorcse.report.explanation import Explanation

_MAX_FAILED_CHECKS = 8


class MemoryJob:
    """Refuses bad options when it is made, before any long work. Imports only what they need."""

    def __init__(
        self,
        module: Module,
        model: OnnxModel,
        path: Path | None,
        output: Path | None,
        options: Options,
        on_step: OnStep,
    ) -> None:
        self._module, self._model, self._path = module, model, path
        self._options, self._on_step = options, on_step
        self._scratch = None if output is None else output.parent
        self._original_fits, self._keeps_original = options.original_fits, False
        self._naming = Naming.APART
        self._checked: list[CheckedRun] = []
        self._state: State | None = None
        self._predicted_after = 0  # where the result is no state's, as the planner would write it
        self.notes: list[str] = []
        self._policy, plan = _policy_and_plan(options)
        if options.budget is not None and plan is not None:
            raise InputError("a saved plan has its own memory need; leave the budget out")
        signature = signature_of(model.proto)
        self._given = None if options.inputs is None else load_feeds(signature, options.inputs)
        self._asked = require_shapes(signature, options.input_shapes)
        self._may_run = can_measure() and not options.predict_only
        self._needs_sample = options.budget is not None or options.predict_only
        self._checks = (options.check or self._given is not None) and not options.predict_only
        if self._checks:
            require_installed()
        wanted = plan is not None or options.save_plan is not None
        self.chosen = stored.Plan(stored.fingerprint(module.main) if wanted else "", {}, ())
        self._replayed = None if plan is None else self._load(plan)
        if self._replayed is not None:
            self._policy = find_policy(self._replayed.merging)
        if self._policy.may_merge is not None:
            self.chosen = replace(self.chosen, merging=self._policy.name)
        self._feeds = self._sample_feeds()
        self._skip_check_at_fixed_sizes()
        if self._replayed and self._replayed.for_budget and self._feeds is None:
            raise InputError(f"{plan}: the plan does not fit this model's inputs")

    def _load(self, path: Path) -> stored.Plan:
        plan = stored.load(path)
        if plan.model != self.chosen.model:
            raise InputError(f"{path}: the plan was made for another model")
        with naming(f"{path}: the plan does not fit this model's"):
            require_shapes(signature_of(self._model.proto), plan.input_shapes)
        return plan

    def _sample_feeds(self) -> Feeds | None:
        """The inputs to plan for. A budget or a prediction cannot do without."""
        shapes = self._asked if self._replayed is None else self._replayed.input_shapes
        if self._given is not None and not shapes:
            return self._given
        if not (shapes or self._needs_sample or self._replayed or self._options.details):
            return None
        from tensorcse.check.samples import sample_feeds

        given = {name: np.shape(value) for name, value in (self._given or {}).items()}
        if given and all(given.get(name) == shape for name, shape in shapes.items()):
            return self._given
        try:
            return sample_feeds(self._model.proto, shapes)
        except InputError:
            if self._needs_sample and not (self._replayed and self._replayed.for_budget):
                raise
            return None

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        arrays = {n: v.shape for n, v in (self._feeds or {}).items() if isinstance(v, np.ndarray)}
        shapes = default_shapes(self._module) | arrays
        needed = {param.name for param, _ in input_sizes(self._module).values()}
        return {name: shape for name, shape in shapes.items() if name in needed or name in arrays}

    def keeps_existing_plan(self) -> bool:
        """Simplifying would undo fences, and loops hide the sizes that a new plan would need."""
        marks = plan_marks(self._model)
        budget = self._options.budget
        if not marks or (LOOP_MARK not in marks and (budget is not None or self._replayed)):
            self.notes += ["The model's earlier memory plan was replaced."] * bool(marks)
            return False
        if budget is not None and not self._options.predict_only:
            from tensorcse.driver.budget import Scale

            scale = Scale(self._feeds or {}, None)
            need = scale.original(self._model, self._path, 0) if self._may_run else None
            if need is None or need > budget.in_bytes(need):
                has = "" if need is None else f", which needs {show_bytes(need)}"
                raise BudgetError(
                    f"the model already carries a memory plan{has}; start from its original"
                )
        self.notes.append("The model already carries a memory plan, and was left as it is.")
        return True

    def merging(self) -> MayMerge | None:
        if self._policy.may_merge is None:
            return None
        shapes = nominal_shapes(self._module) | self._shapes()
        return self._policy.merging(sample_of(self._module, shapes))

    def plan(self, original: Function) -> MemoryReport | None:
        module, shapes = self._module, self._shapes()
        self._simplified = module.main
        runtime, sample = (
            OnnxRuntime(module),
            None if self._feeds is None else sample_of(module, shapes),
        )
        self._original = as_loaded(original, runtime)
        self._predicted = predicted = (
            runtime.unplanned_memory(self._original, sample) if sample else 0
        )
        self.chosen = replace(self.chosen, input_shapes=shapes if sample else {})
        replaying = self._replayed is not None and self._replayed.for_budget
        if self._options.budget is None and not replaying:
            if self._policy.may_merge is None:
                self._take(candidate := harmless(runtime, self._original, sample))
                if candidate is not None and sample is not None:
                    written = runtime.allocations(candidate.function, candidate.naming)
                    self._predicted_after = written.working_memory(sample)
            return None
        problem = OnnxProblem(module, shapes, self._feeds if self._may_run else None)
        if problem.depends_on_data:  # sizes that the original's own types leave open
            predicted = Outcome.of(State.initial(problem)).predicted
        if self._replayed is None:
            state, report = self._meet_budget(problem, predicted)
        elif self._replayed.moves == stored.AS_IT_WAS:
            state, report = None, _unchanged(None, predicted, problem, "replay")
        else:
            state = self._replayed.replay(problem)
            report = Outcome.of(state).report(None, predicted, "replay")
        moves = stored.AS_IT_WAS if state is None else state.moves
        self.chosen = replace(self.chosen, moves=moves, for_budget=True)
        if state is None:
            self._take(None)
        else:
            self._state, module.main = state, problem.runtime.realize(state.planned())
        return report

    def _take(self, candidate: Candidate | None) -> None:
        if candidate is None:
            self._keeps_original, self._simplified = True, self._original
            self._predicted_after = self._predicted
            self.notes.append("The model was left as it is: simplified, it needs more memory.")
            return
        self._module.main, self._naming = candidate.function, candidate.naming
        self._state = candidate.state
        if self._state and (count := len(self._state.planned().recomputed)):
            self.notes.append(f"{count} repeats were kept apart: sharing would cost memory.")

    def result(self) -> OnnxModel:
        """After `plan`."""
        if self._keeps_original:
            return self._model
        # For a budget, the same file as was measured: the order within each loop counts too.
        return export_onnx(self._module, as_run_order=self.chosen.for_budget, naming=self._naming)

    def amended(self, report: Report) -> Report:
        """Nothing has been merged in an original that is kept."""
        if not self._keeps_original:
            return report
        return Report(report.before, report.before, memory=report.memory, details=report.details)

    def _meet_budget(
        self, problem: OnnxProblem, predicted: int
    ) -> tuple[State | None, MemoryReport]:
        """No state if the original is within the budget, and no plan is as lean."""
        from tensorcse.driver.budget import BudgetSearch, Scale, no_more_than

        budget = self._options.budget
        assert budget is not None
        scale = Scale(self._feeds or {}, self._scratch) if self._may_run else None
        measured = None
        if scale is None and not self._options.predict_only:
            self.notes.append("Nothing was measured: that needs Linux and the 'onnxruntime' extra.")
        elif scale is not None:
            self._on_step("measuring the original")
            measured = scale.original(self._model, self._path, predicted)
            self._checks, self._original_fits = True, measured is not None
        need = predicted if measured is None else measured
        if not self._original_fits:
            self.notes.append(
                "The original does not fit in this machine, so its need is predicted, "
                "and a percentage refers to that."
            )
            self._skip_check_at_fixed_sizes()

        def weigh(outcome: Outcome) -> int | None:
            return (
                scale.candidate(problem.export(outcome.state), outcome.predicted) if scale else None
            )

        search = BudgetSearch(problem, self._policy, weigh if scale else None, self._on_step)
        limit = None if budget.is_least else budget.in_bytes(need)
        try:
            outcome, report = self._first_checked(search, problem, budget, need)
        except BudgetError:
            if limit is None or limit < need:
                raise
        else:
            if report.optimized <= no_more_than(need):
                report.original_measured = measured is not None
                return outcome.state, report
        report, self._checked = _unchanged(limit, need, problem, self._policy.name), []
        report.original_measured = report.optimized_measured = measured is not None
        return None, report

    def _first_checked(
        self, search: BudgetSearch, problem: OnnxProblem, budget: Budget, need: int
    ) -> tuple[Outcome, MemoryReport]:
        failures: list[CheckError] = []
        while len(failures) < _MAX_FAILED_CHECKS:
            try:
                outcome, report = search.meet(budget, need)
                self.check(problem.export(outcome.state), None)
            except CheckError as error:  # some models amplify how a kernel rounds on a piece
                failures.append(error)
                search.reject(outcome)
            except BudgetError:
                if not failures:
                    raise
                break
            else:
                return outcome, report
        raise failures[0]

    @cached_property
    def _before_and_after(self) -> tuple[State, State]:
        """After `plan`, with a sample."""
        runtime, sample = OnnxRuntime(self._module), sample_of(self._module, self._shapes())
        after = self._state or State.initial(Problem(self._simplified, runtime, sample))
        return State.initial(Problem(self._original, runtime, after.problem.sample)), after

    def details(self, merges: Merges) -> Details:
        from tensorcse.driver.details import details

        states = (None, self._state) if self._feeds is None else self._before_and_after
        return details(
            self._module.dialect, self._simplified, () if self._keeps_original else merges, *states
        )

    def explanation(self, report: Report) -> Explanation:
        from tensorcse.report.explanation import Explanation, Prediction

        start, end = self._before_and_after
        before, after = start.problem.timing.unplanned, Outcome.of(end)
        problem, shapes = end.problem, self._shapes()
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
            self.notes.append("The original's sizes are fixed, so outputs could not be compared.")
            self._checks = False

    def check(self, result: OnnxModel, staged: Path | None) -> list[CheckedRun]:
        """A plan for a budget has been checked already, when it was chosen."""
        if self._checks and not self._checked:
            from tensorcse.check.checker import Checker

            fits = self._original_fits
            inputs, shapes = (self._given, self._asked) if fits else (None, {})
            checker = Checker(self._model, self._path, inputs, shapes, self._on_step, large=fits)
            self._checked = checker.run(result, staged)
        return self._checked


def plan_marks(model: OnnxModel) -> set[str]:
    return {node.doc_string for node in model.proto.graph.node} & {FENCE_MARK, LOOP_MARK}


def _policy_and_plan(options: Options) -> tuple[Policy, Path | None]:
    """Replay is chosen by a plan's file, under either option."""
    choice, plan = options.policy, options.plan
    if choice == "replay":
        if plan is None:
            raise InputError("the policy 'replay' needs the stored plan; pass --plan FILE.json")
        choice = None
    if choice is not None and plan is not None:
        raise InputError("a saved plan has made its choices; leave the policy out")
    if choice and isinstance(choice, str | os.PathLike) and choice not in NAMES:
        with suppress(InputError):  # as a policy, it gets its own message
            if stored.FORMAT.describes(stored.FORMAT.read(Path(choice))):
                plan, choice = Path(choice), None
    return find_policy(choice), plan


def _unchanged(budget: int | None, need: int, problem: Problem, policy: str) -> MemoryReport:
    return MemoryReport(budget, need, need, 0, 0, 1.0, problem.cost.source, policy)
