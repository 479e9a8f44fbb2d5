"""Plans the memory of an imported PyTorch graph, with a budget or without."""

from __future__ import annotations

import hashlib
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from tensorcse.cost import profiles
from tensorcse.dialects.aten import calls, layouts, tables
from tensorcse.dialects.aten.early_gradients import with_early_gradients
from tensorcse.errors import InputError
from tensorcse.importers.fx_types import traced_sizes
from tensorcse.ir.axes import CHUNKED
from tensorcse.ir.dialect import Permit
from tensorcse.ir.program import Atom, Binding, Function, Module, Var
from tensorcse.passes.lifting import rewire, snapshot
from tensorcse.pipeline import Merges, optimize_module
from tensorcse.plan import graphs
from tensorcse.plan.budget import Budget
from tensorcse.plan.details import details
from tensorcse.plan.no_harm import keep_apart
from tensorcse.plan.planner import Planner
from tensorcse.plan.policies import find_policy
from tensorcse.plan.problem import Problem
from tensorcse.plan.sample import Sample
from tensorcse.plan.state import State
from tensorcse.plan.training import TrainingPlanner
from tensorcse.report import MemoryReport, Report
from tensorcse.report.details import Details
from tensorcse.report.text import show_bytes
from tensorcse.runtimes.eager_memory import EagerRuntime
from tensorcse.runtimes.inductor_steering import SteeredRuntime

_MOST_TRAINING_PIECES = 16  # each rewrites the sums of its region


class TorchPlanning:
    """Serves one call of a backend or of `optimize`."""

    def __init__(
        self,
        runtime: Callable[[Module, Sample], EagerRuntime],
        budget: object,
        policy: object = None,
        capture: object = None,
    ) -> None:
        self._runtime, self.policy = runtime, find_policy(policy)
        if not isinstance(capture, str | os.PathLike | None):
            raise InputError(f"the option 'capture' must be a folder, not {capture!r}")
        self.capture = None if capture is None else Path(capture).expanduser()
        self.budget = None if budget is None else Budget.parse(budget)
        self.warnings: list[str] = []
        self.detailed = False
        self._state: State | None = None
        self._merges: Merges = ()

    def identity(self) -> object:
        """All that a result depends on besides the graph and this package, for caches."""
        files = sorted(profiles.folder().glob("inductor-*.json"))
        digests = [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]
        return self.budget, self.policy.identity(), digests, torch.get_num_threads(), _is_rank()

    def optimize(self, module: Module, *, training: bool) -> Report:
        merging = self.policy.may_merge and self.policy.merging(Sample(traced_sizes(module.main)))
        functions: list[Function] = []

        def plan(original: Function) -> MemoryReport | None:
            functions[:], self._state = (original, module.main), None
            return None if training else self._plan(module, original)

        def detail(merges: Merges) -> Details:
            self._merges = merges
            if training:  # its memory is known only once it is split
                return details(module.dialect, functions[1], merges, None, None)
            runtime = self._runtime(module, sample := Sample(traced_sizes(functions[0])))
            before, after = (State.initial(Problem(each, runtime, sample)) for each in functions)
            return details(module.dialect, functions[1], merges, before, self._state or after)

        return optimize_module(module, plan, merging, detail if self.detailed else None)

    def _plan(self, module: Module, original: Function) -> MemoryReport | None:
        sample = Sample(traced_sizes(original))
        runtime = self._runtime(module, sample)
        if self.capture is not None:
            graphs.save(replace(module, main=with_private_reshapes(module)), sample, self.capture)
        if self.budget is None:
            if self.policy.may_merge is not None:
                return None
            self._state = state = keep_apart(original, runtime, sample, search=True)
            if state is not None:
                module.main = runtime.realize(state.planned())
            return None
        need = runtime.unplanned_memory(original, sample)
        problem = Problem(with_private_reshapes(module), runtime, sample)
        state, report = self._meet([Planner(problem, self.policy)], need, runtime.margin)
        if state.moves or runtime.always_realizes:
            module.main = runtime.realize(state.planned())
        return report

    def plan_training(self, module: Module, passes: Function, report: Report) -> Function:
        sample = Sample(traced_sizes(module.main))
        runtime = self._runtime(module, sample)
        runtime.most_pieces = _MOST_TRAINING_PIECES
        early = with_early_gradients(passes, runtime.dialect, sample)
        problems = [Problem(each, runtime, sample) for each in (passes, early) if each]
        if _is_rank():
            for problem in problems:  # so that ranks on different machines agree
                problem.cost = profiles.default(runtime.name, runtime.device)
        need = runtime.unplanned_memory(passes, sample)
        planners = [TrainingPlanner(problem, self.policy) for problem in problems]
        state, report.memory = self._meet(planners, need, runtime.margin)
        if state.problem is not problems[0]:
            report.notes.append(
                "The first gradients are made in the forward pass, and scaled later."
            )
        regions = [b.origin for b in state.slots if b is not None and b.op == CHUNKED]
        if sums := sum(var not in region.cuts for region in regions for var in region.outputs):
            report.notes.append(f"{sums} sums are added up piece by piece, and round differently.")
        if self.detailed:
            report.details = details(
                module.dialect, module.main, self._merges, State.initial(problems[0]), state
            )
        return runtime.realize(state.planned())

    def _meet(
        self, planners: Sequence[Planner], need: int, margin: float
    ) -> tuple[State, MemoryReport]:
        """The planners are for programs with the same results, the original first."""
        assert self.budget is not None
        limit = None if self.budget.is_least else self.budget.in_bytes(need)
        aim = (limit or 0) * margin
        if planners[0].unplanned.predicted <= aim:
            planners = planners[:1]
        found = [each.within(aim, exact=True) if limit else each.least() for each in planners]
        enough = max(aim, 1.02 * min(each.predicted for each in found))
        outcome = min(found, key=lambda each: (max(each.predicted, enough), each.seconds))
        if limit is not None and outcome.predicted > limit:
            least = f"{show_bytes(outcome.predicted)} (predicted), which is used"
            self.warnings.append(outcome.shortfall(limit, least))
        self._state = outcome.state
        return outcome.state, outcome.report(limit, need, self.policy.name)

    def warn(self) -> None:
        while self.warnings:
            warnings.warn(f"tensorcse: {self.warnings.pop(0)}", stacklevel=3)


def _is_rank() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def runtime_for_text(module: Module) -> EagerRuntime:
    """For a graph that was captured, and has been parsed again."""
    for function in module.functions():
        for var in (*function.params, *(var for b in function.bindings for var in b.defines())):
            var.type = var.type._replace(layout=layouts.from_text(var.type.layout))
    runtime = SteeredRuntime if module.dialect.settings["inductor"] else EagerRuntime
    return runtime(module, Sample({}))


def with_private_reshapes(module: Module) -> Function:
    """A view for each reader, which a region can take in where it could not slice a shared one."""
    function, dialect = snapshot(module.main), module.dialect
    views: dict[Atom, Binding] = {}
    taken: set[Atom] = set()
    bindings = []
    for binding in function.bindings:
        copies: dict[Atom, Atom] = {}
        for atom in dict.fromkeys(binding.uses()):
            if isinstance(atom, Var) and atom in views and atom in taken:
                copy = copies[atom] = Var(atom.type, atom.name, atom.origin)
                bindings.append(replace(views[atom], results=[copy]))
            taken.add(atom)
        rewire(binding, lambda atom: copies.get(atom, atom))  # noqa: B023 - called at once
        bindings.append(binding)
        if dialect.writes(binding) or dialect.is_barrier(binding):
            views.clear()
        is_reshape = calls.operator_name(binding) in tables.RESHAPES and dialect.is_view(binding)
        if is_reshape and Permit.DUPLICATE in dialect.permits(binding):
            views.update(dict.fromkeys(binding.defines(), binding))
    return replace(function, bindings=bindings)
