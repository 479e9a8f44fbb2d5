"""The steps between import and export, the same for every interface."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from tensorcse.ir.program import CALLEE, Binding, Function, Module
from tensorcse.passes.cse import MayMerge
from tensorcse.passes.lifting import lift, snapshot
from tensorcse.passes.simplify import simplify
from tensorcse.report import MemoryReport, Report

if TYPE_CHECKING:
    from tensorcse.report.details import Details

Merges = Sequence[tuple[Binding, Binding]]
"""Each repeat, with the binding that took its place."""
Planning = Callable[[Function], MemoryReport | None]
"""Gets the original's main function, with types, and may replace that of the module."""


def optimize_module(
    module: Module,
    planning: Planning = lambda _: None,
    may_merge: MayMerge | None = None,
    details: Callable[[Merges], Details] | None = None,
) -> Report:
    """Rewrite `module` in place."""
    before = count_operators(module)
    lift(module)
    original = snapshot(module.main)
    changes = simplify(module, may_merge=may_merge)
    memory = planning(original)
    return Report(
        before,
        count_operators(module),
        dict(changes.merged),
        dict(changes.simplified),
        dict(changes.hoisted),
        memory=memory,
        details=details(changes.merges) if details else None,
    )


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
