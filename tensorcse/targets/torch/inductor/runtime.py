"""The memory of a graph that Inductor compiles: what it fuses, overwrites and reorders."""

import math
import operator
from collections import Counter, defaultdict
from collections.abc import Set
from dataclasses import replace
from itertools import accumulate

from tensorcse.dialects.aten import layouts, tables
from tensorcse.dialects.aten.building import Builder
from tensorcse.dialects.aten.calls import operator_name
from tensorcse.dialects.aten.effects import written_copies
from tensorcse.ir.dialect import Permit
from tensorcse.ir.program import BOUNDARY, Atom, Binding, Function, Module, Var, boundary_of
from tensorcse.ir.regions import Region
from tensorcse.ir.sample import Sample
from tensorcse.plan.problem import Problem
from tensorcse.plan.runtime import Holding, Planned, Usage
from tensorcse.plan.state import State
from tensorcse.targets.torch.eager import estimated_workspaces
from tensorcse.targets.torch.eager.runtime import EagerRuntime
from tensorcse.targets.torch.inductor.constants import Constants
from tensorcse.targets.torch.inductor.subgraphs import CHANNELS_LAST, Subgraphs, convolves

Buffers = frozenset[Atom]

_INLINED = tables.FILLS | tables.FROM_A_SEED | tables.names("prims", "iota rev")
_INLINED |= tables.names(
    "aten",
    """_unsafe_index _unsafe_masked_index constant_pad_nd copy embedding empty_strided gather
    index repeat scalar_tensor select_scatter slice_scatter""",
)
"""Besides pointwise operators, those that become a formula in the kernels of their users."""
_GENERATED = tables.REDUCTIONS | {"aten.cat", *tables.POOLS}
"""They get a kernel of their own, which can hold the formulas of their operands."""
_COSTLY_ON_CPU = tables.names("aten", "exp log log10 log1p log2 sigmoid tanh")
_FUSION_DISTANCE = 64  # in kernels
_MOST_READS = 4  # of a formula that is repeated in several users


class InductorRuntime(EagerRuntime):
    name = "inductor"
    margin = 0.95
    copy_slices = tables.RESHAPES
    overwrites_saved = True
    """Whether the backward pass may reuse the buffers that were saved for it."""

    def __init__(self, module: Module, sample: Sample) -> None:
        super().__init__(module, sample)
        # On a CPU, a piece that makes its own constants needs more memory than is predicted.
        self._constants = Constants([] if self.device == "cpu" else module.main.bindings)

    def order(self, function: Function, apart: Set[Binding] = frozenset()) -> list[Binding]:
        """`apart` are fused with nothing."""
        if self.dialect.differentiated:  # it reorders for locality only in inference
            return function.bindings
        bindings = self.next_to_users(function)
        return self._with_siblings_fused(replace(function, bindings=bindings), apart)

    def next_to_users(self, function: Function) -> list[Binding]:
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
            if not isinstance(binding, Region) and Permit.DUPLICATE not in self.dialect.permits(
                binding
            ):
                place([binding, *reversed(waiting.values())])
            elif isinstance(binding, Region) or operator_name(binding) in tables.ATTENTION:
                place([binding])
            else:
                waiting.update(dict.fromkeys(binding.defines(), binding))
        place([waiting[atom] for atom in reversed(function.results) if atom in waiting])
        place([*reversed(waiting.values())])
        return list(placed)

    def _with_siblings_fused(self, function: Function, apart: Set[Binding]) -> list[Binding]:
        """Formulas of one shape over the same buffers run as one kernel, in the first's place."""
        usages, reads = self._analyse(function)
        siblings: dict[object, list[list[tuple[int, Binding]]]] = defaultdict(list)
        kernels = 0
        for binding in function.bindings:
            if usages[binding].holding is Holding.OWN:
                kernels += _scheduled_nodes(binding)
                if self.is_formula(binding) and reads[binding] and binding not in apart:
                    key = binding.defines()[0].type.shape, reads[binding]
                    siblings[key].append([(kernels, binding)])
        joining = {
            group[0][1]: [binding for _, binding in group[1:]]
            for groups in siblings.values()
            for group in _merge_neighbours(groups)
        }
        if any(
            map(self.dialect.writes, (b for b in function.bindings if not isinstance(b, Region)))
        ):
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

    def _analyse(self, function: Function) -> tuple[dict[Binding, Usage], dict[Binding, Buffers]]:
        """Also the buffers that each binding reads, through the formulas that it holds."""
        usages = super().usages(function, self.sample)
        stored = self.needed_in_memory(function, usages)
        users = Counter(atom for binding in function.bindings for atom in set(binding.uses()))
        overwritten = {
            binding.operands[usage.base]
            for binding, usage in usages.items()
            if isinstance(binding, Region) and usage.base is not None
        }
        sums = (b for b in function.bindings if operator_name(b) == "aten.sum")
        reduced = {atom for binding in sums for atom in binding.uses()}
        loads: dict[Atom, Buffers] = {
            p: frozenset() for p in function.params if p in self._constants
        }
        reads: dict[Binding, Buffers] = {}
        costly: set[Atom] = set()
        reusable: set[Atom] = set()
        run: dict[Binding, Buffers] = {}  # since the last library call, and all that each needs
        for binding in function.bindings:
            if binding.op == BOUNDARY and not self.overwrites_saved:
                reusable.clear()
            tensors = [atom for atom in binding.uses() if self.is_counted(atom.type)]
            read = reads[binding] = frozenset(x for a in tensors for x in loads.get(a, (a,)))
            results, name = binding.defines(), operator_name(binding)
            slow = (self.device == "cpu" and name in _COSTLY_ON_CPU) or bool(costly & {*tensors})
            if usages[binding].holding is Holding.OWN and self.is_formula(binding):
                shared = users[results[0]] > 1 and (slow or len(read) > _MOST_READS)
                if not shared and stored.isdisjoint(results):
                    usages[binding] = Usage(Holding.FUSED)
                elif name not in _INLINED:
                    free = (reusable & read) - self._read_alongside(binding, run, reads)
                    usages[binding] = Usage(base=self._reused(binding, loads, free))
            elif usages[binding].holding is Holding.OWN and binding.op in tables.FUNCTIONALIZED:
                written = {x for a in written_copies(binding) for x in loads.get(a, (a,))}
                base = self._reused(binding, loads, reusable & written)
                usages[binding] = usages[binding]._replace(base=base)
            if self.device != "cpu" and usages[binding].holding is Holding.OWN:
                run = run | {binding: _needed(read, run)} if self.is_generated(binding) else {}
            if usages[binding].holding in (Holding.FUSED, Holding.VIEW):
                loads.update(dict.fromkeys(results, read))
                costly.update(results if slow else ())
            elif binding.op != BOUNDARY and not self._stays_in_rows(binding, read, reduced):
                # A later write to what it reads counts as one more user.
                reusable.update(results if read.isdisjoint(overwritten) else ())
        return usages, reads

    def _read_alongside(
        self, binding: Binding, run: dict[Binding, Buffers], reads: dict[Binding, Buffers]
    ) -> set[Atom]:
        """On a GPU, kernels over the same rows become one, which overwrites nothing that two read.

        So the gradient of logits needs a new buffer if the loss of each row is stored beside it.
        """
        shape, needed = self.sample.shape(binding.defines()[0]), _needed(reads[binding], run)
        rows = set(accumulate(shape, operator.mul)) - {1}
        others = (each for each in run if needed.isdisjoint(each.defines()))
        fused = (b for b in others if math.prod(self.sample.shape(b.defines()[0])) in rows)
        return {atom for each in fused for atom in reads[each]}

    def _stays_in_rows(self, binding: Binding, read: Buffers, reduced: set[Atom]) -> bool:
        """On a CPU, the likes of a softmax's exponential exist for one row at a time.

        What follows from them then needs a new buffer. A broadcast over some rows prevents that.
        """
        if self.device != "cpu" or reduced.isdisjoint(binding.defines()):
            return False
        *rows, length = self.sample.shape(binding.defines()[0]) or (1,)
        regular = 1, length, math.prod(rows), math.prod(rows) * length
        counts = (math.prod(self.sample.shape(atom)) for atom in read)
        return self.is_formula(binding) and all(count in regular for count in counts)

    def needed_in_memory(self, function: Function, usages: dict[Binding, Usage]) -> set[Atom]:
        """What is returned, saved, or read by a kernel that Inductor does not generate."""
        stored = set(function.results)
        if (place := boundary_of(function)) is not None:
            forward = {var for binding in function.bindings[:place] for var in binding.defines()}
            stored |= forward & {a for binding in function.bindings[place:] for a in binding.uses()}
        for binding in reversed(function.bindings):
            if usages[binding].holding is Holding.VIEW:
                if not stored.isdisjoint(binding.defines()):
                    stored.update(binding.uses())
            elif not self.is_generated(binding):
                stored.update(binding.uses())
        return stored

    def _reused(
        self, binding: Binding, loads: dict[Atom, Buffers], reusable: set[Atom]
    ) -> int | None:
        """The index of an operand that stands on a buffer which the result could take over."""
        result, sample = binding.defines()[0], self.sample

        def fits(buffer: Atom) -> bool:
            """A result that is laid out as its transpose would overwrite what is yet to be read."""
            orders = (layouts.memory_order(each.type, sample.size) for each in (buffer, result))
            is_turned = buffer.type.shape == result.type.shape and operator.ne(*orders)
            return sample.nbytes(buffer) == sample.nbytes(result) and not is_turned

        for index, atom in enumerate(binding.uses()):
            if any(map(fits, reusable.intersection(loads.get(atom, (atom,))))):
                return index
        return None

    def workspace(self, binding: Binding) -> int:
        is_convolution = operator_name(binding) in tables.CONVOLUTIONS
        if not (is_convolution and len(self.sample.shape(binding.defines()[0])) == 4):
            return 0 if self.is_generated(binding) else super().workspace(binding)
        # Inductor makes images and weights channels-last, and has to copy the caller's for that.
        source, weight, *_ = binding.uses()
        is_given = isinstance(source, Var) and getattr(source.origin, "op", "") == "placeholder"
        copied = self.sample.nbytes(source) if is_given and self.is_contiguous(source) else 0
        relaid = (*map(_channels_last, (source, weight)), *binding.operands[2:])
        if (own := self.measured_workspace(replace(binding, operands=relaid))) is None:
            unfolded = estimated_workspaces.unfolding(binding, self.sample, self.device) or 0
            own = self.sample.nbytes(weight) + unfolded
        return self.sample.nbytes(weight) + copied + own

    def is_formula(self, binding: Binding) -> bool:
        schema = self.dialect.schemas[binding.op]
        return schema is not None and (tables.is_pointwise(schema) or schema.name in _INLINED)

    def is_generated(self, binding: Binding) -> bool:
        return self.is_formula(binding) or operator_name(binding) in _GENERATED

    def may_overwrite(self, producer: Binding, region: Region) -> bool:
        """Only the image that a region made is known to have the layout that Inductor prefers."""
        if convolves(region):
            return isinstance(producer, Region)
        return super().may_overwrite(producer, region)

    def unplanned_memory(self, function: Function, sample: Sample) -> int:
        """Without a budget, Inductor keeps a freed buffer for the next one of its size.

        It does so up to the peak that it expects, which leaves out that kernels work in place.
        """
        state = State.initial(Problem(function, self, sample))
        live, expected = state.live.copy(), state.live * 0
        for buffer, end in state.ends.items():
            expected[buffer.start : end + 1] += buffer.nbytes
        ceiling = expected.max(initial=0)
        freed: dict[int, list[int]] = defaultdict(list)
        for buffer in sorted(state.ends, key=lambda buffer: buffer.start):
            start, nbytes, ends = buffer.start, buffer.nbytes, freed[buffer.nbytes]
            producer = state.slots[start]
            assert producer is not None
            if state.steps[producer].usage.base is not None and start in ends:
                ends.remove(start)
            elif operator_name(producer) not in tables.ATTENTION | tables.CONVOLUTIONS:
                end = max((end for end in ends if end < start), default=start)
                idle = slice(end + 1, start)
                if end < start and expected[idle].max(initial=0) + nbytes <= ceiling:
                    ends.remove(end)
                    expected[idle] += nbytes
                    live[idle] += nbytes
            if operator_name(producer) not in tables.ATTENTION:
                ends.append(state.ends[buffer])
        return int(live.max(initial=0))

    def working_memory(self, planned: Planned, sample: Sample) -> int:
        order = self.order(planned.function, self.kept_apart(planned))
        return self.peak(replace(planned.function, bindings=order))

    def kept_apart(self, planned: Planned) -> frozenset[Binding]:
        """The copies that Inductor would compute in one kernel with their originals."""
        copies = set(planned.recomputed & set(planned.function.bindings))
        if (place := boundary_of(planned.function)) is not None:  # each pass is compiled apart
            firsts = {binding.origin: binding for binding in planned.function.bindings[:place:-1]}
            copies -= set(firsts.values())
        stored = (each for each in copies if planned.usages[each].holding is Holding.OWN)
        return frozenset(filter(self.is_formula, stored))

    def as_body(self, members: Function) -> Function:
        return self._constants.made_within(members)

    def lower(self, planned: Planned) -> Function:
        function, out = planned.function, Builder(planned.function.params)
        subgraphs = Subgraphs(
            out,
            self.sample,
            function,
            self.as_body,
            may_relayout=self.dialect.exact_strides and boundary_of(function) is None,
        )
        apart, usages = self.kept_apart(planned), self.usages(function, self.sample)
        inlined: dict[Atom, Binding] = {}
        for binding in function.bindings:
            if isinstance(binding, Region):
                self.write_region(binding, usages[binding], subgraphs)
            elif binding in apart:
                subgraphs.isolate(binding, inlined)
            else:
                out.bindings.append(binding)
                is_free = planned.usages[binding].holding in (Holding.FUSED, Holding.VIEW)
                if is_free and Permit.DUPLICATE in self.dialect.permits(binding):
                    inlined.update(dict.fromkeys(binding.defines(), binding))
            if binding.op == BOUNDARY or (
                not isinstance(binding, Region) and self.dialect.writes(binding)
            ):
                inlined.clear()
        results = subgraphs.with_traced_strides(function.results)
        return replace(self.module.main, bindings=out.bindings, results=results)


def _needed(read: Buffers, run: dict[Binding, Buffers]) -> Buffers:
    """Those buffers, and all that they were computed from within the run."""
    return read.union(*(run[each] for each in run if not read.isdisjoint(each.defines())))


def _channels_last(atom: Atom) -> Var:
    strides = layouts.dense_strides(atom.type.shape or (), CHANNELS_LAST)
    return Var(atom.type._replace(layout=layouts.Strided(layouts.device(atom.type), strides, 0)))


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
