"""The steps between import and export, and their report: the same for every interface."""

from collections import Counter
from collections.abc import Callable

from tensorcse.ir.program import CALLEE, Module
from tensorcse.ir.sample import Sample
from tensorcse.passes.cse import MayMerge, Rewrites
from tensorcse.passes.lifting import lift, snapshot
from tensorcse.passes.rows import RowRemoval
from tensorcse.passes.rows.graph import Setting
from tensorcse.passes.simplify import simplify
from tensorcse.plan.planner import Outcome
from tensorcse.plan.state import State
from tensorcse.report import MemoryReport, RemovedRows, Report


class Simplified:
    """Rewrites `module` in place. A plan then replaces its main function.

    Attributes:
        original: The main function as it was, with types.
        function: The main function with all shared that may be.
    """

    def __init__(
        self,
        module: Module,
        rewrites: Rewrites | None = None,
        may_merge: MayMerge | None = None,
        rows: Callable[[Module], Setting] | None = None,
    ) -> None:
        """Without `rows`, every operator keeps all its rows."""
        self.module, self._before = module, count_operators(module)
        lift(module)
        self.original = snapshot(module.main)
        self._rows = rows and RowRemoval(rows)
        self.changes = simplify(module, rewrites, may_merge=may_merge, rows=self._rows)
        self.function = module.main

    def removed_rows(self, sample: Callable[[], Sample]) -> list[RemovedRows]:
        """Ask before planning, which may give the values other types."""
        if not (self._rows and self._rows.removed):
            return []
        dialect, sizes, found = self.module.dialect, sample(), []
        whole = sum(dialect.flops(binding, sizes.shape) for binding in self.original.bindings)
        for region in self._rows.removed:
            members = list({member.binding: member for member in region.members}.values())
            flops = sum(
                dialect.flops(m.binding, sizes.shape) * (1 - m.demand.share(sizes)) for m in members
            )
            first, last = (dialect.label(members[index].binding) for index in (0, -1))
            found.append(
                RemovedRows(
                    region.kind, first, last, len(members), round(flops), flops / (whole or 1)
                )
            )
        return sorted(found, key=lambda each: -each.flops)

    def report(self) -> Report:
        """Of the module as it is now."""
        changes, after = self.changes, count_operators(self.module)
        return Report(
            self._before, after, {**changes.merged}, {**changes.simplified}, {**changes.hoisted}
        )


def memory_report(outcome: Outcome, budget: int | None, original: int, policy: str) -> MemoryReport:
    state = outcome.state
    return MemoryReport(
        budget,
        original,
        outcome.predicted,
        len(state.regions),
        len(state.planned().recomputed),
        state.seconds / state.problem.timing.unplanned,
        state.problem.cost.source,
        policy,
    )


def rounding_notes(state: State | None) -> list[str]:
    regions = state.regions if state else ()
    sums = sum(cut is None for region in regions for _, cut in region.outputs)
    return [f"{sums} sums are added up piece by piece, and round differently."] if sums else []


def count_operators(module: Module) -> dict[str, int]:
    """A body counts at each place where it is written out; a named function counts once."""
    inside: dict[object, Counter[str]] = {}
    total: Counter[str] = Counter()
    for function in module.functions():
        counts = inside[function] = Counter(binding.op for binding in function.bindings)
        for body in (body for binding in function.bindings for body in binding.bodies):
            if body.role != CALLEE:
                counts.update(inside[body.function])
            elif body.function in inside:
                total.update(inside.pop(body.function))
    return dict((total + inside[module.main]).most_common())
