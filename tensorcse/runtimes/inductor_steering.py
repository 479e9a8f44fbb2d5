"""Under a budget Inductor is kept to the plan, so that its memory can be foreseen.

Left alone, it fuses kernels that lie far apart, which makes the later results early, and inlines
values that the plan stores, which holds their operands.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import accumulate, groupby
from typing import Any

import torch._inductor.test_operators  # noqa: F401 - registers _STORE
from torch._inductor import custom_graph_pass
from torch._inductor.virtualized import V

from tensorcse.dialects.aten import tables
from tensorcse.dialects.aten.calls import operator_name
from tensorcse.ir.axes import members_of
from tensorcse.ir.program import Atom, Binding, Function, Var
from tensorcse.plan.problem import Problem
from tensorcse.plan.runtime import Holding, Planned, Usage
from tensorcse.plan.sample import Sample
from tensorcse.plan.state import State
from tensorcse.runtimes.inductor import source_hash
from tensorcse.runtimes.inductor_memory import InductorRuntime, boundary

_STORE = f"{tables.STORE}.default"
_SchedulerPass: Any = getattr(  # PyTorch 2.11 has one kind of pass for both
    custom_graph_pass, "CustomSchedulerPass", custom_graph_pass.CustomGraphPass
)


class _FuseNeighboursOnly(_SchedulerPass):  # type: ignore[misc]
    """No generated kernel is fused with one beyond a library call or a region."""

    def __call__(self, nodes: list[Any]) -> list[Any]:
        calls = accumulate(int(node.is_extern()) for node in nodes)
        stretch = {
            part.get_name(): count
            for node, count in zip(nodes, calls, strict=True)
            for part in node.get_nodes()
        }
        scheduler: Any = V.graph.scheduler
        stock = scheduler.can_fuse

        def can_fuse(first: Any, second: Any, *args: Any, **kwargs: Any) -> bool:
            parts = first.get_nodes()[0], second.get_nodes()[0]
            near = len({stretch.get(part.get_name()) for part in parts}) == 1
            return near and bool(stock(first, second, *args, **kwargs))

        scheduler.can_fuse = can_fuse
        return nodes

    def uuid(self) -> str:
        return source_hash()


OPTIONS = {
    "allow_buffer_reuse": False,  # it holds a freed buffer until one of that size is needed
    "reorder_for_peak_memory": False,  # it cannot see into a region
    "_pre_fusion_custom_pass": _FuseNeighboursOnly(),
}


class SteeredRuntime(InductorRuntime):
    """Inductor with `OPTIONS`."""

    def order(self, function: Function) -> list[Binding]:
        return function.bindings if self.dialect.differentiated else self.next_to_users(function)

    def unplanned_memory(self, function: Function, sample: Sample) -> int:
        return InductorRuntime(self.module, sample).unplanned_memory(function, sample)

    def working_memory(self, planned: Planned, sample: Sample) -> int:
        return self.peak(self._with_stores(planned).function)

    def realize(self, planned: Planned) -> Function:
        return super().realize(self._with_stores(planned))

    def needed_in_memory(self, function: Function, usages: dict[Binding, Usage]) -> set[Atom]:
        marked = {var for b in function.bindings if b.op == _STORE for var in b.defines()}
        return super().needed_in_memory(function, usages) | marked

    def _with_stores(self, planned: Planned) -> Planned:
        """Marks the formulas that the plan stores, where nothing else makes Inductor do so."""
        usages = dict(planned.usages)
        needed = self.needed_in_memory(planned.function, usages)
        needed.update(var for binding in self.kept_apart(planned) for var in binding.defines())
        bindings = []
        for binding in planned.function.bindings:
            is_stored = self.is_formula(binding) and usages[binding].holding is Holding.OWN
            if is_stored and len(binding.results) == 1 and needed.isdisjoint(binding.defines()):
                (result,) = binding.defines()
                formula = replace(
                    binding, results=[inner := Var(result.type, result.name, result.origin)]
                )
                usages[formula] = usages[binding]._replace(holding=Holding.FUSED)
                bindings += [formula, Binding(_STORE, (inner,), [result], {})]
                usages[bindings[-1]] = usages[binding]
            else:
                bindings.append(binding)
        return replace(
            planned, function=replace(planned.function, bindings=bindings), usages=usages
        )

    def kept_apart(self, planned: Planned) -> frozenset[Binding]:
        """Only a copy with no library call between it and its original could be fused with that."""
        near: set[Binding] = set()
        seen: set[object] = set()
        for binding in planned.function.bindings:
            if planned.usages[binding].holding is Holding.OWN and not self.is_generated(binding):
                seen.clear()
            near.update([binding] * (binding.origin in seen))
            seen.add(binding.origin)
        return super().kept_apart(planned) & near

    def peak(self, function: Function) -> int:
        state = State.initial(Problem(function, self, self.sample))
        if boundary(function) is not None:
            self._hold_relaid_weights(state)
        return int(max(_peaks_of_calls(state, self.is_generated), default=0))

    def _hold_relaid_weights(self, state: State) -> None:
        """The channels-last copy of a convolution's weight is saved for the backward pass."""
        members = (m for b in filter(None, state.slots) for m in members_of(b))
        weights = {m.operands[1] for m in members if operator_name(m) in tables.CONVOLUTIONS}
        for weight in filter(None, weights & {*state.problem.function.params}):
            if math.prod(self.sample.shape(weight)[2:]) > 1 and (uses := state.users.get(weight)):
                state.live[uses[0] : uses[-1] + 1] += self.sample.nbytes(weight)
                state.held[uses[0] : uses[-1]] += self.sample.nbytes(weight)


def _peaks_of_calls(state: State, is_generated: Callable[[Binding], bool]) -> Iterator[float]:
    """Generated kernels in a row are one call on a CPU, and nothing is freed within it."""
    kernels = [
        slot
        for slot, binding in enumerate(state.slots)
        if binding is not None and state.steps[binding].usage.holding is Holding.OWN
    ]
    for generated, run in groupby(kernels, lambda slot: is_generated(state.binding(slot))):
        slots = list(run)
        yield from state.live[slots]
        if generated and len(slots) > 1:
            made = state.buffers_of(v for slot in slots for v in state.binding(slot).defines())
            stored = sum(buffer.nbytes for buffer in made if state.ends[buffer] > slots[-1])
            yield (state.held[slots[0] - 1] if slots[0] else 0) + stored
