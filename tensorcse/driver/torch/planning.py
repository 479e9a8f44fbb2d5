"""Plans the memory of an imported PyTorch graph, with a budget or without."""

import hashlib
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import fx

from tensorcse.cost import profiles
from tensorcse.dialects.aten import AtenDialect, calls, layouts, tables
from tensorcse.driver.budget import shortfall
from tensorcse.driver.capture import save_graph
from tensorcse.driver.details import details
from tensorcse.driver.pipeline import Simplified, memory_report, rounding_notes
from tensorcse.driver.torch.ranges import Fit, MakeRuntime, Request, fit, is_rank
from tensorcse.driver.torch.traffic import Sizes
from tensorcse.errors import InputError
from tensorcse.exporters.fx import export_in_place
from tensorcse.importers.fx import Runtime, import_graph
from tensorcse.importers.fx_types import traced_sizes
from tensorcse.ir.dialect import Permit
from tensorcse.ir.program import Atom, Binding, Function, Module, Var, boundary_of
from tensorcse.ir.sample import Sample
from tensorcse.passes.cse import MayMerge
from tensorcse.passes.lifting import rewire, snapshot
from tensorcse.plan import sharing
from tensorcse.plan.budget import Budget
from tensorcse.plan.no_harm import allowance, keep_apart
from tensorcse.plan.policies import find_policy
from tensorcse.plan.problem import Problem
from tensorcse.plan.state import State
from tensorcse.report import MemoryReport, Report
from tensorcse.report.details import Details
from tensorcse.support.text import show_bytes
from tensorcse.targets.torch.eager.runtime import EagerRuntime
from tensorcse.targets.torch.rows import AtenSetting
from tensorcse.targets.torch.training.early_gradients import with_early_gradients

_NOTABLE = 1.05  # of one need over another


class StockIsEnoughError(Exception):
    """Ends a compilation where the runtime does as well by itself."""


class TorchPlanning:
    """Serves one call of a backend or of `optimize`."""

    def __init__(
        self, runtime: MakeRuntime, budget: object, policy: object = None, capture: object = None
    ) -> None:
        self._runtime, self.policy = runtime, find_policy(policy)
        if not isinstance(capture, str | os.PathLike | None):
            raise InputError(f"the option 'capture' must be a folder, not {capture!r}")
        self.capture = None if capture is None else Path(capture).expanduser()
        self.budget = None if budget is None else Budget.parse(budget)
        self.warnings: list[str] = []
        self.detailed = False
        self.sizes: Sizes | None = None
        self.share = 1.0
        self.plain_need: int | None = None
        self.fit: Fit | None = None
        self._state: State | None = None
        self._merges: Sequence[tuple[Binding, Binding]] = ()

    def identity(self) -> object:
        """All that a result depends on besides the graph and this package, for caches."""
        files = sorted(profiles.folder().glob("inductor-*.json"))
        digests = [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]
        threads = torch.get_num_threads()
        return self.budget, self.share, self.policy.identity(), digests, threads, is_rank()

    def rewrite(self, graph: fx.GraphModule, runtime: Runtime) -> tuple[Module, Report]:
        """In place."""
        module, report = self.optimize(graph, runtime)
        export_in_place(module)
        return module, report

    def optimize(
        self, graph: fx.GraphModule, runtime: Runtime, *, for_inference: bool = False
    ) -> tuple[Module, Report]:
        module = (load := partial(import_graph, graph, runtime))()
        rows = partial(AtenSetting, model=self._runtime, kind=runtime, keeps_gaps=not self.budget)
        training = module.dialect.differentiated and not for_inference
        merging = self.policy.may_merge and self.policy.merging(Sample(traced_sizes(module.main)))
        report, original = self._optimize(module, merging, rows, training=training)
        if training and not merging and report.merged:
            most = sharing.harmless_merging(original, module, load, self._model)
            if most is not None:
                merging = sharing.at_most(most, self._model(module := load())[1])
                report, original = self._optimize(module, merging, rows, training=True)
        if self.budget is None and self.plain_need is not None:
            plain, traced = self._needs(module, original)
            if traced > allowance(plain):
                raise StockIsEnoughError
        return module, report

    def _needs(self, module: Module, original: Function) -> tuple[int, int]:
        """Of the user's program as it is, and of the function that it was traced to."""
        state = State.initial(Problem(original, *self._model(module)))
        workspace = max((step.usage.workspace for step in state.steps.values()), default=0)
        return (self.plain_need or 0) + workspace, state.peak

    def _model(self, module: Module) -> tuple[EagerRuntime, Sample]:
        return self._runtime(module, sample := Sample(traced_sizes(module.main))), sample

    def _optimize(
        self,
        module: Module,
        merging: MayMerge | None,
        rows: Callable[[Module], AtenSetting],
        *,
        training: bool,
    ) -> tuple[Report, Function]:
        program, self._state = Simplified(module, None, merging, rows), None
        removed = program.removed_rows(lambda: Sample(traced_sizes(program.original)))
        memory = None if training else self._plan(module, program.original)
        report, self._merges = program.report(), program.changes.merges
        report.memory, report.notes = memory, rounding_notes(self._state)
        planned = self._state.problem.function.bindings if self._state else ()
        if set(program.original.bindings).isdisjoint(planned):  # else it is the last resort
            report.removed_rows = removed
        if self.detailed:
            report.details = self._details(program, training=training)
        return report, program.original

    def _details(self, program: Simplified, *, training: bool) -> Details:
        module, functions = program.module, (program.original, program.function)
        if training:  # its memory is known only once it is split
            return details(module.dialect, program.function, self._merges, None, None)
        sample = self._state.problem.sample if self._state else Sample(traced_sizes(functions[0]))
        runtime = self._runtime(module, sample)
        before, after = (State.initial(Problem(each, runtime, sample)) for each in functions)
        return details(module.dialect, program.function, self._merges, before, self._state or after)

    def _plan(self, module: Module, original: Function) -> MemoryReport | None:
        sample = Sample(traced_sizes(original))
        if self.capture is not None:
            save_graph(replace(module, main=with_private_reshapes(module)), sample, self.capture)
        if self.budget is None:
            if self.policy.may_merge is not None:
                return None
            runtime = self._runtime(module, sample)
            self._state = state = keep_apart(original, runtime, sample, search=True)
            if state is not None:
                module.main = runtime.lower(state.planned())
            return None
        program = with_private_reshapes(module)
        found = self._meet(module, original, lambda _: [program])
        if found.outcome.state.moves or found.runtime.always_lowers:
            module.main = found.runtime.lower(found.outcome.state.planned())
        return self.memory_report()

    def plan_training(self, module: Module, passes: Function, report: Report) -> Function:
        def programs(sample: Sample) -> list[Function]:
            assert isinstance(module.dialect, AtenDialect)
            early = with_early_gradients(passes, module.dialect, sample)
            return [passes] if early is None else [passes, early]

        found = self._meet(module, passes, programs)
        state, report.memory = found.outcome.state, self.memory_report()
        if boundary_of(state.problem.function) != boundary_of(passes):
            report.notes.append(
                "The first gradients are made in the forward pass, and scaled later."
            )
        report.notes += rounding_notes(state)
        if self.detailed:
            before = State.initial(Problem(passes, found.runtime, state.problem.sample))
            report.details = details(module.dialect, module.main, self._merges, before, state)
        return found.runtime.lower(state.planned())

    def _meet(
        self, module: Module, original: Function, programs: Callable[[Sample], list[Function]]
    ) -> Fit:
        assert self.budget is not None
        given = self._runtime, self.budget, self.policy, self.sizes, self.share
        request = Request(module, original, programs, *given)
        if self.plain_need is not None:
            plain, traced = self._needs(module, original)
            request.plain_share = plain / traced if _NOTABLE * plain < traced else 1.0
        self.fit = found = fit(request)
        self._state = found.outcome.state
        if found.limit is not None and not found.is_met:
            least = f"{show_bytes(found.outcome.predicted)} (predicted), which is used"
            self.warnings.append(shortfall(found.limit, least) + found.outcome.largest_tensor())
        if found.is_stock:
            raise StockIsEnoughError
        return found

    def memory_report(self) -> MemoryReport:
        assert self.fit is not None
        return memory_report(self.fit.outcome, self.fit.limit, self.fit.original, self.policy.name)

    def warn(self) -> None:
        while self.warnings:
            warnings.warn(f"tensorcse: {self.warnings.pop(0)}", stacklevel=3)


def runtime_for_text(module: Module) -> EagerRuntime:
    """For a graph that was captured, and has been parsed again."""
    for function in module.functions():
        for var in (*function.params, *(var for b in function.bindings for var in b.defines())):
            var.type = var.type._replace(layout=layouts.from_text(var.type.layout))
    from tensorcse.targets.torch.inductor.steering import SteeredRuntime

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
