"""Tree search in the simulator, with the policy as prior and the value at the leaves."""

import math

import numpy as np

from tensorcse.plan.decisions import Decision
from tensorcse.plan.policies.learned import Learned, Weights

_SIMULATIONS, _SLOT_SIMULATIONS = 16, 8_000  # for each move; the second bounds large programs
_EXPLORATION = 2.0


class _Node:
    """Nothing is random, so a choice is worth the best that is known below it, not the mean."""

    def __init__(self, decision: Decision, weights: Weights) -> None:
        self.decision = decision
        self.children: dict[int, _Node] = {}
        if decision.done:
            self.estimates, self.exhausted = np.array([decision.cost]), np.array([True])
            return
        outlook, previews = weights.outlook(decision.task), map(decision.preview, decision.choices)
        self.estimates = np.array([preview.cost + outlook[preview.slot] for preview in previews])
        self.prior = weights.probabilities(weights.rows(decision))
        self.visits = np.zeros(len(self.prior))
        self.exhausted = np.zeros(len(self.prior), bool)

    def select(self) -> int:
        regret = self.estimates - self.estimates.min()
        spread = float(np.quantile(regret, 0.5)) + 1e-9
        bonus = _EXPLORATION * self.prior * math.sqrt(1 + self.visits.sum()) / (1 + self.visits)
        return int(np.where(self.exhausted, -np.inf, bonus - regret / spread).argmax())


class TreeSearch(Learned):
    def finish(self, decision: Decision) -> Decision:
        count = max(2, min(_SIMULATIONS, _SLOT_SIMULATIONS // max(len(decision.state.slots), 1)))
        root = _Node(decision, self.weights)
        while not root.decision.done:
            for _ in range(count):
                if not root.exhausted.all():
                    self._simulate(root)
            root = min(root.children.values(), key=lambda child: child.estimates.min())
        return root.decision

    def _simulate(self, root: _Node) -> None:
        path = [(root, root.select())]
        while child := path[-1][0].children.get(path[-1][1]):
            path.append((child, child.select()))
        node, index = path[-1]
        reached = node.decision.after(node.decision.choices[index])
        node.children[index] = _Node(reached, self.weights)
        for node, index in reversed(path):
            child = node.children[index]
            node.visits[index] += 1
            node.estimates[index] = child.estimates.min()
            node.exhausted[index] = child.exhausted.all()
