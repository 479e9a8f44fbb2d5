"""Edits that reorder: a run moves, and drags along what must stay on its side."""

from typing import NamedTuple

from tensorcse.plan.schedule.timeline import Timeline


class Shift(NamedTuple):
    """A new order for the steps from `start` to `stop`, and their memory."""

    start: int
    stop: int
    memory: list[int]
    order: list[int]
    last_users: dict[int, int]

    def apply(self, timeline: Timeline) -> None:
        timeline.order[self.start : self.stop] = self.order
        timeline.memory[self.start : self.stop] = self.memory
        step = timeline.step
        for at, run in enumerate(self.order, self.start):
            step[run] = at
        for run, user in self.last_users.items():
            timeline.set_last_user(run, user)


def shift(timeline: Timeline, run: int, target: int, most_moved: int) -> Shift | None:
    """Move a run just past the one at step `target`, unless that moves too many others."""
    step, order, last_user = timeline.step, timeline.order, timeline.last_user
    origin, end = step[run], len(order) - 1
    timeline.work += 3
    if target == origin or origin == end or not 0 <= target < end:
        return None
    later = target > origin
    start, stop = (origin, target + 1) if later else (target, origin + 1)
    neighbours = timeline.users if later else timeline.sources
    effect = timeline.next_effect if later else timeline.previous_effect

    moved, moving = [run], {run}
    for member in moved:
        bound = [*neighbours[member], effect[member]] if member in effect else neighbours[member]
        for other in bound:
            if start <= step[other] < stop and other not in moving:
                moving.add(other)
                moved.append(other)
        if len(moved) > most_moved:
            return None
    if len(moved) == stop - start:
        return None
    moved.sort(key=step.__getitem__)
    passed = [other for other in order[start:stop] if other not in moving]
    timeline.work += 5 + 2 * len(moved) + len(passed) // 3

    last_users = {}
    if later:
        new_order = passed + moved
        for member in moved:
            for source in timeline.sources[member]:
                if step[last_user[source]] < stop:
                    last_users[source] = member
    else:
        new_order = moved + passed
        for member in moved:
            for source in timeline.sources[member]:
                if last_user[source] == member:
                    latest = start - 1
                    for user in timeline.users[source]:
                        if step[user] > latest and user not in moving:
                            latest = step[user]
                            last_users[source] = user

    return Shift(
        start, stop, _memory(timeline, start, new_order, last_users), new_order, last_users
    )


def _memory(
    timeline: Timeline, start: int, order: list[int], last_users: dict[int, int]
) -> list[int]:
    growth, size, footprint = timeline.growth, timeline.size, timeline.footprint
    last_user = timeline.last_user
    # Patching `growth` and undoing it is faster than an overlay consulted at every step.
    for source, user in last_users.items():
        growth[last_user[source]] += size[source]
        growth[user] -= size[source]
    live = timeline.live_before(start)
    memory = []
    for run in order:
        memory.append(live + footprint[run])
        live += growth[run]
    for source, user in last_users.items():
        growth[last_user[source]] -= size[source]
        growth[user] += size[source]
    return memory
