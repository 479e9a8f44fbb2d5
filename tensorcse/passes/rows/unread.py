"""Moves a pick of rows up through its producers, while no other reader needs the rest.

h = norm(x + gelu(x @ u) @ v)    ->    r = x[:, :1]
y = h[:, 0]                            y = norm(r + gelu(r @ u) @ v)[:, 0]
"""

import heapq
from collections import defaultdict
from collections.abc import Iterator

from tensorcse.ir.program import Atom, Binding, shape_of
from tensorcse.passes.rows.demands import (
    Demand,
    Member,
    Seed,
    Shrinking,
    seed_of,
    upstream,
)
from tensorcse.passes.rows.graph import Graph
from tensorcse.passes.rows.selection import connected

_MOST_SWEEPS = 4


def find(graph: Graph) -> Iterator[Shrinking]:
    """In `h[:, -1][:, :9]` the second pick takes the first in. If in vain, that one is next."""
    seeds = {seed.binding: seed for seed in _seeds(graph)}
    for _ in range(_MOST_SWEEPS):
        members = _sweep(graph, seeds)
        regions = [_best(graph, group, seeds) for group in connected(members)]
        if found := list(filter(None, regions)):
            yield from found
            return
        seeds = {m.binding: seeds[m.binding] for m in members if m.binding in seeds}


def _seeds(graph: Graph) -> Iterator[Seed]:
    for binding in graph.function.bindings:
        pick = graph.dialect.picks(binding, graph.maker.get)
        if pick is None or pick.atom not in graph.maker or pick.atom in graph.returned:
            continue
        seed = seed_of(binding, pick, shape_of(pick.atom))
        if seed is None or graph.returned_views[graph.base(pick.atom)] > 1:  # they may overlap
            continue
        if graph.is_pure(binding) and graph.setting.may_replace(binding):
            yield seed


def _sweep(graph: Graph, seeds: dict[Binding, Seed]) -> list[Member]:
    """From the last binding to the first, so that each has heard from all of its readers."""
    wanted: dict[Atom, dict[Binding, list[Demand]]] = defaultdict(dict)
    queued = {graph.slot[binding] for binding in seeds}
    pending, members = sorted(-slot for slot in queued), []
    while pending:
        binding = graph.function.bindings[-heapq.heappop(pending)]
        demand = _joint_demand(graph, binding, wanted)
        member = demand and graph.may_shrink(binding) and upstream(graph.dialect, binding, demand)
        reads: list[tuple[Atom, Demand]] = []
        if member:
            members.append(member)
            pairs = zip(binding.operands, member.operands, strict=True)
            whole = {atom for atom, own in pairs if own is None}
            reads = [(atom, own) for atom, own in member.reads() if atom not in whole]
        elif seed := seeds.get(binding):
            reads = [(seed.pick.atom, seed.demand)] if _reads_once(seed) else []
        for atom, own in reads:
            wanted[atom].setdefault(binding, []).append(own)
            if (maker := graph.maker.get(atom)) and graph.slot[maker] not in queued:
                queued.add(graph.slot[maker])
                heapq.heappush(pending, -graph.slot[maker])
    return members[::-1]


def _reads_once(seed: Seed) -> bool:
    return seed.binding.operands.count(seed.pick.atom) == 1


def _joint_demand(
    graph: Graph, binding: Binding, wanted: dict[Atom, dict[Binding, list[Demand]]]
) -> Demand | None:
    demands: list[Demand] = []
    for var in binding.defines():
        if var in graph.returned or not graph.element_readers(var) <= wanted[var].keys():
            return None
        demands += (demand for each in wanted[var].values() for demand in each)
    joint = demands[0] if demands else None
    for demand in demands:
        joint = joint and joint.hull(demand)
    return joint


def _best(graph: Graph, members: list[Member], seeds: dict[Binding, Seed]) -> Shrinking | None:
    """Going further up saves more work, but there may be more values to pick rows from."""
    joined = {member.binding for member in members}
    edges: dict[Atom, dict[Demand, float]] = defaultdict(dict)
    saved, best, count = 0.0, 0.0, 0
    for taken, member in enumerate(reversed(members), 1):
        saved += graph.saving(member)
        for var in member.binding.defines():
            saved += sum(edges.pop(var, {}).values())
            picks = graph.element_readers(var) - joined
            saved += sum(graph.copying(var, demand) for demand in {seeds[b].demand for b in picks})
        for atom, demand in member.reads():
            if demand not in edges[atom]:
                edges[atom][demand] = graph.copying(atom, demand)
                saved -= edges[atom][demand]
        if saved > best + graph.setting.kernel_seconds(0, 0) / 2:
            best, count = saved, taken
    if not count:
        return None
    chosen = members[-count:]
    made = {var for member in chosen for var in member.binding.defines()}
    # A view of a value that stays whole has to go on sharing its storage.
    readers = {b for var in made if graph.base(var) in made for b in graph.element_readers(var)}
    own = [seeds[binding] for binding in sorted(readers - joined, key=graph.slot.__getitem__)]
    is_safe = own and graph.in_one_stretch([chosen[0].binding, own[-1].binding])
    return Shrinking("unread", chosen, best, own) if is_safe else None
