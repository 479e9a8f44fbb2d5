"""Under a budget Inductor is kept to the plan, so that its memory can be foreseen.

Left alone, it fuses kernels that lie far apart, which makes the later results early, and inlines
values that the plan stores, which holds their operands.
"""

import math
from collections.abc import Set
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tensorcse.dialects.aten import tables
from tensorcse.dialects.aten.calls import operator_name
from tensorcse.dialects.aten.fake_values import is_dense
from tensorcse.ir.program import Atom, Binding, Function, Var, boundary_of
from tensorcse.ir.regions import Region
from tensorcse.ir.sample import Sample
from tensorcse.plan.problem import Problem
from tensorcse.plan.runtime import Holding, Planned, Usage
from tensorcse.plan.state import State
from tensorcse.support.torch_private import SCHEDULER_HOOK, V
from tensorcse.targets.torch.inductor.compiler import source_hash
from tensorcse.targets.torch.inductor.ops import PLACED, STORED
from tensorcse.targets.torch.inductor.runtime import InductorRuntime

_SMALL_SHARE = 1 / 16
_LARGE = 1 << 16  # elements


class _KeepOrder:
    """No generated kernel is fused with one beyond a library call or a region.

    On a CPU, kernels in a row become one call, which frees nothing until it returns. It ends
    wherever a large buffer is due to be freed.
    """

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

        def frees_much() -> bool:
            buffers = filter(None, map(V.graph.try_get_buffer, scheduler.buffer_names_to_free))
            counts = (each.get_numel() for each in buffers if each.has_tensor_output())
            return any(not count.is_number or count >= _LARGE for count in counts)

        scheduler.can_fuse = can_fuse
        for device in {node.get_device() for node in nodes if not node.is_extern()}:
            if device is not None and device.type == "cpu":
                backend = scheduler.get_backend(device)
                backend.ready_to_flush = lambda own=backend.ready_to_flush: own() or frees_much()
        return nodes

    def uuid(self) -> str:
        return source_hash()


OPTIONS = {
    "allow_buffer_reuse": False,  # it holds a freed buffer until one of that size is needed
    "reorder_for_locality": False,  # plans start out in that order
    "reorder_for_peak_memory": False,  # it cannot see into a region
    "shape_padding": False,  # it times each matmul on whole tensors, before any plan is made
    "triton.autotune_pointwise": False,  # a first call would copy what a kernel overwrites
    SCHEDULER_HOOK: _KeepOrder(),
}


def reshape_by_views(graph: fx.Graph) -> None:
    """Inductor's group norm reshapes by `as_strided`, which no region could run through."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.as_strided.default):
        if len(node.args) == 3 and not node.kwargs:
            before, after = (each.meta["val"] for each in (node.args[0], node))
            is_whole = statically_known_true(before.numel() == after.numel())
            if is_whole and is_dense(before) and is_dense(after):
                node.target, node.args = torch.ops.aten.view.default, node.args[:2]


class SteeredRuntime(InductorRuntime):
    """Inductor with `OPTIONS`."""

    always_lowers = True
    overwrites_saved = False

    def order(self, function: Function, apart: Set[Binding] = frozenset()) -> list[Binding]:
        return function.bindings if self.dialect.differentiated else self.next_to_users(function)

    def unplanned_memory(self, function: Function, sample: Sample) -> int:
        stock = InductorRuntime(self.module, sample)
        stock.largest_probed = self.largest_probed
        return stock.unplanned_memory(function, sample)

    def working_memory(self, planned: Planned, sample: Sample) -> int:
        return self.peak(self._with_stores(planned).function)

    def lower(self, planned: Planned) -> Function:
        return self._with_matmuls_placed(super().lower(self._with_stores(planned)))

    def _with_matmuls_placed(self, function: Function) -> Function:
        """Inductor turns `m = a @ b; ...; m + c` into one addmm where the sum was.

        That would hold a and b through all kernels between.
        """
        kernels, made_at, late = 0, dict[Atom, int](), set[Atom]()
        for binding in function.bindings:
            if (name := operator_name(binding)) == "aten.add":
                late.update(a for a in binding.uses() if made_at.get(a, kernels) < kernels)
            is_free = self.is_formula(binding) or self.dialect.is_view(binding)
            kernels += binding.op == STORED or not is_free
            if name in ("aten.mm", "aten.bmm"):
                made_at[binding.defines()[0]] = kernels
        bindings = []
        for binding in function.bindings:
            if late.isdisjoint(binding.defines()):
                bindings.append(binding)
                continue
            (result,) = binding.defines()
            inner = Var(result.type, result.name, result.origin)
            bindings += [replace(binding, results=[inner]), Binding(PLACED, (inner,), [result], {})]
        return replace(function, bindings=bindings)

    def as_body(self, members: Function) -> Function:
        """On a GPU, attention would write a mask out for every query unless it is stored first."""
        if self.device != "cpu":
            members = self._with_stores(
                Planned(members, self.usages(members, self.sample))
            ).function
        return self._with_matmuls_placed(super().as_body(members))

    def needed_in_memory(self, function: Function, usages: dict[Binding, Usage]) -> set[Atom]:
        marked = {var for b in function.bindings if b.op == STORED for var in b.defines()}
        return super().needed_in_memory(function, usages) | marked | self._small_terms(function)

    def _small_terms(self, function: Function) -> set[Atom]:
        """Of a total, such as the loss of each row. In inference a region has to end there."""
        if self.dialect.differentiated:
            return set()
        nbytes, bindings = self.sample.nbytes, function.bindings
        widest = max((nbytes(var) for binding in bindings for var in binding.defines()), default=0)
        reductions = (b for b in bindings if operator_name(b) in tables.REDUCTIONS)
        totals = (b for b in reductions if not any(var.type.shape for var in b.defines()))
        return {atom for b in totals for atom in b.uses() if nbytes(atom) <= _SMALL_SHARE * widest}

    def _with_stores(self, planned: Planned) -> Planned:
        """Marks the formulas to store. Inductor would give each view of one a copy of its own."""
        function, usages = planned.function, dict(planned.usages)
        needed, apart = self.needed_in_memory(function, usages), self.kept_apart(planned)
        bindings = []
        for binding in function.bindings:
            holding, results = usages[binding].holding, binding.defines()
            is_stored = holding is Holding.OWN or (
                holding is Holding.FUSED and results[0] in needed
            )
            if (
                is_stored
                and self.is_formula(binding)
                and len(results) == 1
                and binding not in apart
            ):
                inner = Var(results[0].type, results[0].name, results[0].origin)
                formula = replace(binding, results=[inner])
                bindings += [formula, store := Binding(STORED, (inner,), [*results], {})]
                usages |= {formula: Usage(Holding.FUSED), store: Usage()}
            else:
                bindings.append(binding)
        return replace(planned, function=replace(function, bindings=bindings), usages=usages)

    def kept_apart(self, planned: Planned) -> frozenset[Binding]:
        """Only a copy with no library call between it and its original could be fused with that."""
        near: set[Binding] = set()
        seen: set[object] = set()
        for binding in planned.function.bindings:
            if planned.usages[binding].holding is Holding.OWN and not self.is_generated(binding):
                seen.clear()
            if binding.origin in seen:
                near.add(binding)
            seen.add(binding.origin)
        return super().kept_apart(planned) & near

    def peak(self, function: Function) -> int:
        state = State.initial(Problem(function, self, self.sample, as_written=True))
        if boundary_of(function) is not None:
            self._hold_relaid_inputs(state)
        return state.peak

    def _hold_relaid_inputs(self, state: State) -> None:
        """The channels-last copies of the caller's weights and images are what gets saved."""
        read = _convolved(state.problem.function)
        for atom in read.intersection(state.problem.function.params):
            _, channels, *extents = self.sample.shape(atom)
            is_copied = len(extents) == 2 and min(channels, math.prod(extents)) > 1
            if is_copied and self.is_contiguous(atom):
                uses = state.users[atom]
                state.live[min(uses) : max(uses) + 1] += self.sample.nbytes(atom)


def _convolved(function: Function) -> set[Atom]:
    """The images and weights of its convolutions, within regions too."""
    found: set[Atom] = set()
    for binding in function.bindings:
        if isinstance(binding, Region):
            inner, pairs = (
                _convolved(binding.body),
                zip(binding.uses(), binding.body.params, strict=True),
            )
            found.update(atom for atom, param in pairs if param in inner)
        elif operator_name(binding) in tables.CONVOLUTIONS:
            found.update(filter(None, binding.operands[:2]))
    return found
