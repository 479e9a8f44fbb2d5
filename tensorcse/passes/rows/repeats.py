"""Computes a row once where it repeats: `f(expand(x))` becomes `expand(f(x))`.

    q = question.expand(4, -1)    ->    h = encoder(question).expand(4, -1, -1).contiguous()
    h = encoder(q)

A value repeats along an axis if every operand that follows this axis does.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from tensorcse.ir.program import Atom, Binding
from tensorcse.ir.rows import Place
from tensorcse.passes.rows.demands import ONE_COPY, Demand, Member, Shrinking, downstream, upstream
from tensorcse.passes.rows.graph import Graph
from tensorcse.passes.rows.selection import best_start, connected

Repeats = dict[Atom, Sequence[Place]]


def find(graph: Graph) -> Iterator[Shrinking]:
    for group in connected(_members(graph, _repeats(graph))):
        members, saved = best_start(graph, group)
        if members:
            yield Shrinking("repeated", members, saved)


def _repeats(graph: Graph) -> Repeats:
    """Where each value's rows are all the same."""
    given = ((param, graph.setting.repeats_of_input(param)) for param in graph.function.params)
    repeats: Repeats = {param: places for param, places in given if places}
    for binding in graph.function.bindings:
        places = list(graph.dialect.copies(binding))
        if not places and repeats.keys().isdisjoint(binding.uses()):
            continue
        if not graph.may_shrink(binding):
            continue
        for index, atom in enumerate(binding.operands):
            for place in repeats.get(atom, ()) if atom else ():
                member = downstream(graph.dialect, binding, index, Demand(place, ONE_COPY))
                if member and all(_holds(repeats, *read) for read in member.reads()):
                    places.append(member.demand.place)
        if places:
            repeats.update(dict.fromkeys(binding.defines(), tuple(dict.fromkeys(places))))
    return repeats


def _holds(repeats: Repeats, atom: Atom, demand: Demand) -> bool:
    return any(place.covers(demand.place) for place in repeats.get(atom, ()))


def _members(graph: Graph, repeats: Repeats) -> list[Member]:
    """Each runs on the rows that its readers want, or else drops its most numerous copies."""
    wanted: dict[Binding | None, dict[Place, None]] = defaultdict(dict)
    members = []
    for binding in reversed(graph.function.bindings):
        if not (own := next((repeats[var] for var in binding.defines() if var in repeats), None)):
            continue
        most = max(own, key=lambda place: graph.setting.sample.size(place.rows))
        for place in wanted[binding] or [most]:
            if member := _member(graph, binding, Demand(place, ONE_COPY)):
                members.append(member)
                for atom, demand in member.reads():
                    wanted[graph.maker.get(atom)][demand.place] = None
    return members[::-1]


def _member(graph: Graph, binding: Binding, demand: Demand) -> Member | None:
    if any(place.covers(demand.place) for place in graph.dialect.copies(binding)):
        return Member(binding, demand, [None] * len(binding.operands))
    return upstream(graph.dialect, binding, demand)
