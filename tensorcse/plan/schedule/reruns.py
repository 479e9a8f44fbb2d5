"""Edits that recompute a chain of nodes in place of holding a result, or undo that."""

from collections.abc import Iterator
from dataclasses import dataclass
from heapq import heappop, heappush
from typing import NamedTuple

import numpy as np

from tensorcse.plan.schedule.timeline import Memory, Timeline


class Chain(NamedTuple):
    """Nodes to run again, with estimates of the bytes saved and the compute added."""

    nodes: tuple[int, ...]
    saved: int
    cost: float


def chains(timeline: Timeline, run: int, hot: int, at: int, longest: int) -> Iterator[Chain]:
    """Ever longer chains that rebuild a result at step `at`, to free it at the earlier `hot`.

    Each one also recomputes the largest input that the one before would have had to hold.
    """
    dag, step, users = timeline.dag, timeline.step, timeline.users
    nodes: tuple[int, ...] = ()
    seen = {timeline.node[run]}
    # A run whose readers all go with it is moved rather than repeated, which costs nothing.
    held = [(-timeline.size[run], run, timeline.next_use(run, -1) >= at)]
    saved, cost = 0, 0.0
    while held and len(nodes) < longest:
        negative_size, run, moves = heappop(held)
        node = timeline.node[run]
        if node in dag.fixed or node in dag.kept or (node in dag.once and not moves):
            continue
        nodes += (node,)
        saved -= negative_size
        cost += 0 if moves else dag.cost[node]
        timeline.work += 3 + len(dag.inputs[node]) // 2
        for operand in dag.inputs[node]:
            if operand not in seen:
                seen.add(operand)
                source = timeline.latest_run(operand, at)
                if step[timeline.last_user[source]] < hot:
                    saved -= timeline.size[source]
                    alone = moves and len(users[source]) == 1
                    heappush(held, (-timeline.size[source], source, alone))
        yield Chain(nodes, saved, cost)


@dataclass(slots=True)
class Rerun:
    """Runs added and dropped, and the new memory of the steps from `start` to `stop`."""

    start: int
    stop: int
    memory: Memory
    """Zero at the steps of dropped runs."""
    cost: float
    at: int
    added: list[int]
    dropped: list[int]
    users: dict[int, list[int]]

    def apply(self, timeline: Timeline) -> None:
        step, memory = timeline.step, self.memory
        for at, node in enumerate(self.added, self.at):
            timeline.insert_run(node, at)
        if self.dropped:
            memory = np.delete(memory, [step[run] - self.start for run in self.dropped])
        for run in self.dropped:
            timeline.remove_run(run)
        timeline.memory = np.concatenate(
            (timeline.memory[: self.start], memory, timeline.memory[self.stop :])
        )
        for run, users in self.users.items():
            for user in timeline.users[run]:
                timeline.sources[user].remove(run)
            for user in users:
                timeline.sources[user].append(run)
            timeline.users[run] = users
            timeline.set_last_user(run, max(users, key=step.__getitem__, default=run))
        timeline.cost += self.cost


def recompute(timeline: Timeline, nodes: tuple[int, ...], at: int) -> Rerun | None:
    """Run the nodes just before step `at`, for all their later readers."""
    step, added = timeline.step, sorted(nodes)
    new_run = {node: run for run, node in enumerate(added, len(step))}
    users: dict[int, list[int]] = {}
    for node, run in new_run.items():
        old = timeline.latest_run(node, at)
        users[old] = [user for user in timeline.users[old] if step[user] < at]
        users[run] = [user for user in timeline.users[old] if step[user] >= at]
        for operand in dict.fromkeys(timeline.dag.inputs[node]):
            source = new_run[operand] if operand in new_run else timeline.latest_run(operand, at)
            if source not in users:
                users[source] = timeline.users[source].copy()
            users[source].append(run)
    if not all(users[run] for run in new_run.values()):
        return None
    edit = _evaluate(timeline, users, added, at)
    once = timeline.dag.once
    if any(node in once and timeline.runs_of[node][0] not in edit.dropped for node in added):
        return None
    return edit


def hold(timeline: Timeline, run: int) -> Rerun | None:
    """Drop a repeated run, and hold the result of the run before it instead."""
    at = timeline.step[run]
    earlier = timeline.latest_run(timeline.node[run], at)
    if timeline.step[earlier] >= at or not timeline.has(run):
        return None
    users = {run: [], earlier: timeline.users[earlier] + timeline.users[run]}
    return _evaluate(timeline, users, [], at)


def _evaluate(timeline: Timeline, users: dict[int, list[int]], added: list[int], at: int) -> Rerun:
    dag, step, size = timeline.dag, timeline.step, timeline.size
    dropped = _drop_unread(timeline, users)
    first_new, count = len(step), len(added)

    def new_step(run: int) -> int:
        if run >= first_new:
            return at + run - first_new
        return step[run] + count if step[run] >= at else step[run]

    changes = []
    for run, readers in users.items():
        stop = max(map(new_step, readers)) + 1 if readers else new_step(run)
        if run >= first_new:
            changes.append((new_step(run), stop, dag.size[added[run - first_new]]))
        elif (old_stop := new_step(timeline.last_user[run]) + 1) < stop:
            changes.append((old_stop, stop, size[run]))
        elif stop < old_stop:
            changes.append((stop, old_stop, -size[run]))
    start = min(at, min(change[0] for change in changes))
    stop = max(at, max(change[1] for change in changes) - count)

    old = timeline.memory
    memory = np.concatenate((old[start:at], [timeline.live_before(at)] * count, old[at:stop]))
    memory = memory.astype(np.int64, copy=False)
    for first, beyond, change in changes:
        memory[first - start : beyond - start] += change
    if len(dag.workspace):
        for offset, node in enumerate(added, at - start):
            memory[offset] += dag.workspace[node]
    cost = sum(dag.cost[node] for node in added)
    for run in dropped:
        memory[new_step(run) - start] = 0
        cost -= dag.cost[timeline.node[run]]
    timeline.work += 35 + 4 * len(users) + len(memory) // 200 + sum(map(len, users.values())) // 2
    return Rerun(start, stop, memory, cost, at, added, dropped, users)


def _drop_unread(timeline: Timeline, users: dict[int, list[int]]) -> list[int]:
    """The runs that lose all their readers, which in turn leave their sources' `users`."""
    dropped = [run for run, readers in users.items() if not readers]
    for run in dropped:
        for source in timeline.sources[run]:
            readers = users.get(source, timeline.users[source])
            users[source] = [user for user in readers if user != run]
            if not users[source]:
                dropped.append(source)
    return dropped
