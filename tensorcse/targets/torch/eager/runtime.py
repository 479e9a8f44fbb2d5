"""The memory of a graph that runs on PyTorch's own kernels, one operator at a time."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace

from tensorcse.cost.kernels import LOOKUP
from tensorcse.dialects.aten import AtenDialect, calls, fake_values, layouts, tables
from tensorcse.dialects.aten.building import Builder
from tensorcse.dialects.aten.calls import operator_name
from tensorcse.ir.axes import CHUNKED, Cut, Region
from tensorcse.ir.program import Atom, Binding, Function, Module, Var
from tensorcse.ir.sizes import Size
from tensorcse.ir.types import Shape, Type
from tensorcse.plan.problem import Problem
from tensorcse.plan.runtime import Holding, Planned, Runtime, Usage
from tensorcse.plan.sample import Sample
from tensorcse.plan.state import State
from tensorcse.targets.torch import demands
from tensorcse.targets.torch.eager import estimated_workspaces, measured_workspaces
from tensorcse.targets.torch.eager.estimated_workspaces import has_gaps
from tensorcse.targets.torch.pieces import Pieces, Window, shape_of, windows

_HEAP_BYTES = 31 << 20  # from 32 MiB on, glibc maps each block anew, and every page faults
_LOOKUPS = tables.names("aten", "_unsafe_index embedding gather index index_select")


class EagerRuntime(Runtime):
    """A tensor is freed after its last use, and nothing is overwritten or fused."""

    name = "eager"
    copies_pieces = False
    margin = 0.98
    """The share of a budget that plans aim at, since they are run only afterwards."""
    most_pieces = 128  # each is written out
    copy_slices = tables.RESHAPES | tables.CONVOLUTIONS
    """The operators that first make a slice with gaps dense."""
    always_realizes = False
    """Whether its predictions hold only for what `realize` gives, even with no move."""
    largest_probed = 0
    """The most bytes that a kernel may make, for it to be run to measure its workspace."""
    shortest: Sample | None = None
    """The least sizes at which every piece is to have rows of its own."""

    def __init__(self, module: Module, sample: Sample) -> None:
        super().__init__(module, _main_device(module.main, sample))
        assert isinstance(module.dialect, AtenDialect)
        self.dialect, self.sample = module.dialect, sample
        # In training each further piece rewrites its region's sums, which costs more than faults.
        if self.device == "cpu" and not self.dialect.differentiated:
            self.widest_piece = _HEAP_BYTES
        self._sizes = Builder(module.main.params)
        # Inductor's own partitioner does, and that is what sharing must do no harm against.
        self.merges_twins = self.dialect.differentiated and self.dialect.settings["inductor"]

    def usages(self, function: Function, sample: Sample) -> dict[Binding, Usage]:
        usages = {binding: self.usage(binding) for binding in function.bindings}
        for place, binding in enumerate(function.bindings):
            if binding.op == CHUNKED and (atom := self._spare_input(function, place)):
                usages[binding] = usages[binding]._replace(base=binding.operands.index(atom))
        return usages

    def words(self, binding: Binding, sample: Sample) -> tuple[str, ...]:
        name, tensors = operator_name(binding), [a for a in binding.uses() if a.type.shape]
        traits = {LOOKUP: name in _LOOKUPS, "causal": binding.attrs.get("is_causal") is True}
        traits["strided"] = not all(map(self.is_contiguous, tensors[:1]))
        traits["strided later"] = not all(map(self.is_contiguous, tensors[1:]))
        traits["masked"] = name in tables.ATTENTION and len(tensors) > 3
        if name in tables.CONVOLUTIONS:
            _, depth, *window = sample.shape(tensors[1])
            traits |= {"depthwise": depth == 1, "pointwise": max(window, default=1) == 1}
        return name.removeprefix("aten."), *(word for word, holds in traits.items() if holds)

    def overwritable(self, region: Region) -> list[Atom]:
        output, inputs = region.output, region.inputs()
        if region.halo or region.results or self.least_rows(shape_of(output)[region.axis]) > 1:
            return []
        reads = Counter(atom for atom, _ in inputs)
        own = region.cuts[output]
        return [a for a, cut in inputs if (a.type, cut, reads[a]) == (output.type, own, 1)]

    def _spare_input(self, function: Function, place: int) -> Atom | None:
        """An input of the region at `place` that nothing reads after it, in any valid order."""
        chunked = function.bindings[place]
        if not (candidates := self.overwritable(chunked.origin)):
            return None
        needed, ancestors = set(chunked.uses()), {chunked}
        for binding in reversed(function.bindings[:place]):
            if not needed.isdisjoint(binding.defines()):
                ancestors.add(binding)
                needed.update(binding.uses())
        for atom in candidates:
            sharers: set[Atom] = set()
            for binding in function.bindings:
                if atom in binding.defines() and self.may_overwrite(binding, chunked.origin):
                    sharers.add(atom)
                elif not sharers.isdisjoint(binding.uses()):
                    if binding not in ancestors:
                        break
                    if binding.op != CHUNKED and sharers & {*self.dialect.aliases(binding)}:
                        sharers.update(binding.defines())
            else:
                if sharers & {*chunked.uses()} == {atom} and sharers.isdisjoint(function.results):
                    return atom
        return None

    def may_overwrite(self, producer: Binding, region: Region) -> bool:
        """Whether its results surely have storage of their own."""
        is_fresh = producer.op.startswith(tables.BUILT_IN) and not self.dialect.aliases(producer)
        return is_fresh or producer.op == CHUNKED

    def usage(self, binding: Binding) -> Usage:
        if binding.op == CHUNKED:
            return Usage(workspace=self._piece_memory(binding.origin))
        types = (var.type for var in binding.defines())
        if binding.op == "get_attr" or not any(map(self.is_counted, types)):
            return Usage(Holding.RESIDENT)
        if (base := _viewed_operand(binding)) is not None:
            return Usage(Holding.VIEW, base)
        return Usage(workspace=self.workspace(binding))

    def is_counted(self, type: Type) -> bool:
        return layouts.device(type).partition(":")[0] == self.device

    def workspace(self, binding: Binding) -> int:
        found = self.measured_workspace(binding)
        return (
            estimated_workspaces.workspace(binding, self.sample, self.device)
            if found is None
            else found
        )

    def measured_workspace(self, binding: Binding) -> int | None:
        """Never on a GPU, where running a kernel would show in the user's counters."""
        if self.device != "cpu" or not self.largest_probed:
            return None
        return measured_workspaces.measured(binding, self.dialect, self.sample, self.largest_probed)

    def is_contiguous(self, atom: Atom) -> bool:
        return estimated_workspaces.is_contiguous(atom, self.sample)

    def working_memory(self, planned: Planned, sample: Sample) -> int:
        return self.peak(planned.function)

    def peak(self, function: Function) -> int:
        return State.initial(Problem(function, self, self.sample)).peak

    def _piece_memory(self, region: Region) -> int:
        window = self._longest(region)
        inputs = {
            (atom, cut): Var(
                atom.type if cut is None else window.piece_type(atom, cut),
                origin=getattr(atom, "origin", None),
            )
            for atom, cut in region.inputs()
        }
        members = window.members(inputs, Builder(self.module.main.params))
        with_gaps = {
            var
            for (_, cut), var in inputs.items()
            if cut is not None and math.prod(self.sample.shape(var)[: cut.axis]) > 1
        }
        copied = {b.operands[0] for b in members.bindings if operator_name(b) in self.copy_slices}
        self._close_gaps(region, members, with_gaps)
        members = demands.met(members, region, window.lead, Builder(self.module.main.params))
        sums = (var for var in region.outputs if var not in region.cuts)
        widened = [var for var in sums if var.type.dtype in ("float16", "bfloat16")]  # to float32
        return self.peak(members) + sum(map(self.sample.nbytes, [*(with_gaps & copied), *widened]))

    def _close_gaps(self, region: Region, piece: Function, with_gaps: set[Var]) -> None:
        """A piece has the strides of the whole only if it is a view of a sliced input."""
        sliced = set[Atom | None](with_gaps)
        for whole, binding in zip(region.members, piece.bindings, strict=True):
            name = operator_name(binding)
            if name in tables.VIEWS - tables.RESHAPES and binding.operands[0] in sliced:
                sliced.update(binding.defines())
                continue
            for old, var in zip(whole.defines(), binding.defines(), strict=True):
                layout = var.type.layout
                if isinstance(layout, layouts.Strided) and not has_gaps(old, self.sample):
                    order = layouts.memory_order(old.type, self.sample.size)
                    strides = layouts.dense_strides(shape_of(var), order)
                    var.type = var.type._replace(layout=layout._replace(strides=strides))

    def _longest(self, region: Region) -> Window:
        return min(self._windows(region), key=lambda window: self.sample.size(window.trimmed))

    def largest_piece(self, region: Region, atom: Atom) -> Shape:
        if (cut := region.cuts.get(atom)) is None:
            return shape_of(atom)
        window = self._windows(region)[-1]  # along a dynamic axis, it takes what is left over
        return window.piece_type(atom, cut).shape or ()

    def may_cut(self, binding: Binding, cut: Cut) -> bool:
        taken = (var for var in binding.defines() if var.origin is not None)
        return all(0 not in shape_of(atom) for atom in (*binding.uses(), *taken))

    def most_trips(self, region: Region) -> int:
        length = shape_of(region.output)[region.axis]
        if self.shortest is None or isinstance(length, int):
            return self.most_pieces
        units = self.shortest.size(length) // region.alignment
        return min(self.most_pieces, units // self._fewest_units)

    @property
    def _fewest_units(self) -> int:
        """In a piece along a dynamic axis. Inductor compiles a size of 1 apart."""
        return 2 if self.dialect.settings["inductor"] else 1

    def may_slice(self, atom: Atom) -> bool:
        plain = isinstance(atom.type.layout, layouts.Strided) and " " not in layouts.device(
            atom.type
        )
        return plain and all(map(self._sizes.can_compute, shape_of(atom)))

    def least_rows(self, length: Size) -> int:
        """PyTorch compiles a size of 1 apart from all others."""
        return 1 if isinstance(length, int) and self.dialect.exact_sizes else 2

    def _windows(self, region: Region, *, disjoint: bool = False) -> list[Window]:
        least = self.least_rows(shape_of(region.output)[region.axis])
        return windows(region, least, disjoint=disjoint or bool(region.results))

    def write_region(self, binding: Binding, usage: Usage, pieces: Pieces) -> None:
        region: Region = binding.origin
        # Its pieces may not overlap, so a shorter input has to compile anew.
        if region.results and not isinstance(shape_of(region.output)[region.axis], int):
            rows = region.output.origin.meta["val"].shape[region.axis]
            fake_values.guard(rows >= self._fewest_units * region.trips * region.alignment)
        overwritten = None if usage.base is None else binding.operands[usage.base]
        pieces.write(self._windows(binding.origin, disjoint=overwritten is not None), overwritten)

    def realize(self, planned: Planned) -> Function:
        out = Builder(planned.function.params)
        pieces = Pieces(out, self.sample, exact_sizes=self.dialect.exact_sizes)
        usages = self.usages(planned.function, self.sample)
        for binding in planned.function.bindings:
            if binding.op == CHUNKED:
                self.write_region(binding, usages[binding], pieces)
            else:
                out.bindings.append(binding)
        return replace(self.module.main, bindings=out.bindings, results=planned.function.results)


def _viewed_operand(binding: Binding) -> int | None:
    """Tracing has seen which calls of `reshape`, `to` and their like return a view."""
    if operator_name(binding) in tables.VIEWS:
        return 0
    if binding.origin is None or calls.TARGET in binding.attrs:
        return None
    results = fake_values.leaves(binding.origin.value)
    given = binding.origin.operand_values[: len(binding.operands)]
    shared = (
        i for i, x in enumerate(given) if any(fake_values.share_storage(r, x) for r in results)
    )
    return next(shared, None)


def _main_device(function: Function, sample: Sample) -> str:
    written: Counter[str] = Counter()
    for var in (var for binding in function.bindings for var in binding.defines()):
        written[layouts.device(var.type).partition(":")[0]] += sample.nbytes(var)
    return max(filter(None, written), key=written.__getitem__, default="cpu")
