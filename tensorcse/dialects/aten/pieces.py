"""A region as one run of its members for each piece, stored into a result that exists once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from tensorcse.dialects.aten import layouts, tables
from tensorcse.dialects.aten.building import Builder, Number
from tensorcse.ir import sizes
from tensorcse.ir.axes import Cut, Region
from tensorcse.ir.program import Atom, Binding, Function, Opaque, Slot, Var
from tensorcse.ir.sizes import Size
from tensorcse.ir.types import Shape, Type
from tensorcse.plan.sample import Sample

Input = tuple[Atom, Cut | None]


class Windows:
    """Equally long runs of output rows, which cover the output at every size.

    Their number is fixed. The last is moved back to fit, and on a short axis they coincide, so
    none is ever empty. `trimmed` and `leads` count in units of the region's alignment.
    """

    def __init__(self, region: Region, least_units: int) -> None:
        self.region = region
        units = sizes.floordiv(
            shape_of(region.output)[region.axis] - 2 * region.halo, region.alignment
        )
        step = sizes.maximum(sizes.floordiv(units + region.trips - 1, region.trips), least_units)
        self.trimmed = sizes.maximum(units - step, 0)
        inner = (sizes.minimum(step * trip, self.trimmed) for trip in range(1, region.trips - 1))
        self.leads = list(dict.fromkeys([0, *inner, self.trimmed]))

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
        for member in region.members:
            pairs = zip(member.operands, region.operand_cuts[member], strict=True)
            operands = tuple(atom and values[atom, cut] for atom, cut in pairs)
            results: list[Var | None] = []
            for var in member.defines():
                cut = region.cuts[var]
                values[var, cut] = Var(self.piece_type(var, cut), var.name, var.origin)
                results.append(values[var, cut])
            bindings.append(
                self._resized(replace(member, operands=operands, results=results), cut, out)
            )
        made = {var for binding in bindings for var in binding.defines()}
        read = (atom for binding in bindings for atom in binding.uses() if atom not in made)
        params = [atom for atom in dict.fromkeys(read) if isinstance(atom, Var)]
        return Function(params, bindings, [values[region.output, region.cuts[region.output]]])

    def _resized(self, binding: Binding, cut: Cut, out: Builder) -> Binding:
        name, attrs = binding.op.rpartition(".")[0], dict(binding.attrs)
        if name not in tables.SIZED:
            return binding
        stated = list(attrs.pop("size", None) or attrs.pop("shape"))
        operands, entry = list(binding.operands), stated[cut.axis]
        if entry != -1:
            whole: Any = operands[entry.index] if isinstance(entry, Slot) else entry
            size = stated[cut.axis] = out.add(whole, out.number(-self.rows(self.trimmed, cut)))
            if isinstance(size, Var):
                slot = stated[cut.axis] = entry if isinstance(entry, Slot) else Slot(len(operands))
                operands[slot.index : slot.index + 1] = [size]
        if name in tables.RESHAPES:  # a slice may lack the strides that a view needs
            attrs["shape"], op = tuple(stated), "aten.reshape.default"
        else:
            attrs["size"], op = tuple(stated), binding.op
        return replace(binding, op=op, operands=tuple(operands), attrs=attrs)


class Pieces:
    """Writes regions out for PyTorch's own kernels."""

    def __init__(self, out: Builder, sample: Sample, *, exact_sizes: bool) -> None:
        self.out, self.sample, self._exact_sizes = out, sample, exact_sizes

    def write(self, windows: Windows) -> None:
        out, region = self.out, windows.region
        sources = {(atom, cut): self.source(windows, atom, cut) for atom, cut in region.inputs()}
        result = None
        for lead in windows.leads:
            inputs = {
                (atom, cut): source if cut is None else self._slice(windows, source, cut, lead)
                for (atom, cut), source in sources.items()
            }
            piece = self.run(windows, windows.members(inputs, out), lead)
            start = out.number(lead * region.alignment)
            if result is None:
                result = self._allocate(windows, piece)
            elif region.halo:  # the wrong rows at its other end are overwritten by the next piece
                piece = out.call(_SLICE, self=piece, dim=region.axis, start=region.halo)
                start = out.add(start, region.halo)
            result = self.store(result, piece, region.axis, start)
        assert result is not None
        out.call("aten.alias.default", self=result)
        out.bindings[-1].results = [region.output]

    def source(self, windows: Windows, atom: Atom, cut: Cut | None) -> Var:
        assert isinstance(atom, Var)
        return atom

    def run(self, windows: Windows, members: Function, lead: Size) -> Var:
        self.out.bindings += members.bindings
        assert isinstance(members.results[0], Var)
        return members.results[0]

    def store(self, result: Var, piece: Var, axis: int, start: Number) -> Var:
        end = self.out.add(start, self.out.extent(piece, axis))
        place = self.out.call(_SLICE, self=result, dim=axis, start=start, end=end)
        self.out.call("aten.copy_.default", self=place, src=piece)
        return result

    def result_order(self, region: Region) -> Sequence[int]:
        return layouts.memory_order(region.output.type, self.sample.size)

    def _extent(self, tensor: Var, axis: int) -> Number:
        if self._exact_sizes:
            return self.out.number(shape_of(tensor)[axis])
        return self.out.extent(tensor, axis)

    def _slice(self, windows: Windows, source: Var, cut: Cut, lead: Size) -> Var:
        out, type = self.out, windows.piece_type(source, cut)
        start = out.number(windows.rows(lead, cut))
        trail = out.number(windows.rows(lead - windows.trimmed, cut))
        end = out.add(self._extent(source, cut.axis), trail)
        if isinstance(layout := type.layout, layouts.Strided):
            offset = layout.offset + windows.rows(lead, cut) * layout.strides[cut.axis]
            type = type._replace(layout=layout._replace(offset=offset))
        return out.call(_SLICE, type, self=source, dim=cut.axis, start=start, end=end)

    def _allocate(self, windows: Windows, piece: Var) -> Var:
        out, region = self.out, windows.region
        sized = region.output if self._exact_sizes else piece
        shape = [self._extent(sized, axis) for axis in range(len(shape_of(piece)))]
        if sized is piece:
            trimmed = out.number(windows.trimmed * region.alignment)
            shape[region.axis] = out.add(shape[region.axis], trimmed)
        return out.call(
            "aten.empty_strided.default",
            size=shape,
            stride=out.dense_strides(shape, self.result_order(region)),
            dtype=constant(getattr(torch, str(piece.type.dtype))),
            device=constant(torch.device(layouts.device(piece.type))),
        )


_SLICE = "aten.slice.Tensor"


def constant(value: object) -> Opaque:
    return Opaque(repr(value), value)


def shape_of(atom: Atom) -> Shape:
    return atom.type.shape or ()
