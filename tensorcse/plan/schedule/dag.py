"""The scheduling problem, and the memory that a schedule needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate


@dataclass(frozen=True)
class Dag:
    """Nodes are numbered in a valid order, which is the baseline schedule."""

    size: Sequence[int]
    """Bytes of the node's result, live from its run to its last use before its next run."""
    cost: Sequence[float]
    inputs: Sequence[Sequence[int]]
    workspace: Sequence[int] = ()
    """Extra bytes only while the node runs. Empty means none."""
    kept: frozenset[int] = frozenset()
    """Results of the program: they run once and live to the end."""
    once: frozenset[int] = frozenset()
    """Nodes that may move but never run twice."""
    fixed: frozenset[int] = frozenset()
    """Effects: they run once and keep their order among themselves."""


def profile(dag: Dag, schedule: Sequence[int]) -> list[int]:
    """The bytes in use at each step. A node that appears again is recomputed."""
    latest_run: dict[int, int] = {}
    last_use = list(range(len(schedule)))
    for step, node in enumerate(schedule):
        for source in dag.inputs[node]:
            last_use[latest_run[source]] = step
        latest_run[node] = step
    for node in dag.kept:
        last_use[latest_run[node]] = len(schedule) - 1
    change = [0] * (len(schedule) + 1)
    for step, node in enumerate(schedule):
        change[step] += dag.size[node]
        change[last_use[step] + 1] -= dag.size[node]
    live = list(accumulate(change[:-1]))
    if len(dag.workspace):
        return [held + dag.workspace[node] for held, node in zip(live, schedule, strict=True)]
    return live


def peak(dag: Dag, schedule: Sequence[int]) -> int:
    """The most bytes in use at any step of the schedule."""
    return max(profile(dag, schedule), default=0)
