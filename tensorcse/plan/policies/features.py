"""What the learned policy and the learned value see. No figure depends on a program's scale."""

import math

import numpy as np

from tensorcse.cost.network import Vector
from tensorcse.plan.decisions import Decision, Task
from tensorcse.plan.options import Features
from tensorcse.plan.policies.base import fitting

MOVE_FEATURES, SLOT_FEATURES = 14, 12
_TINY = 1e-12
_NEIGHBOURS = 8


def move_rows(decision: Decision, outlook: Vector) -> Vector:
    """A row for each option and a last one for stopping. `outlook` is the value at each slot."""
    moves = [option.features for option in decision.options]
    previews = [decision.preview(choice) for choice in decision.choices]
    totals = np.array([preview.cost + outlook[preview.slot] for preview in previews])
    pressure = float(decision.state.live[decision.slot])
    return rows_of(moves, totals - totals.min(), pressure, decision.target, decision.task)


def rows_of(
    moves: list[Features], regrets: Vector, pressure: float, target: float, task: Task
) -> Vector:
    """`regrets` are the estimated final costs, less the best of them."""
    rows = np.zeros((len(moves) + 1, MOVE_FEATURES))
    rows[-1, :2] = 1, math.log(max(pressure, 1) / max(target, 1))
    if not moves:
        return rows
    seconds, relief, peak, reach, last, replaced, trips = np.array(moves, float).T
    fits = np.isin(range(len(moves)), fitting(moves, target))
    unit = max(float(np.median(np.abs(seconds[fits]))), _TINY)
    relief = np.maximum(relief, 1)
    rate = np.maximum(seconds, 1e-6) / relief
    rows[:, 2] = np.arcsinh(regrets * task.start.problem.timing.unplanned / unit * 10) / 2
    rows[:-1, 3:] = np.transpose(
        [
            fits,
            np.log(np.maximum(peak / max(target, 1), 1)),
            np.log(np.maximum(peak, 1) / max(peak.min(), 1)),
            np.arcsinh(seconds / unit),
            np.arcsinh(seconds / (replaced + _TINY) * 10),
            np.arcsinh(4 * np.log(rate / rate[fits].min())),
            np.log(relief / relief.max()) / 2,
            np.log((replaced + _TINY) / (replaced.max() + _TINY)).clip(-6) / 2,
            np.log(trips) / 2,
            reach <= last,
            reach == reach[fits].max(),
        ]
    )
    return rows


def slot_rows(task: Task) -> tuple[Vector, Vector]:
    """A row for each slot of the task's start, and the share of the time that it stands for.

    That share is zero where the slot is not crowded.
    """
    state, goal = task.start, max(task.goal, 1)
    problem, timing = state.problem, state.problem.timing
    bindings = [binding for binding in state.slots if binding is not None]
    seconds = np.array([timing.seconds(state.steps[binding]) for binding in bindings])
    written = np.array([sum(map(problem.sample.nbytes, b.defines())) for b in bindings], float)
    crowded = state.live > goal
    run = np.cumsum(np.diff(crowded, prepend=False))

    def over_run(values: Vector) -> Vector:
        return np.asarray(np.bincount(run, values)[run])

    def relative(nbytes: Vector) -> Vector:
        return np.asarray(np.log(nbytes / goal + 0.02))

    padded = np.pad(state.held, _NEIGHBOURS)
    windows = np.lib.stride_tricks.sliding_window_view(padded, _NEIGHBOURS + 1)
    columns = [
        relative(state.live),
        relative(state.held),
        relative(written),
        relative(windows[: len(bindings)].min(axis=1)),
        relative(windows[_NEIGHBOURS:].min(axis=1)),
        relative(over_run(state.live) / over_run(np.ones(len(run)))),
        np.log((written + 1) / (seconds + 1e-7) / 1e10).clip(-6, 6) / 2,
        np.log(over_run(written + 1) / over_run(seconds + 1e-7) / 1e10).clip(-6, 6) / 2,
        np.log(over_run(seconds + 1e-7) / 1e-2) / 3,
        np.log(written / 2**22 + 0.01) / 3,
        np.array([problem.is_heavy(binding) for binding in bindings], float),
        np.array([state.steps[binding].repeatable for binding in bindings], float),
    ]
    return np.transpose(columns), crowded * seconds / timing.unplanned
