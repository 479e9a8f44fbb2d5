"""A schedule under edit, with the memory of every step kept up to date."""

from array import array
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from tensorcse.plan.schedule.dag import Dag, profile

Memory = NDArray[np.int64]


class Timeline:
    """Runs of nodes in order. Each run names the runs whose results it reads.

    A run may read an older result than the latest one. `memory` then overstates what the
    schedule needs, and never understates it. A last, pinned run reads the kept results.
    """

    def __init__(self, dag: Dag, schedule: Sequence[int]) -> None:
        self.dag = dag
        self.node = list(schedule)
        self.cost = sum(dag.cost[node] for node in schedule)
        self.work = 0
        """Elementary steps spent on this timeline, which is what bounds a search."""

        self.runs_of: list[list[int]] = [[] for _ in dag.size]
        self.sources: list[list[int]] = []
        for run, node in enumerate(schedule):
            self.sources.append([self.runs_of[i][-1] for i in dict.fromkeys(dag.inputs[node])])
            self.runs_of[node].append(run)
        self.sources.append([self.runs_of[node][0] for node in sorted(dag.kept)])
        self.node.append(-1)

        self.order = list(range(len(self.node)))
        # Arrays, since single items are read nearly as fast as a list's and NumPy can scan them.
        self.step = array("q", self.order)
        self.size = [*(dag.size[node] for node in schedule), 0]
        self.footprint = [*(footprint(dag, node) for node in schedule), 0]
        self.memory: Memory = np.array([*profile(dag, schedule), 0], dtype=np.int64)
        self.memory[-1] = sum(dag.size[node] for node in dag.kept)

        self.users: list[list[int]] = [[] for _ in self.order]
        self.last_user = array("q", self.order)
        """The run after which a result is freed: the run itself if nothing reads it."""
        for run, sources in enumerate(self.sources):
            for source in sources:
                self.users[source].append(run)
                self.last_user[source] = run
        self.growth = self.size.copy()
        """Bytes live after a run, less those live before it."""
        for run, user in enumerate(self.last_user):
            self.growth[user] -= self.size[run]

        effects = [self.runs_of[node][0] for node in sorted(dag.fixed)]
        self.next_effect = dict(pairwise(effects))
        self.previous_effect = {after: before for before, after in self.next_effect.items()}

    def schedule(self) -> list[int]:
        return [self.node[run] for run in self.order[:-1]]

    def peak(self) -> int:
        return int(self.memory.max())

    def has(self, run: int) -> bool:
        """Whether a run is still in the order."""
        at = self.step[run]
        return 0 <= at < len(self.order) and self.order[at] == run

    def live_before(self, step: int) -> int:
        return self.memory.item(step) - self.footprint[self.order[step]]

    def idle_at(self, at: int) -> list[int]:
        """The runs whose results are held across a step that does not read them."""
        step = np.frombuffer(self.step, np.int64)
        freed = step[np.frombuffer(self.last_user, np.int64)]
        held = np.flatnonzero((step < at) & (freed > at)).tolist()
        self.work += 15 + len(step) // 200 + len(held) // 4
        read = set(self.sources[self.order[at]])
        return [run for run in held if self.size[run] and run not in read]

    def next_use(self, run: int, after: int) -> int:
        """The first step beyond `after` that reads the run's result, or 0 if none does."""
        step = self.step
        self.work += 1 + len(self.users[run]) // 8
        return min([step[user] for user in self.users[run] if step[user] > after], default=0)

    def latest_run(self, node: int, before: int) -> int:
        """The node's last run before a step, or its first run if none comes before."""
        runs = self.runs_of[node]
        if len(runs) == 1:
            return runs[0]
        step = self.step
        self.work += 2 + len(runs) // 6
        earlier = [run for run in runs if step[run] < before]
        return max(earlier, key=step.__getitem__) if earlier else min(runs, key=step.__getitem__)

    def repeats(self) -> list[int]:
        """Every run that is not the first of its node."""
        self.work += len(self.runs_of) // 32
        repeated = [runs for runs in self.runs_of if len(runs) > 1]
        return [run for runs in repeated for run in sorted(runs, key=self.step.__getitem__)[1:]]

    def set_last_user(self, run: int, user: int) -> None:
        self.growth[self.last_user[run]] += self.size[run]
        self.growth[user] -= self.size[run]
        self.last_user[run] = user

    def remove_run(self, run: int) -> None:
        """Take a run out of the order. Its edges and its step's memory are the caller's job."""
        at = self.step[run]
        del self.order[at]
        self.runs_of[self.node[run]].remove(run)
        self._renumber(at + 1, -1)

    def insert_run(self, node: int, at: int) -> None:
        """Put a new run into the order. Its edges and its step's memory are the caller's job."""
        run = len(self.node)
        self._renumber(at, 1)
        self.order.insert(at, run)
        self.step.append(at)
        self.node.append(node)
        self.runs_of[node].append(run)
        self.size.append(self.dag.size[node])
        self.footprint.append(footprint(self.dag, node))
        self.sources.append([])
        self.users.append([])
        self.last_user.append(run)
        self.growth.append(0)

    def _renumber(self, start: int, change: int) -> None:
        step = np.frombuffer(self.step, np.int64)
        step[step >= start] += change
        self.work += 10 + len(step) // 300


def footprint(dag: Dag, node: int) -> int:
    """The bytes that a node allocates to run."""
    return dag.size[node] + (dag.workspace[node] if len(dag.workspace) else 0)
