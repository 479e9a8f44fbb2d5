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
_DESCENT_WORK_PER_NODE = 2_000
_ANNEALING_WORK_PER_NODE = 40_000
_MOST_ANNEALING_WORK = 10_000_000
_SEED = 0


def search(dag: Dag, budget: int, *, effort: float = 1.0) -> list[int]:
    """The cheapest schedule found whose peak is within the budget, or else the leanest found.

    A node that appears again is recomputed. The result is never worse than the baseline order,
    and depends on the arguments alone. An effort of 1 spends up to about ten seconds.
    """
    baseline = list(range(len(dag.size)))
    baseline_peak = peak(dag, baseline)
    if not baseline or baseline_peak <= budget:
        return baseline
    goal = max(budget, _least_peak(dag))
    if baseline_peak <= goal:
        return baseline

    annealing = int(effort * min(_ANNEALING_WORK_PER_NODE * len(baseline), _MOST_ANNEALING_WORK))
    least_greedy = _GREEDY_WORK_PER_NODE * len(baseline)
    greedy = least_greedy + annealing // 16

    best = _Search(dag, goal, baseline_peak)
    best.descend(baseline, greedy)
    # With only a few moves for each node, annealing finds nothing that the descent has not.
    if annealing > least_greedy:
        # Order is free, so it goes first. Recomputation then grows from that order, and only
        # the last walk starts from the best so far, which may be the descent's dead end.
        ordered = best.anneal(baseline, annealing // 5, recomputing=False)
        best.descend(ordered, greedy)
        best.descend(best.anneal(ordered, 2 * annealing // 5, recomputing=True), greedy)
        best.descend(best.anneal(best.schedule, 2 * annealing // 5, recomputing=True), greedy)
    return tidied(dag, best.schedule, goal, greedy)


class _Search:
    """Keeps the best schedule that its phases see, and skips them once it is optimal."""

    def __init__(self, dag: Dag, goal: int, baseline_peak: int) -> None:
        self.dag = dag
        self.goal = goal
        self.random = Random(_SEED)
        self.schedule = list(range(len(dag.size)))
        self.limit = baseline_peak
        self.cost = self.least_cost = sum(dag.cost)

    def descend(self, start: list[int], work: int) -> None:
        if self._is_optimal():
            return
        timeline = Timeline(self.dag, descend(Timeline(self.dag, start), self.goal, work))
        drop_repeats(timeline, max(self.goal, timeline.peak()))
        self._consider(timeline)

    def anneal(self, start: list[int], work: int, *, recomputing: bool) -> list[int]:
        """Returns the schedule where the walk ends."""
        if self._is_optimal():
            return start
        timeline = Timeline(self.dag, start)
        for _ in Annealer(timeline, self.goal, self.random).walk(work, recomputing=recomputing):
            self._consider(timeline)
            if self._is_optimal():
                break
        return timeline.schedule()

    def _consider(self, timeline: Timeline) -> None:
        limit = max(timeline.peak(), self.goal)
        if (limit, timeline.cost) < (self.limit, self.cost):
            self.limit, self.cost, self.schedule = limit, timeline.cost, timeline.schedule()
            timeline.work += len(self.schedule) // 20

    def _is_optimal(self) -> bool:
        return self.limit == self.goal and self.cost <= self.least_cost * (1 + 1e-12)


def relieve(dag: Dag, budget: int) -> list[int]:
    """By descent alone, which keeps most of the order that a compiler fuses and regions need."""
    baseline = list(range(len(dag.size)))
    goal, work = max(budget, _least_peak(dag)), _DESCENT_WORK_PER_NODE * len(baseline)
    if (baseline_peak := peak(dag, baseline)) <= goal:
        return baseline
    (best := _Search(dag, goal, baseline_peak)).descend(baseline, work)
    return best.schedule


def _least_peak(dag: Dag) -> int:
    """A bound that no schedule beats: one node with its inputs, or all the kept results."""
    one_node = max(
        footprint(dag, node) + sum(dag.size[operand] for operand in set(inputs))
        for node, inputs in enumerate(dag.inputs)
    )
    return max(one_node, sum(dag.size[node] for node in dag.kept))
