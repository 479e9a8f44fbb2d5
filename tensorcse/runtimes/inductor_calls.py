"""The peak of a training graph, where Inductor puts many generated kernels into one call.

Formulas of one size that share a buffer are fused, which pulls the inputs of the later ones
forward. Generated kernels in a row then become one call, whose buffers all exist at once.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Set
from itertools import groupby

from tensorcse.ir.program import BOUNDARY, Atom, Binding, Function
from tensorcse.plan.runtime import Holding, Usage
from tensorcse.plan.sample import Sample
from tensorcse.plan.state import State

FUSION_DISTANCE = 64  # in kernels


def fused_order(
    function: Function,
    usages: Mapping[Binding, Usage],
    reads: Mapping[Binding, Set[Atom]],
    is_formula: Callable[[Binding], bool],
    sample: Sample,
) -> list[Binding]:
    """Each group runs in the place of its first member, after all that any member needs."""
    producers = {var: binding for binding in function.bindings for var in binding.defines()}
    groups: dict[Binding, list[Binding]] = {}
    touching: dict[tuple[Atom, int], tuple[int, Binding]] = {}
    behind: dict[Binding, frozenset[Binding]] = {}  # the open groups that it needs, directly or not
    through: dict[Binding, frozenset[Binding]] = {}  # those that it needs through another kernel
    opened: dict[Binding, int] = {}
    kernels = 0
    for binding in function.bindings:
        if binding.op == BOUNDARY:
            touching.clear()
        makers = [producers[atom] for atom in binding.uses() if atom in producers]
        behind[binding], through[binding] = (
            frozenset(g for m in makers for g in table[m] if kernels - opened[g] <= FUSION_DISTANCE)
            for table in (behind, through)
        )
        if usages[binding].holding is not Holding.OWN:
            continue
        kernels += 1
        if not is_formula(binding):
            through[binding] = behind[binding]
            continue
        size = math.prod(sample.shape(result := binding.defines()[0]))
        keys = [(a, size) for a in (*reads[binding], result) if math.prod(sample.shape(a)) == size]
        near = sorted((touching[key] for key in keys if key in touching), key=lambda pair: pair[0])
        free = (
            g for at, g in near if kernels - at <= FUSION_DISTANCE and g not in through[binding]
        )
        first = next(free, binding)
        groups.setdefault(first, []).append(binding)
        through[binding] |= behind[binding] - {first}
        behind[binding] |= {first}
        touching.update(dict.fromkeys(keys, (opened.setdefault(first, kernels), first)))
    placed: dict[Binding, None] = {}

    def place(pending: list[Binding], *, wanted: Callable[[Binding], bool]) -> None:
        seen = set()
        while pending:
            needs = (producers[atom] for atom in pending[-1].uses() if atom in producers)
            if need := next((b for b in needs if b not in placed and b not in seen), None):
                pending.append(need)
            else:
                seen.add(done := pending.pop())
                if wanted(done):
                    placed.setdefault(done)

    for binding in function.bindings:
        group = groups.get(binding, [binding])
        if len(group) > 1:
            place(group[::-1], wanted=lambda each: binding not in behind[each])  # noqa: B023 - called at once
        place(group[::-1], wanted=lambda _: True)
    return list(placed)


def peak_of_calls(state: State, is_generated: Callable[[Binding], bool]) -> int:
    """Within such a call nothing is overwritten, and what only its kernels read is never stored."""
    kernels = [
        slot
        for slot, binding in enumerate(state.slots)
        if binding is not None and state.steps[binding].usage.holding is Holding.OWN
    ]
    peak = 0.0
    for generated, run in groupby(kernels, lambda slot: is_generated(state.binding(slot))):
        slots = list(run)
        if not generated or len(slots) == 1:
            peak = max(peak, *state.live[slots])
            continue
        made = state.buffers_of(var for slot in slots for var in state.binding(slot).defines())
        stored = sum(buffer.nbytes for buffer in made if state.ends[buffer] > slots[-1])
        peak = max(peak, (state.held[slots[0] - 1] if slots[0] else 0) + stored)
    return int(peak)
