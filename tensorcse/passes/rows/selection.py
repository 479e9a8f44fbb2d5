"""Which of the bindings that could run on fewer rows should."""

from collections import defaultdict

from tensorcse.ir.program import Atom, Binding
from tensorcse.passes.rows.demands import Member
from tensorcse.passes.rows.graph import Graph


def connected(members: list[Member]) -> list[list[Member]]:
    """The groups that read each other's rows, each in the given order of producers first."""
    parents = {member.binding: member.binding for member in members}
    makers: dict[Atom, Binding] = {var: b for b in parents for var in b.defines()}

    def root(binding: Binding) -> Binding:
        while parents[binding] is not binding:
            parents[binding] = binding = parents[parents[binding]]
        return binding

    for member in members:
        for atom, _ in member.reads():
            if atom in makers:
                parents[root(member.binding)] = root(makers[atom])
    groups: dict[Binding, list[Member]] = defaultdict(list)
    for member in members:
        groups[root(member.binding)].append(member)
    return list(groups.values())


def best_start(graph: Graph, members: list[Member]) -> tuple[list[Member], float]:
    """Up to the best place to widen the results again, and the seconds that this saves."""
    waiting: dict[Atom, set[Binding]] = {}  # by value, those that would read all its rows
    joined: set[Binding] = set()
    saved, best, count = 0.0, 0.0, 0
    for taken, member in enumerate(members, 1):
        if (binding := member.binding) in joined:  # it runs once more, on other rows
            saved -= graph.seconds(binding, member)
            continue
        joined.add(binding)
        saved += graph.saving(member)
        for var in binding.defines():
            is_whole = binding.results.index(var) in member.summed
            if not is_whole and graph.maker.get(graph.base(var)) in joined:
                waiting[var] = graph.element_readers(var)
                saved -= graph.copying(var) if waiting[var] or var in graph.returned else 0
        for atom, demand in dict(member.reads()).items():
            if atom not in waiting:
                saved -= graph.copying(atom, demand) * (graph.maker.get(atom) not in joined)
            elif (rest := waiting[atom]) == {binding} and atom not in graph.returned:
                saved += graph.copying(atom)
            else:
                rest.discard(binding)
        if saved > best + graph.setting.kernel_seconds(0, 0) / 2:
            best, count = saved, taken
    return members[:count], best
