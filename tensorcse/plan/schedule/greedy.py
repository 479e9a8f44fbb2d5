"""Quick wins: relieve the highest step with the edits that save most for their cost."""

from collections.abc import Iterator

import numpy as np

from tensorcse.plan.schedule.reruns import Rerun, chains, recompute
from tensorcse.plan.schedule.shifts import Shift, shift
from tensorcse.plan.schedule.timeline import Timeline

_LONGEST_CHAIN = 12
_MOST_MOVED = 16
_SHIFTED_RESULTS = 6
# Each round lowers a step by at most this share, so that other high steps get their turn.
_STRIDE = 0.15


def descend(timeline: Timeline, goal: int, work: int) -> list[int]:
    """Lower the peak towards the goal until no edit helps or the work is spent.

    Returns the schedule as of the last fall of the peak, since later edits bought nothing.
    """
    stop = timeline.work + work
    peak, order = timeline.peak(), timeline.order.copy()
    while peak > goal and timeline.work < stop and _relieve(timeline, goal, peak, stop):
        if timeline.peak() < peak:
            peak, order = timeline.peak(), timeline.order.copy()
    return [timeline.node[run] for run in order[:-1]]


def _relieve(timeline: Timeline, goal: int, peak: int, stop: int) -> bool:
    """Edit until the first highest step is a stride lower, and tell whether any edit helped."""
    hot = timeline.order[int(timeline.memory.argmax())]
    threshold = max(goal, int(peak * (1 - _STRIDE)))
    relieved = False
    for edit in _edits(timeline, hot, peak - goal):
        if edit and _helps(timeline, edit, threshold, peak):
            edit.apply(timeline)
            relieved = True
            if not timeline.has(hot) or timeline.memory[timeline.step[hot]] <= threshold:
                break
        if timeline.work >= stop:
            break
    return relieved


def _helps(timeline: Timeline, edit: Shift | Rerun, threshold: int, peak: int) -> bool:
    timeline.work += 15
    new = np.asarray(edit.memory)
    if new.max() > peak:
        return False
    # The fourth power lets one high step outweigh many that are just over the threshold.
    old = timeline.memory[edit.start : edit.stop]
    before, after = (
        np.square(np.square(m[m > threshold] - float(threshold))).sum() for m in (old, new)
    )
    return bool(after < (1 - 1e-9) * before)


def _edits(timeline: Timeline, hot: int, excess: int) -> Iterator[Shift | Rerun | None]:
    """Edits that free idle results at the hot run, each valid when it is yielded."""
    step = timeline.step
    idle = sorted(timeline.idle_at(step[hot]), key=lambda run: -timeline.size[run])
    for run in idle[:_SHIFTED_RESULTS]:
        reader = timeline.last_user[run]
        if step[run] < step[hot] < step[reader]:
            ready = max(step[source] for source in timeline.sources[reader]) + 1
            yield shift(timeline, reader, min(ready, step[hot]), _MOST_MOVED)
        if step[run] < step[hot] and (use := timeline.next_use(run, step[hot])):
            yield shift(timeline, run, use - 1, _MOST_MOVED)

    ranked = []
    for run in idle:
        if step[run] < step[hot] and (at := timeline.next_use(run, step[hot])):
            most_saved = 0
            for chain in chains(timeline, run, step[hot], at, _LONGEST_CHAIN):
                if chain.saved > most_saved:
                    most_saved = chain.saved
                    price = chain.cost / min(chain.saved, excess)
                    ranked.append((price, -chain.saved, run, chain.nodes))
                if chain.saved == timeline.size[run]:
                    break
    for _, _, run, nodes in sorted(ranked):
        if at := timeline.next_use(run, step[hot]):
            yield recompute(timeline, nodes, at)
