"""The search for a schedule within a budget: greedy reordering and rematerialization."""

from tensorcse.plan.schedule.dag import Dag, peak
from tensorcse.plan.schedule.greedy import descend
from tensorcse.plan.schedule.reruns import hold
from tensorcse.plan.schedule.timeline import Timeline, footprint

QUICK, THOROUGH = 150, 2_000
"""The work for each node, in the timeline's steps. A core does about two million a second."""
_REPEAT_ROUNDS = 4


def search(dag: Dag, budget: int, work_per_node: int = THOROUGH) -> list[int]:
    """A cheap schedule whose peak is within the budget, or else the leanest found.

    A node that appears again is recomputed. The result is never worse than the baseline order,
    and depends on the arguments alone.
    """
    baseline = list(range(len(dag.size)))
    if not baseline or (before := peak(dag, baseline)) <= (goal := max(budget, _least_peak(dag))):
        return baseline
    work = work_per_node * len(baseline)
    timeline = Timeline(dag, descend(Timeline(dag, baseline), goal, work))
    _drop_repeats(timeline, max(goal, timeline.peak()))
    return timeline.schedule() if timeline.peak() < before else baseline


def _drop_repeats(timeline: Timeline, limit: int) -> None:
    """Hold results in place of recomputing them wherever that fits, the dearest first."""
    cost, node, step = timeline.dag.cost, timeline.node, timeline.step
    # One drop can make room for its neighbour on either side, so the rounds alternate.
    for direction in (1, -1) * _REPEAT_ROUNDS:
        dropped = False
        for run in sorted(timeline.repeats(), key=lambda r: (-cost[node[r]], direction * step[r])):
            edit = hold(timeline, run)
            if edit and edit.memory.max() <= limit:
                edit.apply(timeline)
                dropped = True
        if not dropped:
            return


def _least_peak(dag: Dag) -> int:
    """A bound that no schedule beats: one node with its inputs, or all the kept results."""
    one_node = max(
        footprint(dag, node) + sum(dag.size[operand] for operand in set(inputs))
        for node, inputs in enumerate(dag.inputs)
    )
    return max(one_node, sum(dag.size[node] for node in dag.kept))
