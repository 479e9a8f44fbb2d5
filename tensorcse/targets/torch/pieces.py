"""A region as one run of its body for each piece, stored into results that exist once."""

from collections.abc import Sequence

import torch

from tensorcse.dialects.aten import layouts
from tensorcse.dialects.aten.building import Builder, Number
from tensorcse.ir.axes import Cut
from tensorcse.ir.program import Atom, Function, Opaque, Var, shape_of
from tensorcse.ir.regions import Region
from tensorcse.ir.sample import Sample
from tensorcse.ir.sizes import Size
from tensorcse.ir.types import Type
from tensorcse.targets.torch import demands
from tensorcse.targets.torch.windows import Window, verify_cover


class Pieces:
    """Writes regions out for PyTorch's own kernels."""

    def __init__(self, out: Builder, sample: Sample, *, exact_sizes: bool) -> None:
        self.out, self.sample, self._exact_sizes = out, sample, exact_sizes

    def write(self, region: Region, windows: Sequence[Window], overwritten: int | None) -> None:
        """The one result takes the storage of the operand `overwritten`, if there is one."""
        verify_cover(region, windows, self.sample)
        out, halo = self.out, region.tiling.halo
        sources = [
            self.source(region, atom, None if index == overwritten else cut)
            for index, (atom, cut) in enumerate(region.inputs)
        ]
        totals: dict[Var, Var] = {}
        for var, cut in region.outputs:
            if overwritten is not None:
                totals[var] = sources[overwritten]
            elif cut is None:
                totals[var] = self._zeros(var)
            elif self._exact_sizes:
                totals[var] = self._allocate(region, var, cut, var, 0)
        for window in windows:
            if overwritten is not None:
                (sources[overwritten],) = totals.values()
            inputs = [
                source if param.cut is None else self._slice(window, source, param.cut)
                for source, param in zip(sources, region.body.params, strict=True)
            ]
            members = demands.met(window.members(region.body, inputs, out), region, window, out)
            pieces = self.run(region, window, members, list(totals.values()))
            for (var, cut), piece in zip(region.outputs, pieces, strict=True):
                if cut is None:
                    totals[var] = self.add(totals[var], piece)
                    continue
                start = out.number(window.rows(window.lead, cut))
                if var not in totals:
                    more_rows = window.rows(window.trimmed, cut)
                    totals[var] = self._allocate(region, var, cut, piece, more_rows)
                # The wrong rows at its other end are overwritten by the next piece.
                if halo and window is not windows[0]:
                    piece = out.call(_SLICE, self=piece, dim=cut.axis, start=halo)
                    start = out.add(start, halo)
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

    def run(
        self, region: Region, window: Window, members: Function, totals: list[Var]
    ) -> list[Var]:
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

    def _allocate(self, region: Region, result: Var, cut: Cut, like: Var, more_rows: Size) -> Var:
        out, axis = self.out, cut.axis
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
