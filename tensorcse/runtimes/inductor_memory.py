"""The memory of a graph that Inductor compiles: what it fuses, overwrites and reorders."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from tensorcse.dialects.aten import tables
from tensorcse.dialects.aten.building import Builder
from tensorcse.ir.axes import CHUNKED, Region
from tensorcse.ir.dialect import Permit
from tensorcse.ir.program import Atom, Binding, Function
from tensorcse.plan.runtime import Holding, Planned, Usage
from tensorcse.plan.sample import Sample
from tensorcse.runtimes.eager_memory import EagerRuntime
from tensorcse.dialects.aten.calls import operator_name
from tensorcse.runtimes.inductor_pieces import Subgraphs, convolves

_INLINED = tables.FILLS | tables.names("prims", "iota rev")
_INLINED |= tables.names(
    "aten",
    """_unsafe_index _unsafe_masked_index constant_pad_nd copy embedding gather index repeat
    scalar_tensor select_scatter slice_scatter""",
)
"""Besides pointwise operators, those that become a formula in the kernels of their users."""
_GENERATED = tables.REDUCTIONS | {"aten.cat", *tables.POOLS}
"""They get a kernel of their own, which can hold the formulas of their operands."""
_COSTLY_ON_CPU = tables.names("aten", "exp log log10 log1p log2 sigmoid tanh")
_MOST_READS = 4  # of a formula that is repeated in several users
_FUSION_DISTANCE = 64  # in kernels


class InductorRuntime(EagerRuntime):
    name = "Inductor"
    margin = 0.92
    _isolated: frozenset[Binding] = frozenset()

    def order(self, function: Function) -> list[Binding]:
        bindings = self._next_to_users(function)
        return self._with_twins_fused(replace(function, bindings=bindings))

    def _next_to_users(self, function: Function) -> list[Binding]:
        """A pure operator sinks to its first user, unless an effect comes between."""
        waiting: dict[Atom, Binding] = {}
        placed: dict[Binding, None] = {}

        def place(pending: list[Binding]) -> None:
            while pending:
                needs = [waiting[atom] for atom in pending[-1].uses() if atom in waiting]
                if needs:
                    pending += reversed(needs)
                    continue
                placed[binding := pending.pop()] = None
                for var in binding.defines():
                    waiting.pop(var, None)

        for binding in function.bindings:
            if binding.op != CHUNKED and Permit.DUPLICATE not in self.dialect.permits(binding):
                place([binding, *reversed(waiting.values())])
            elif binding.op == CHUNKED or operator_name(binding) in tables.ATTENTION:
                place([binding])
            else:
                waiting.update(dict.fromkeys(binding.defines(), binding))
        place([waiting[atom] for atom in reversed(function.results) if atom in waiting])
        place([*reversed(waiting.values())])
        return list(placed)

    def _with_twins_fused(self, function: Function) -> list[Binding]:
        """Formulas of one shape over the same buffers run as one kernel, in the first's place."""
        usages, reads = self._analyse(function)
        twins: dict[object, list[list[tuple[int, Binding]]]] = defaultdict(list)
        kernels = 0
        for binding in function.bindings:
            if usages[binding].holding is Holding.OWN:
                kernels += _scheduled_nodes(binding)
                if self._is_formula(binding) and reads[binding] and binding not in self._isolated:
                    key = binding.defines()[0].type.shape, reads[binding]
                    twins[key].append([(kernels, binding)])
        joining = {
            group[0][1]: [binding for _, binding in group[1:]]
            for groups in twins.values()
            for group in _merge_neighbours(groups)
        }
        if any(map(self.dialect.writes, (b for b in function.bindings if b.op != CHUNKED))):
            return function.bindings
        producers = {var: binding for binding in function.bindings for var in binding.defines()}
        placed: dict[Binding, None] = {}
        for binding in function.bindings:
            pending = [*joining.get(binding, ()), binding]
            while pending:
                needs = (producers[atom] for atom in pending[-1].uses() if atom in producers)
                if (need := next((b for b in needs if b not in placed), None)) is None:
                    placed.setdefault(pending.pop())
                else:
                    pending.append(need)
        return list(placed)

    def usages(self, function: Function, sample: Sample) -> dict[Binding, Usage]:
        return self._analyse(function)[0]

    def _analyse(
        self, function: Function
    ) -> tuple[dict[Binding, Usage], dict[Binding, frozenset[Atom]]]:
        """Also the buffers that each binding reads, through the formulas that it holds."""
        usages = super().usages(function, self.sample)
        users: dict[Atom, set[Binding]] = defaultdict(set)
        stored = set(function.results)
        for binding in reversed(function.bindings):
            for atom in binding.uses():
                users[atom].add(binding)
            if usages[binding].holding is Holding.VIEW:
                if not stored.isdisjoint(binding.defines()):
                    stored.update(binding.uses())
            elif not (self._is_formula(binding) or operator_name(binding) in _GENERATED):
                stored.update(binding.uses())
        loads: dict[Atom, frozenset[Atom]] = {}
        reads: dict[Binding, frozenset[Atom]] = {}
        costly: set[Atom] = set()
        params, nbytes = set(function.params), self.sample.nbytes
        for binding in function.bindings:
            tensors = [atom for atom in binding.uses() if self.is_counted(atom.type)]
            read = reads[binding] = frozenset(x for a in tensors for x in loads.get(a, (a,)))
            results, usage = binding.defines(), usages[binding]
            slow = self.device == "cpu" and operator_name(binding) in _COSTLY_ON_CPU
            slow |= not costly.isdisjoint(tensors)
            if usage.holding is Holding.OWN and self._is_formula(binding):
                shared = len(users[results[0]]) > 1 and (slow or len(read) > _MOST_READS)
                if not shared and stored.isdisjoint(results):
                    usages[binding] = Usage(Holding.FUSED)
                else:
                    size = nbytes(results[0])
                    alike = (
                        index
                        for index, atom in enumerate(binding.operands)
                        if atom in tensors
                        and operator_name(binding) not in _INLINED
                        and any(nbytes(x) == size for x in loads.get(atom, (atom,)))
                    )
                    usages[binding] = Usage(base=next(alike, None))
            elif operator_name(binding) in tables.CONVOLUTIONS and usage.holding is Holding.OWN:
                source, weight, *_ = binding.uses()
                copied = nbytes(source) if source in params and self.is_contiguous(source) else 0
                usages[binding] = Usage(workspace=2 * nbytes(weight) + copied)
            if usages[binding].holding in (Holding.FUSED, Holding.VIEW):
                loads.update(dict.fromkeys(results, read))
                costly.update(results if slow else ())
        return usages, reads

    def _is_formula(self, binding: Binding) -> bool:
        schema = self.dialect.schemas[binding.op]
        return schema is not None and (tables.is_pointwise(schema) or schema.name in _INLINED)

    def may_overwrite(self, producer: Binding, region: Region) -> bool:
        """Only the image that a region made is known to have the layout that Inductor prefers."""
        if convolves(region):
            return producer.op == CHUNKED
        return super().may_overwrite(producer, region)

    def working_memory(self, planned: Planned, sample: Sample) -> int:
        self._isolated = self._kept_apart(planned)
        try:
            return self.peak(planned.function)
        finally:
            self._isolated = frozenset()

    def _kept_apart(self, planned: Planned) -> frozenset[Binding]:
        """The copies that Inductor would compute in one kernel with their originals."""
        copies = planned.recomputed & set(planned.function.bindings)
        stored = (each for each in copies if planned.usages[each].holding is Holding.OWN)
        return frozenset(filter(self._is_formula, stored))

    def realize(self, planned: Planned) -> Function:
        function, out = planned.function, Builder(planned.function.params)
        subgraphs = Subgraphs(out, self.sample, function, may_relayout=self.dialect.exact_strides)
        apart, usages = self._kept_apart(planned), self.usages(function, self.sample)
        inlined: dict[Atom, Binding] = {}
        for binding in function.bindings:
            if binding.op == CHUNKED:
                self.write_region(binding, usages[binding], subgraphs)
            elif binding in apart:
                subgraphs.isolate(binding, inlined)
            else:
                out.bindings.append(binding)
                is_free = planned.usages[binding].holding in (Holding.FUSED, Holding.VIEW)
                if is_free and Permit.DUPLICATE in self.dialect.permits(binding):
                    inlined.update(dict.fromkeys(binding.defines(), binding))
            if binding.op != CHUNKED and self.dialect.writes(binding):
                inlined.clear()
        results = subgraphs.with_traced_strides(function.results)
        return replace(self.module.main, bindings=out.bindings, results=results)


def _scheduled_nodes(binding: Binding) -> int:
    """Inductor's scheduler has a node for each part of a concatenation and each of many results."""
    if operator_name(binding) == "aten.cat":
        return 1 + len(binding.operands)
    return len(binding.results) + (len(binding.results) > 1)


def _merge_neighbours(groups: list[list[tuple[int, Binding]]]) -> list[list[tuple[int, Binding]]]:
    """In pairs, round after round, while all that are merged lie close together."""
    while True:
        merged, rest = [], groups[::-1]
        while rest:
            merged.append(rest.pop())
            if rest and rest[-1][-1][0] - merged[-1][0][0] <= _FUSION_DISTANCE:
                merged[-1] = merged[-1] + rest.pop()
        if len(merged) == len(groups):
            return merged
        groups = merged
