"""Take back the edits that a memory limit does not need."""

from tensorcse.plan.schedule.reruns import hold
from tensorcse.plan.schedule.shifts import shift
from tensorcse.plan.schedule.timeline import Timeline

_ORDER_PASSES = 4
_REPEAT_PASSES = 4


def drop_repeats(timeline: Timeline, limit: int) -> None:
    """Hold results in place of recomputing them wherever that fits, the dearest first."""
    cost, node, step = timeline.dag.cost, timeline.node, timeline.step
    # One drop can make room for its neighbour on either side, so the passes alternate.
    for direction in (1, -1) * _REPEAT_PASSES:
        dropped = False
        for run in sorted(timeline.repeats(), key=lambda r: (-cost[node[r]], direction * step[r])):
            edit = hold(timeline, run)
            if edit and edit.memory.max() <= limit:
                edit.apply(timeline)
                dropped = True
        if not dropped:
            return


def restore_order(timeline: Timeline, limit: int, work: int) -> None:
    """Sort the runs towards the baseline order, as far as the limit allows."""
    order = timeline.order
    rank = _baseline_ranks(timeline)
    stop = timeline.work + work
    for _ in range(_ORDER_PASSES):
        moved = False
        for direction in (-1, 1):
            for run in order[:-1][::-direction]:
                if timeline.work > stop:
                    return
                target = _sorted_step(timeline, rank, run, direction, limit)
                edit = shift(timeline, run, target, most_moved=1)
                if edit and max(edit.memory) <= limit:
                    edit.apply(timeline)
                    moved = True
        if not moved:
            return


def _sorted_step(
    timeline: Timeline, rank: dict[int, float], run: int, direction: int, limit: int
) -> int:
    """The step past all the neighbours that outrank a run, or its own if that cannot fit."""
    order = timeline.order
    origin = target = timeline.step[run]
    # Each step passed gains at least this much, which rules out most long moves early.
    gain = -direction * timeline.growth[run]
    while target + direction >= 0 and (rank[run] - rank[order[target + direction]]) * direction > 0:
        target += direction
        timeline.work += 1
        if timeline.memory.item(target) + gain > limit:
            return origin
    return target


def _baseline_ranks(timeline: Timeline) -> dict[int, float]:
    """A first run belongs at its node's number, and a repeat just before its first reader."""
    repeats = set(timeline.repeats())
    rank: dict[int, float] = {timeline.order[-1]: len(timeline.dag.size)}
    for run in reversed(timeline.order[:-1]):
        if run in repeats:
            rank[run] = min(rank[user] for user in timeline.users[run]) - 1 / len(timeline.order)
        else:
            rank[run] = timeline.node[run]
    return rank
