"""The pieces of a region as a fixed number of windows, since PyTorch's graphs have no loop."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tensorcse.dialects.aten import calls, layouts, tables
from tensorcse.dialects.aten.building import Builder
from tensorcse.ir import sizes
from tensorcse.ir.axes import Cut
from tensorcse.ir.program import Atom, Binding, Function, Slot, Var, shape_of
from tensorcse.ir.regions import CoverageError, Region, Tiling
from tensorcse.ir.sample import Sample
from tensorcse.ir.sizes import Size
from tensorcse.ir.types import Type


def windows(tiling: Tiling, least_units: int, *, disjoint: bool = False) -> list[Window]:
    """Equally long windows, which cover the rows at every size.

    The last is moved back to fit. With `disjoint`, which needs no halo, it takes what is left.
    """
    units = sizes.floordiv(tiling.rows - 2 * tiling.halo, tiling.alignment)
    if not isinstance(units, int) and disjoint:
        each, last = sizes.floordiv(units, tiling.trips), tiling.trips - 1
        equal = (Window(tiling, trip * each, units - each) for trip in range(last))
        return [*equal, Window(tiling, last * each, last * each)]
    if not isinstance(units, int):
        return _spread(tiling, sizes.maximum(units, 1))
    step = max(-(-units // tiling.trips), least_units)
    trimmed = max(units - step, 0)
    found = [Window(tiling, lead, trimmed) for lead in range(0, trimmed, step)]
    last = step * len(found) if disjoint else trimmed
    return [*found, Window(tiling, last, last)]


def _spread(tiling: Tiling, units: Size) -> list[Window]:
    """Evenly along a dynamic axis. On a short one they coincide, so none is ever empty.

    The one spare unit proves to PyTorch that a size is not 1; `min` and `max` would slow it down.
    """
    sampled = (tiling.length - 2 * tiling.halo) // tiling.alignment
    trips = max(2, -(-(sampled - 1) // max(tiling.piece // tiling.alignment - 1, 1)))
    trimmed = units - 1 - sizes.floordiv(units + trips - 2, trips)
    leads = (sizes.floordiv(trimmed * trip, trips - 1) for trip in range(trips))
    return [Window(tiling, lead, trimmed) for lead in leads]


def verify_cover(region: Region, windows: Sequence[Window], sample: Sample) -> None:
    """At the sample's sizes, every row of a result is made, and every term of a sum added once."""
    halo, stored = region.tiling.halo, [(var, cut) for var, cut in region.outputs if cut]
    for once, values in ((False, stored), (True, region.terms())):
        for atom, cut in values:
            rows, spans = sample.shape(atom)[cut.axis], []
            for window in windows:
                start = sample.size(window.rows(window.lead, cut))
                stop = start + rows - sample.size(window.rows(window.trimmed, cut))
                # The rows next to a trimmed end come out wrong.
                spans.append((start + halo * (start > 0), stop - halo * (stop < rows)))
            require_cover(atom.name, spans, rows, once=once)


def require_cover(name: str, spans: Sequence[tuple[int, int]], rows: int, *, once: bool) -> None:
    reached = 0
    for start, stop in spans:
        if not 0 <= start <= reached or (once and start < reached) or not start < stop <= rows:
            break
        reached = max(reached, stop)
    else:
        if reached == rows:
            return
    raise CoverageError(f"the pieces {list(spans)} do not make up the {rows} rows of {name!r}")


@dataclass
class Window:
    """A run of a region's rows. Both figures count in units of its alignment.

    Attributes:
        lead: What is left out before it.
        trimmed: What is left out at both ends together.
    """

    tiling: Tiling
    lead: Size
    trimmed: Size

    def rows(self, units: Size, cut: Cut) -> Size:
        return units * int(cut.scale * self.tiling.alignment) * cut.outer

    def piece_type(self, atom: Atom, cut: Cut | None) -> Type:
        """Its layout is that of the whole."""
        if cut is None:
            return atom.type
        shape = [
            size - self.rows(self.trimmed, cut) if axis == cut.axis else size
            for axis, size in enumerate(shape_of(atom))
        ]
        return atom.type._replace(shape=tuple(shape))

    def members(self, body: Function, inputs: Sequence[Var], out: Builder) -> Function:
        """The body on one piece of each input. What it needs besides is added to `out`."""
        values: dict[Atom, Var] = dict(zip(body.params, inputs, strict=True))
        bindings = []
        for member in body.bindings:
            for var in member.defines():
                values[var] = Var(self.piece_type(var, var.cut), var.name, var.origin)
            operands = tuple(atom and values[atom] for atom in member.operands)
            piece = replace(member, operands=operands, results=[*map(values.get, member.defines())])
            cut = member.defines()[0].cut
            bindings.append(piece if cut is None else self._resized(piece, cut, out))
        return reading_all(bindings, [values[atom] for atom in body.results])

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


def reading_all(bindings: list[Binding], results: Sequence[Atom]) -> Function:
    """A function whose parameters are all that the bindings read from elsewhere."""
    made = {var for binding in bindings for var in binding.defines()}
    read = dict.fromkeys(atom for binding in bindings for atom in binding.uses())
    params = [atom for atom in read if isinstance(atom, Var) and atom not in made]
    return Function(params, bindings, list(results))
