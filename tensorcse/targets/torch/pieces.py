"""A region as one run of its members for each piece, stored into a result that exists once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from tensorcse.dialects.aten import calls, layouts, tables
from tensorcse.dialects.aten.building import Builder, Number
from tensorcse.ir import sizes
from tensorcse.ir.axes import Cut, Region
from tensorcse.ir.program import Atom, Binding, Function, Opaque, Slot, Var
from tensorcse.ir.sizes import Size
from tensorcse.ir.types import Shape, Type
from tensorcse.plan.coverage import require_cover, stored, summed
from tensorcse.plan.sample import Sample
from tensorcse.targets.torch import demands

Input = tuple[Atom, Cut | None]


def windows(region: Region, least_units: int, *, disjoint: bool = False) -> list[Window]:
    """A fixed number of equally long windows, which cover the output at every size.

    The last is moved back to fit. With `disjoint`, which needs no halo, it takes what is left.
    """
    units = sizes.floordiv(shape_of(region.output)[region.axis] - 2 * region.halo, region.alignment)
    if not isinstance(units, int) and disjoint:
        each, last = sizes.floordiv(units, region.trips), region.trips - 1
        equal = (Window(region, trip * each, units - each) for trip in range(last))
        return [*equal, Window(region, last * each, last * each)]
    if not isinstance(units, int):
        return _spread(region, sizes.maximum(units, 1))
    step = max(-(-units // region.trips), least_units)
    trimmed = max(units - step, 0)
    found = [Window(region, lead, trimmed) for lead in range(0, trimmed, step)]
    last = step * len(found) if disjoint else trimmed
    return [*found, Window(region, last, last)]


def _spread(region: Region, units: Size) -> list[Window]:
    """Evenly along a dynamic axis. On a short one they coincide, so none is ever empty.

    The one spare unit proves to PyTorch that a size is not 1; `min` and `max` would slow it down.
    """
    sampled = (region.length - 2 * region.halo) // region.alignment
    trips = max(2, -(-(sampled - 1) // max(region.piece // region.alignment - 1, 1)))
    trimmed = units - 1 - sizes.floordiv(units + trips - 2, trips)
    leads = (sizes.floordiv(trimmed * trip, trips - 1) for trip in range(trips))
    return [Window(region, lead, trimmed) for lead in leads]


def verify_cover(windows: Sequence[Window], sample: Sample) -> None:
    """At the sample's sizes, every row of a result is made, and every term of a sum added once."""
    region = windows[0].region
    for once, values in ((False, stored(region)), (True, summed(region))):
        for atom, cut in values:
            rows, spans = sample.shape(atom)[cut.axis], []
            for window in windows:
                start = sample.size(window.rows(window.lead, cut))
                stop = start + rows - sample.size(window.rows(window.trimmed, cut))
                # The rows next to a trimmed end come out wrong.
                spans.append(
                    (start + region.halo * (start > 0), stop - region.halo * (stop < rows))
                )
            require_cover(getattr(atom, "name", ""), spans, rows, once=once)


@dataclass
class Window:
    """A run of output rows. Both figures count in units of the region's alignment.

    Attributes:
        lead: What is left out before it.
        trimmed: What is left out at both ends together.
    """

    region: Region
    lead: Size
    trimmed: Size

    def rows(self, units: Size, cut: Cut) -> Size:
        return units * int(cut.scale * self.region.alignment) * cut.outer

    def piece_type(self, atom: Atom, cut: Cut) -> Type:
        """Its layout is that of the whole."""
        shape = [
            size - self.rows(self.trimmed, cut) if axis == cut.axis else size
            for axis, size in enumerate(shape_of(atom))
        ]
        return atom.type._replace(shape=tuple(shape))

    def members(self, inputs: dict[Input, Var], out: Builder) -> Function:
        """The members on one piece of each input. What they need besides is added to `out`."""
        region, values, bindings = self.region, dict(inputs), []
        cut: Cut | None
        for member in region.members:
            pairs = zip(member.operands, region.operand_cuts[member], strict=True)
            operands = tuple(atom and values[atom, cut] for atom, cut in pairs)
            results: list[Var | None] = []
            for var in member.defines():
                cut = region.cuts.get(var)
                type = var.type if cut is None else self.piece_type(var, cut)
                values[var, cut] = Var(type, var.name, var.origin)
                results.append(values[var, cut])
            piece = replace(member, operands=operands, results=results)
            bindings.append(piece if cut is None else self._resized(piece, cut, out))
        made = {var for binding in bindings for var in binding.defines()}
        read = (atom for binding in bindings for atom in binding.uses() if atom not in made)
        params = [atom for atom in dict.fromkeys(read) if isinstance(atom, Var)]
        return Function(params, bindings, [values[v, region.cuts.get(v)] for v in region.outputs])

    def _resized(self, binding: Binding, cut: Cut, out: Builder) -> Binding:
        name, attrs = calls.operator_name(binding), dict(binding.attrs)
        if name not in tables.SIZED:
            return binding
        argument = next(each for each in ("size", "shape", "N") if each in attrs)
        stated = [attrs.pop(argument)] if argument == "N" else list(attrs.pop(argument))
        operands, entry = list(binding.operands), stated[cut.axis]
        if entry != -1:
            whole: Any = operands[entry.index] if isinstance(entry, Slot) else entry
            size = stated[cut.axis] = out.add(whole, out.number(-self.rows(self.trimmed, cut)))
            if isinstance(size, Var):
                size.type = layouts.integer(shape_of(binding.defines()[0])[cut.axis])
                slot = stated[cut.axis] = entry if isinstance(entry, Slot) else Slot(len(operands))
                operands[slot.index : slot.index + 1] = [size]
        if name in tables.RESHAPES:  # a slice may lack the strides that a view needs
            attrs["shape"], op = tuple(stated), "aten.reshape.default"
        else:
            attrs[argument], op = stated[0] if argument == "N" else tuple(stated), binding.op
        return replace(binding, op=op, operands=tuple(operands), attrs=attrs)


class Pieces:
    """Writes regions out for PyTorch's own kernels."""

    def __init__(self, out: Builder, sample: Sample, *, exact_sizes: bool) -> None:
        self.out, self.sample, self._exact_sizes = out, sample, exact_sizes

    def write(self, windows: Sequence[Window], overwritten: Atom | None) -> None:
        """The result takes the storage of the input `overwritten`, if there is one."""
        verify_cover(windows, self.sample)
        out, region = self.out, windows[0].region
        sources = {
            (atom, cut): self.source(region, atom, None if atom is overwritten else cut)
            for atom, cut in region.inputs()
        }
        reused = overwritten and (overwritten, region.cuts[region.output])
        totals = {region.output: sources[reused]} if reused else {}
        for var in () if reused else region.outputs:
            if var not in region.cuts:
                totals[var] = self._zeros(var)
            elif self._exact_sizes:
                totals[var] = self._allocate(region, var, var, 0)
        for window in windows:
            if reused:
                sources[reused] = totals[region.output]
            inputs = {
                (atom, cut): source if cut is None else self._slice(window, source, cut)
                for (atom, cut), source in sources.items()
            }
            members = demands.met(window.members(inputs, out), region, window.lead, out)
            pieces = self.run(window, members, list(totals.values()))
            for var, piece in zip(region.outputs, pieces, strict=True):
                if (cut := region.cuts.get(var)) is None:
                    totals[var] = self.add(totals[var], piece)
                    continue
                start = out.number(window.rows(window.lead, cut))
                if var not in totals:
                    totals[var] = self._allocate(
                        region, var, piece, window.rows(window.trimmed, cut)
                    )
                # The wrong rows at its other end are overwritten by the next piece.
                if region.halo and window is not windows[0]:
                    piece = out.call(_SLICE, self=piece, dim=cut.axis, start=region.halo)
                    start = out.add(start, region.halo)
                totals[var] = self.store(totals[var], piece, cut.axis, start)
        for var, total in totals.items():
            if total.type.dtype in (None, var.type.dtype):
                out.call("aten.alias.default", self=total)
            else:
                out.call("prims.convert_element_type.default", a=total, dtype=_dtype(var.type))
            out.bindings[-1].results = [var]

    def source(self, region: Region, atom: Atom, cut: Cut | None) -> Var:
        assert isinstance(atom, Var)
        return atom

    def run(self, window: Window, members: Function, totals: list[Var]) -> list[Var]:
        self.out.bindings += members.bindings
        return [atom for atom in members.results if isinstance(atom, Var)]

    def add(self, total: Var, piece: Var) -> Var:
        self.out.call("aten.add_.Tensor", self=total, other=piece)
        return total

    def store(self, result: Var, piece: Var, axis: int, start: Number) -> Var:
        end = self.out.add(start, self.out.extent(piece, axis))
        place = self.out.call(_SLICE, self=result, dim=axis, start=start, end=end)
        self.out.call("aten.copy_.default", self=place, src=piece)
        return result

    def result_order(self, region: Region, result: Var) -> Sequence[int]:
        return layouts.memory_order(result.type, self.sample.size)

    def _extent(self, tensor: Var, axis: int) -> Number:
        if self._exact_sizes:
            return self.out.number(shape_of(tensor)[axis])
        return self.out.extent(tensor, axis)

    def _slice(self, window: Window, source: Var, cut: Cut) -> Var:
        out, type = self.out, window.piece_type(source, cut)
        start = out.number(window.rows(window.lead, cut))
        trail = out.number(window.rows(window.lead - window.trimmed, cut))
        end = out.add(self._extent(source, cut.axis), trail)
        if isinstance(layout := type.layout, layouts.Strided):
            offset = layout.offset + window.rows(window.lead, cut) * layout.strides[cut.axis]
            type = type._replace(layout=layout._replace(offset=offset))
        return out.call(_SLICE, type, self=source, dim=cut.axis, start=start, end=end)

    def _allocate(self, region: Region, result: Var, like: Var, more_rows: Size) -> Var:
        out, axis = self.out, region.cuts[result].axis
        shape = [self._extent(like, axis) for axis in range(len(shape_of(like)))]
        shape[axis] = out.add(shape[axis], out.number(more_rows))
        return out.call(
            "aten.empty_strided.default",
            result.type,
            size=shape,
            stride=out.dense_strides(shape, self.result_order(region, result)),
            dtype=_dtype(like.type),
            device=constant(torch.device(layouts.device(like.type))),
        )

    def _zeros(self, result: Var) -> Var:
        """In the result's layout. Half precision would lose more with each piece."""
        type = result.type
        type = type._replace(dtype="float32") if type.dtype in ("float16", "bfloat16") else type
        order = layouts.memory_order(type, self.sample.size)
        zeros = self.out.call(
            "aten.full.default",
            size=[self.out.number(shape_of(result)[axis]) for axis in order],
            fill_value=0,
            dtype=_dtype(type),
            device=constant(torch.device(layouts.device(type))),
        )
        back = [order.index(axis) for axis in range(len(order))]
        return self.out.call("aten.permute.default", type, self=zeros, dims=back)


def _dtype(type: Type) -> Opaque:
    return constant(getattr(torch, str(type.dtype)))


_SLICE = "aten.slice.Tensor"


def constant(value: object) -> Opaque:
    return Opaque(repr(value), value)


def shape_of(atom: Atom) -> Shape:
    return atom.type.shape or ()
