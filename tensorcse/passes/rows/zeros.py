"""In a backward pass, a row that nobody read has no gradient, and needs no work.

    g = zeros(...); g[:, 0] = dy    ->    dx = zeros(...); dx[:, 0] = dy @ w.T
    dx = g @ w.T                          dw = x[:, 0].T @ dy
    dw = x.T @ g

The backward pass then reads only those rows of x, so the forward pass may drop the others too.
"""

from collections.abc import Iterator

from tensorcse.ir.program import Atom, Binding, shape_of
from tensorcse.passes.rows.demands import (
    Demand,
    Member,
    Seed,
    Shrinking,
    downstream,
    seed_of,
)
from tensorcse.passes.rows.graph import Graph
from tensorcse.passes.rows.selection import best_start, connected


def find(graph: Graph) -> Iterator[Shrinking]:
    if not graph.dialect.differentiated:
        return
    nonzero: dict[Atom | None, Demand] = {}  # the only rows of a value that may be
    seeds: dict[Binding, Seed] = {}
    members = []
    for binding in graph.function.bindings:
        member = _member(graph, binding, nonzero)
        if member is None and (seed := _seed(graph, binding)):
            seeds[binding] = seed
            member = Member(binding, seed.demand, [None] * len(binding.operands), vanishes=True)
        if member is not None:
            members.append(member)
            rows = (var for i, var in enumerate(binding.results) if i not in member.summed)
            nonzero.update(dict.fromkeys(filter(None, rows), member.demand))
    for group in connected(members):
        chosen, saved = best_start(graph, group)
        if chosen:
            own = [seeds[member.binding] for member in chosen if member.binding in seeds]
            yield Shrinking("zero", chosen, saved, own)


def _seed(graph: Graph, binding: Binding) -> Seed | None:
    pick = graph.dialect.scatters(binding, graph.maker.get)
    seed = pick and seed_of(binding, pick, shape_of(binding.results[0]))
    return (
        seed if seed and seed.exact in (None, seed.demand.rows) and graph.is_pure(binding) else None
    )


def _member(graph: Graph, binding: Binding, nonzero: dict[Atom | None, Demand]) -> Member | None:
    sparse = {i: nonzero[atom] for i, atom in enumerate(binding.operands) if atom in nonzero}
    if not sparse or not graph.may_shrink(binding):
        return None
    if not graph.dialect.is_linear(binding, nonzero.__contains__, graph.maker.get):
        return None
    index, demand = next(iter(sparse.items()))
    member = downstream(graph.dialect, binding, index, demand) or _sum(
        graph, binding, index, demand
    )
    if member is None or any(member.operands[i] != each for i, each in sparse.items()):
        return None
    # After an unpadded window, a row of zeros gets the terms of its neighbours.
    is_rowwise = all(own.place.rows == member.demand.place.rows for _, own in member.reads())
    return member if is_rowwise else None


def _sum(graph: Graph, binding: Binding, index: int, demand: Demand) -> Member | None:
    def along(axis: int) -> Demand:
        return demand._replace(place=place._replace(axis=axis))

    place = demand.place
    sums = {own.axis: each for each in graph.dialect.sums(binding) if (own := each.follows[index])}
    if not sums.keys() >= {place.axis, place.axis + place.width - 1}:
        return None
    follows, summed, axis = sums[place.axis]
    if any(follow.multiple > 1 or follow.unbroken for follow in follows if follow):
        return None
    operands = [follow and along(follow.axis) for follow in follows]
    return Member(binding, along(axis), operands, summed=summed)
