"""The memory of a graph that runs on PyTorch's own kernels, one operator at a time."""

import math
from collections import Counter
from dataclasses import replace

from tensorcse.cost.kernels import LOOKUP
from tensorcse.dialects.aten import AtenDialect, calls, fake_values, layouts, tables
from tensorcse.dialects.aten.building import Builder
from tensorcse.dialects.aten.calls import operator_name
from tensorcse.ir.axes import Cut
from tensorcse.ir.program import Atom, Binding, Function, Module, Var, boundary_of, shape_of
from tensorcse.ir.regions import Region, Tiled, has_sums
from tensorcse.ir.sample import Sample
from tensorcse.ir.sizes import Size
from tensorcse.ir.types import Shape, Type
from tensorcse.plan.problem import Problem
from tensorcse.plan.runtime import Holding, Planned, Runtime, Usage
from tensorcse.plan.state import State
from tensorcse.targets.torch import demands
from tensorcse.targets.torch.eager import estimated_workspaces, measured_workspaces
from tensorcse.targets.torch.eager.estimated_workspaces import has_gaps
from tensorcse.targets.torch.pieces import Pieces
from tensorcse.targets.torch.traced_numbers import TracedNumbers
from tensorcse.targets.torch.windows import Window, windows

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
    always_lowers = False
    """Whether its predictions hold only for what `lower` gives, even with no move."""
    largest_probed = 0
    """The most bytes that a kernel may make, for it to be run to measure its workspace."""
    shortest: Sample | None = None
    """The least sizes at which every piece is to have rows of its own, where Dynamo guards them."""
    may_overlap = True
    """Whether only the pieces of a sum need that. Others then just repeat work."""

    def __init__(self, module: Module, sample: Sample) -> None:
        super().__init__(module, _main_device(module.main, sample))
        assert isinstance(module.dialect, AtenDialect)
        self.dialect, self.sample = module.dialect, sample
        # In training each further piece rewrites its region's sums, which costs more than faults.
        if self.device == "cpu" and not self.dialect.differentiated:
            self.widest_piece = _HEAP_BYTES
        self._sizes = Builder(module.main.params)
        # Inductor's own partitioner does, and that is what sharing must do no harm against.
        self.merges_duplicates = self.dialect.differentiated and self.dialect.settings["inductor"]

    def usages(self, function: Function, sample: Sample) -> dict[Binding, Usage]:
        usages = {binding: self.usage(binding) for binding in function.bindings}
        for place, binding in enumerate(function.bindings if boundary_of(function) is None else ()):
            if isinstance(binding, Region) and (
                atom := self._spare_input(function, place, binding)
            ):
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

    def overwritable(self, region: Tiled) -> list[Atom]:
        (output, own), *others = region.outputs
        if region.tiling.halo or others or own is None or self.least_rows(region.tiling.rows) > 1:
            return []
        reads = Counter(atom for atom, _ in region.inputs)
        return [a for a, cut in region.inputs if (a.type, cut, reads[a]) == (output.type, own, 1)]

    def _spare_input(self, function: Function, place: int, chunked: Region) -> Atom | None:
        """An input of the region at `place` that nothing reads after it, in any valid order."""
        if not (candidates := self.overwritable(chunked)):
            return None
        needed, ancestors = set(chunked.uses()), set[Binding]([chunked])
        for binding in reversed(function.bindings[:place]):
            if not needed.isdisjoint(binding.defines()):
                ancestors.add(binding)
                needed.update(binding.uses())
        for atom in candidates:
            sharers: set[Atom] = set()
            for binding in function.bindings:
                if atom in binding.defines() and self.may_overwrite(binding, chunked):
                    sharers.add(atom)
                elif not sharers.isdisjoint(binding.uses()):
                    if binding not in ancestors:
                        break
                    if not isinstance(binding, Region) and sharers & {
                        *self.dialect.aliases(binding)
                    }:
                        sharers.update(binding.defines())
            else:
                if sharers & {*chunked.uses()} == {atom} and sharers.isdisjoint(function.results):
                    return atom
        return None

    def may_overwrite(self, producer: Binding, region: Region) -> bool:
        """Whether its results surely have storage of their own."""
        is_fresh = producer.op.startswith(tables.BUILT_IN) and not self.dialect.aliases(producer)
        return is_fresh or isinstance(producer, Region)

    def usage(self, binding: Binding) -> Usage:
        if isinstance(binding, Region):
            return Usage(workspace=self._piece_memory(binding))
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
        return State.initial(Problem(function, self, self.sample, as_written=True)).peak

    def _piece_memory(self, region: Region) -> int:
        window = self._longest(region)
        params = region.body.params
        inputs = [Var(window.piece_type(p, p.cut), origin=p.origin) for p in params]
        members = window.members(region.body, inputs, Builder(self.module.main.params))
        with_gaps = {
            var
            for param, var in zip(params, inputs, strict=True)
            if param.cut and math.prod(self.sample.shape(var)[: param.cut.axis]) > 1
        }
        copied = {b.operands[0] for b in members.bindings if operator_name(b) in self.copy_slices}
        self._close_gaps(region, members, with_gaps)
        members = demands.met(members, region, window, Builder(self.module.main.params))
        sums = (var for var, cut in region.outputs if cut is None)
        widened = [var for var in sums if var.type.dtype in ("float16", "bfloat16")]  # to float32
        return self.peak(members) + sum(map(self.sample.nbytes, [*(with_gaps & copied), *widened]))

    def _close_gaps(self, region: Region, piece: Function, with_gaps: set[Var]) -> None:
        """A piece has the strides of the whole only if it is a view of a sliced input."""
        sliced = set[Atom | None](with_gaps)
        for whole, binding in zip(region.body.bindings, piece.bindings, strict=True):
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

    def largest_piece(self, region: Tiled, atom: Atom, cut: Cut | None) -> Shape:
        window = self._windows(region)[-1]  # along a dynamic axis, it takes what is left over
        return window.piece_type(atom, cut).shape or ()

    def may_cut(self, binding: Binding, cut: Cut) -> bool:
        taken = (var for var in binding.defines() if var.origin is not None)
        return all(0 not in shape_of(atom) for atom in (*binding.uses(), *taken))

    def most_trips(self, region: Tiled) -> int:
        rows = region.tiling.rows
        if isinstance(rows, int) or (self.may_overlap and not has_sums(region)):
            return self.most_pieces
        if self.shortest is None:
            return 1
        units = self.shortest.size(rows) // region.tiling.alignment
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

    def _windows(self, region: Tiled, *, disjoint: bool = False) -> list[Window]:
        least = self.least_rows(region.tiling.rows)
        return windows(region.tiling, least, disjoint=disjoint or has_sums(region))

    def write_region(self, region: Region, usage: Usage, pieces: Pieces) -> None:
        tiling = region.tiling
        # The pieces of a sum may not overlap, so a shorter input has to compile anew.
        if has_sums(region) and not isinstance(tiling.rows, int):
            rows = TracedNumbers(self.module.main).number(tiling.rows)
            fake_values.guard(rows >= self._fewest_units * tiling.trips * tiling.alignment)
        pieces.write(region, self._windows(region, disjoint=usage.base is not None), usage.base)

    def lower(self, planned: Planned) -> Function:
        out = Builder(planned.function.params)
        pieces = Pieces(out, self.sample, exact_sizes=self.dialect.exact_sizes)
        usages = self.usages(planned.function, self.sample)
        for binding in planned.function.bindings:
            if isinstance(binding, Region):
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
