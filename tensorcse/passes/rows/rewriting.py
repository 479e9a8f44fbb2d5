"""Writes a region on fewer rows. The old bindings stay beside the new, until nothing reads them."""

from collections import defaultdict
from functools import cached_property

from tensorcse.ir import sizes
from tensorcse.ir.program import Atom, Binding, Var, shape_of
from tensorcse.ir.rows import Lookup, Place, Range
from tensorcse.ir.types import Shape
from tensorcse.passes.rows.demands import ONE_COPY, Demand, Member, Seed, Shrinking, Span
from tensorcse.passes.rows.graph import Graph
from tensorcse.passes.rows.writer import UnwritableError, Writer

Edits = dict[Binding, list[Binding]]
"""What takes the place of each binding."""


def rewritten(graph: Graph, region: Shrinking, writer: Writer) -> Edits:
    """Raises UnwritableError where the target cannot say it."""
    return _Rewriting(graph, region, writer).run()


class _Rewriting:
    def __init__(self, graph: Graph, region: Shrinking, writer: Writer) -> None:
        self._graph, self._region, self._out = graph, region, writer
        self._seeds = {seed.binding: seed for seed in region.seeds}
        self._members: dict[Binding, list[Member]] = defaultdict(list)
        for member in region.members:
            self._members[member.binding].append(member)
        self._made = {var for binding in self._members for var in binding.defines()}
        self._pieces: dict[Atom, dict[Demand, Atom]] = defaultdict(dict)
        self._picked: dict[tuple[Atom, Demand], Atom] = {}

    def run(self) -> Edits:
        graph, out, edits = self._graph, self._out, Edits()
        is_unread = self._region.kind == "unread"
        readers = (each for var in self._made for each in graph.readers[var])
        measuring = set(filter(graph.dialect.reads_sizes, readers))
        # The indices of a pick may be computed after the rows that they choose from.
        has_indices = is_unread and any(seed.exact is None for seed in self._region.seeds)
        waiting: list[Member] = []
        edited = {*self._members, *self._seeds, *measuring}
        for binding in sorted(edited, key=graph.slot.__getitem__):
            for atom in binding.uses():
                if atom not in self._made:
                    out.offer(atom)
            waiting += self._members.get(binding, ())
            is_pick = is_unread and binding in self._seeds
            has_indices &= not is_pick
            while waiting and not has_indices:
                self._write(waiting.pop(0))
            out.origin, staying = binding, []
            if binding in measuring:
                out.define_sizes(binding.defines()[0])
            elif is_pick:
                self._finish(self._seeds[binding])
            else:
                staying = [binding] if is_unread else self._widen(self._members[binding][0])
            edits[binding] = [*out.written(), *staying]
        return edits

    def _write(self, member: Member) -> None:
        binding, demand, out = member.binding, member.demand, self._out
        out.origin, results = binding, binding.defines()
        shapes = [
            None if binding.results.index(var) in member.summed else _piece_shape(var, demand)
            for var in results
        ]
        pieces: list[Atom]
        if member.vanishes:
            pieces = [out.reshape(self._seeds[binding].pick.atom, shapes[0] or ())]
        else:
            pairs = zip(binding.operands, member.operands, strict=True)
            operands = [self._rows(atom, own) if atom and own else atom for atom, own in pairs]
            pieces = [*out.rerun(member.as_run or binding, operands, shapes)]
        for var, piece in zip(results, pieces, strict=True):
            self._pieces[var][demand] = piece

    def _rows(self, atom: Atom, demand: Demand) -> Atom:
        """From a piece that holds them, or else from the whole value."""
        if demand in (pieces := self._pieces[atom]):
            return pieces[demand]
        if (atom, demand) not in self._picked:
            wider = next((own for own in pieces if own.hull(demand) == own), None)
            source = atom if wider is None else pieces[wider]
            self._picked[atom, demand] = self._pick(source, shape_of(atom), wider, demand)
        return self._picked[atom, demand]

    def _pick(self, source: Atom, whole: Shape, held: Demand | None, demand: Demand) -> Atom:
        out, (place, rows) = self._out, demand
        lengths: Shape = held.counts if held else (place.rows,)
        chosen: Range | Lookup
        if isinstance(rows, Span):
            chosen = rows.range_within(_span_of(held, place))
        elif rows != ONE_COPY:
            chosen, lengths = rows, rows.axes
        elif sizes.at_most(1, place.rows):
            chosen = Range(0, 1)
        else:
            raise UnwritableError
        axis, split = _split(whole, place, lengths)
        _, shape = _split(whole, place, demand.counts)
        picked = out.pick(out.reshape(source, split), axis, chosen, shape)
        return out.reshape(picked, demand.piece_shape(whole))

    def _finish(self, seed: Seed) -> None:
        out, (source, axis, rows), (result,) = self._out, seed.pick, seed.binding.defines()
        ((held, piece),) = self._pieces[source].items()
        if seed.exact is not None and isinstance(rows, Range):
            own = seed.exact.range_within(_span_of(held, held.place))
            if rows.is_index or own != Range(0, None):
                piece = out.pick(
                    piece, axis, own._replace(is_index=rows.is_index), shape_of(result)
                )
        else:
            piece = out.reshape(piece, shape_of(result))
        out.define(result, piece)

    def _widen(self, member: Member) -> list[Binding]:
        """A view is not widened: it is returned, to stay and read its widened base."""
        binding = member.binding
        if self._graph.is_alias(binding):
            return [] if self._read_whole.isdisjoint(binding.defines()) else [binding]
        for var in filter(self._read_whole.__contains__, binding.defines()):
            piece = self._pieces[var][member.demand]
            if binding.results.index(var) not in member.summed:
                piece = self._widened(piece, shape_of(var), member.demand)
            self._out.define(var, piece)
        return []

    @cached_property
    def _read_whole(self) -> set[Atom | None]:
        """All that is read in another way than as one of its pieces."""
        graph, members = self._graph, self._members
        made = {
            (var, member.demand)
            for member in self._region.members
            for index, var in enumerate(member.binding.results)
            if index not in member.summed
        }
        found: set[Atom | None] = {*graph.returned}
        found.update(var for var in self._made if not graph.element_readers(var) <= members.keys())
        for member in reversed(self._region.members):
            binding = member.binding
            stays = graph.is_alias(binding) and not found.isdisjoint(binding.defines())
            pairs = zip(binding.operands, member.operands, strict=True)
            found.update(atom for atom, own in pairs if stays or (atom, own) not in made)
        return found

    def _widened(self, piece: Atom, whole: Shape, demand: Demand) -> Atom:
        out, (place, rows) = self._out, demand
        if rows == ONE_COPY and place.outer == 1:
            return out.tile(piece, place.axis, place.rows, whole)
        lengths = rows.axes if isinstance(rows, Lookup) and rows != ONE_COPY else (place.rows,)
        axis, shape = _split(whole, place, lengths)
        piece = out.reshape(piece, _split(whole, place, demand.counts)[1])
        if rows == ONE_COPY:
            return out.reshape(out.expand(piece, shape), whole)
        chosen = rows.range_within(Span(0, place.rows)) if isinstance(rows, Span) else rows
        return out.reshape(out.scatter(piece, axis, chosen, shape), whole)


def _piece_shape(var: Var, demand: Demand) -> Shape | None:
    """None for a result that has no rows, such as the random state of attention."""
    has_rows = len(shape_of(var)) >= demand.place.axis + demand.place.width
    return demand.piece_shape(shape_of(var)) if has_rows else None


def _span_of(held: Demand | None, place: Place) -> Span:
    return held.rows if held and isinstance(held.rows, Span) else Span(0, place.rows)


def _split(whole: Shape, place: Place, lengths: Shape) -> tuple[int, Shape]:
    """With the rows as axes of their own, of these lengths: the first of those, and the shape."""
    outer, inner = (() if size == 1 else (size,) for size in (place.outer, place.inner))
    before = (*whole[: place.axis], *outer)
    return len(before), (*before, *lengths, *inner, *whole[place.axis + place.width :])
