"""A softmax over the viable moves and stop, and a value for what is still to be decided."""

import hashlib
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tensorcse.cost.network import Network, Vector
from tensorcse.plan.decisions import Choice, Decision, Task
from tensorcse.plan.policies import features
from tensorcse.plan.policies.base import Policy
from tensorcse.support.documents import SHIPPED, Format

FORMAT = Format("policy", 1, "`tensorcse train` writes one")
SHIPPED_POLICY = SHIPPED / "policy.json"


@dataclass(frozen=True, eq=False)
class Weights:
    """Attributes:

    moves: Scores a move.
    slots: The share of a crowded slot's time that relieving it will add.
    """

    moves: Network
    slots: Network

    def outlook(self, task: Task) -> Vector:
        """For each slot and the end, the cost that is still to come from there on."""
        if self.slots not in task.notes:
            if "slots" not in task.notes:
                task.notes["slots"] = features.slot_rows(task)
            rows, shares = task.notes["slots"]
            task.notes[self.slots] = from_each_on(self.slots(rows) * shares)
        outlook: Vector = task.notes[self.slots]
        return outlook

    def rows(self, decision: Decision) -> Vector:
        return features.move_rows(decision, self.outlook(decision.task))

    def probabilities(self, rows: Vector) -> Vector:
        odds = np.exp((scores := self.moves(rows)) - scores.max())
        shares: Vector = odds / odds.sum()
        return shares

    def to_data(self) -> dict[str, Any]:
        return {"moves": self.moves.to_data(), "slots": self.slots.to_data()}

    @staticmethod
    def from_data(data: dict[str, Any]) -> Weights:
        return Weights(
            Network.from_data(data["moves"], features.MOVE_FEATURES),
            Network.from_data(data["slots"], features.SLOT_FEATURES),
        )


def from_each_on(values: Vector) -> Vector:
    return np.append(np.cumsum(values[::-1])[::-1], 0)


@cache
def _shipped() -> Weights:
    return FORMAT.load(SHIPPED_POLICY, Weights.from_data)


class Learned(Policy):
    """Greedy. Training draws from the same probabilities."""

    guarded = True

    def __init__(self, weights: Weights | None = None) -> None:
        if weights is not None:
            self.weights = weights

    @cached_property
    def weights(self) -> Weights:
        return _shipped()

    def use(self, weights: Path) -> None:
        self.weights = FORMAT.load(weights, Weights.from_data)

    def identity(self) -> str:
        numbers = np.concatenate([self.weights.moves.weights, self.weights.slots.weights])
        return f"{self.name} {hashlib.sha256(numbers.tobytes()).hexdigest()}"

    def choose(self, decision: Decision) -> Choice:
        return decision.choices[int(self.weights.moves(self.weights.rows(decision)).argmax())]
