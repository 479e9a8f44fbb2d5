"""The search for a schedule within a budget."""

from random import Random

from tensorcse.plan.scheduling.anneal import Annealer
from tensorcse.plan.scheduling.dag import Dag, peak
from tensorcse.plan.scheduling.greedy import descend
from tensorcse.plan.scheduling.tidy import drop_repeats, tidied
from tensorcse.plan.scheduling.timeline import Timeline, footprint

QUICK_EFFORT = 0.005
"""An effort for callers that search several times: the greedy wins and a short polish."""

# Work is counted in the timeline's steps, of which a core does about two million a second.
_GREEDY_WORK_PER_NODE = 150
_ANNEALING_WORK_PER_NODE = 40_000
_MOST_ANNEALING_WORK = 16_000_000
_ORDER_SHARE = 0.2
_SEED = 0


class _Best:
    """The cheapest schedule seen within the goal, or else the leanest."""

    def __init__(self, timeline: Timeline, goal: int) -> None:
        self.goal = goal
        self.least_cost = timeline.cost
        self.limit = timeline.peak()
        self.cost = timeline.cost
        self.schedule = timeline.schedule()

    def consider(self, timeline: Timeline) -> None:
        limit = max(timeline.peak(), self.goal)
        if (limit, timeline.cost) < (self.limit, self.cost):
            self.limit, self.cost, self.schedule = limit, timeline.cost, timeline.schedule()
            timeline.work += len(self.schedule) // 20

    def is_optimal(self) -> bool:
        return self.limit == self.goal and self.cost <= self.least_cost * (1 + 1e-12)

    def descend(self, timeline: Timeline, work: int) -> None:
        timeline = Timeline(timeline.dag, descend(timeline, self.goal, work))
        drop_repeats(timeline, max(self.goal, timeline.peak()))
        self.consider(timeline)

    def anneal(self, timeline: Timeline, work: int, random: Random, *, recomputing: bool) -> None:
        for _ in Annealer(timeline, self.goal, random).walk(work, recomputing=recomputing):
            self.consider(timeline)
            if self.is_optimal():
                return


def search(dag: Dag, budget: int, *, effort: float = 1.0) -> list[int]:
    """The cheapest schedule found whose peak is within the budget, or else the leanest found."""
    baseline = list(range(len(dag.size)))
    baseline_peak = peak(dag, baseline)
    if not baseline or baseline_peak <= budget:
        return baseline
    goal = max(budget, _least_peak(dag))
    if baseline_peak <= goal:
        return baseline

    annealing = int(effort * min(_ANNEALING_WORK_PER_NODE * len(baseline), _MOST_ANNEALING_WORK))
    greedy = _GREEDY_WORK_PER_NODE * len(baseline) + annealing // 8
    random = Random(_SEED)

    timeline = Timeline(dag, baseline)
    best = _Best(timeline, goal)
    best.descend(timeline, greedy)
    if not best.is_optimal() and annealing > _GREEDY_WORK_PER_NODE * len(baseline):
        # Order is free, so see how far it goes alone before paying for any recomputation.
        timeline = Timeline(dag, baseline)
        best.anneal(timeline, int(annealing * _ORDER_SHARE), random, recomputing=False)
        best.descend(timeline, greedy)
        timeline = Timeline(dag, best.schedule)
        best.anneal(timeline, int(annealing * (1 - _ORDER_SHARE)), random, recomputing=True)
        best.descend(timeline, greedy)
    return tidied(dag, best.schedule, goal, greedy)


def _least_peak(dag: Dag) -> int:
    """A bound that no schedule beats: one node with its inputs, or all the kept results."""
    one_node = max(
        footprint(dag, node) + sum(dag.size[operand] for operand in set(inputs))
        for node, inputs in enumerate(dag.inputs)
    )
    return max(one_node, sum(dag.size[node] for node in dag.kept))
