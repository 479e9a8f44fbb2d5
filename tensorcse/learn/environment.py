"""The planner's decision process as a Gymnasium environment."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from tensorcse.cost.network import Vector
from tensorcse.errors import InputError, TensorcseError
from tensorcse.learn import corpus
from tensorcse.learn.training import SHARES
from tensorcse.plan.decisions import Decision, Task
from tensorcse.plan.policies import features
from tensorcse.plan.policies.learned import Learned
from tensorcse.plan.schedule import proposals
from tensorcse.plan.state import State

try:
    import gymnasium
except ModuleNotFoundError as error:
    raise TensorcseError("the environment needs the 'learn' extra of tensorcse") from error

MOST_MOVES = 127
_BOUND = 30.0

Observation = dict[str, Any]


class PlanningEnv(gymnasium.Env[Observation, np.int64]):
    """An episode brings one graph of the corpus down to a share of its peak.

    Action 0 stops, as does any that the mask rules out. The first step chooses the schedule, and
    each later one a region. The rewards sum to minus the plan's cost.
    """

    def __init__(
        self,
        *paths: str | os.PathLike[str],
        input_shapes: corpus.Shapes | None = None,
        shares: tuple[float, ...] = SHARES,
    ) -> None:
        self._graphs = corpus.load([Path(path) for path in paths], input_shapes or {})
        if not self._graphs:
            raise InputError("the environment needs a corpus: PlanningEnv(FILE_OR_FOLDER)")
        self._starts = [State.initial(graph.problem()) for graph in self._graphs]
        self._shares, self._weights = shares, Learned().weights
        shape = MOST_MOVES + 1, features.MOVE_FEATURES
        self.action_space = gymnasium.spaces.Discrete(MOST_MOVES + 1)
        self.observation_space = gymnasium.spaces.Dict(
            moves=gymnasium.spaces.Box(-_BOUND, _BOUND, shape, np.float32),
            mask=gymnasium.spaces.MultiBinary(MOST_MOVES + 1),
        )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        return self._begin(int(self.np_random.integers(len(self._graphs))))

    def _begin(self, index: int) -> tuple[Observation, dict[str, Any]]:
        start, share = self._starts[index], float(self.np_random.choice(self._shares))
        self._task = task = Task(start, share * start.peak)
        self._schedules = list(proposals.schedules(start, task.goal))
        self._decision: Decision | None = None
        self._paid = 0.0
        moves = [proposals.leading_to(s, start, task.goal).features for s in self._schedules[1:]]
        rows = features.rows_of(moves, np.zeros(len(moves) + 1), start.peak, task.goal, task)
        return _observation(rows), {"graph": self._graphs[index].name, "share": share}

    def step(self, action: np.int64) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        decision, index = self._decision, int(action)
        if decision is None:
            schedule = self._schedules[index if 0 < index < len(self._schedules) else 0]
            decision = Task(schedule, self._task.goal).first()
        elif not decision.done:
            decision = decision.after(index - 1 if 0 < index <= len(decision.options) else None)
        reward, self._paid, self._decision = self._paid - decision.cost, decision.cost, decision
        rows = (
            np.zeros((1, features.MOVE_FEATURES)) if decision.done else self._weights.rows(decision)
        )
        info = {"peak": decision.state.peak, "goal": self._task.goal, "moves": decision.state.moves}
        return _observation(rows), reward, decision.done, False, info


def _observation(rows: Vector) -> Observation:
    rows = np.roll(rows, 1, axis=0)[: MOST_MOVES + 1].clip(-_BOUND, _BOUND)
    moves = np.zeros((MOST_MOVES + 1, features.MOVE_FEATURES), np.float32)
    moves[: len(rows)] = rows
    return {"moves": moves, "mask": (np.arange(MOST_MOVES + 1) < len(rows)).astype(np.int8)}
