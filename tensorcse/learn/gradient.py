"""Updates from trajectories: cloning the heuristic, and policy gradient."""

from collections.abc import Callable, Sequence

import numpy as np

from tensorcse.cost.network import Network, Vector, descend
from tensorcse.learn.baselines import Baselines
from tensorcse.learn.rollouts import Rollouts, Step

_DECAY, _ENTROPY = 1e-4, 0.02
_WORST_ADVANTAGE = 4.0  # in units of the typical one, so that a missed goal does not drown all else


class _Softmaxes:
    """The rows of many decisions as one batch."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.rows = np.concatenate([step.rows for step in steps])
        self.owner = np.repeat(range(len(steps)), [len(step.rows) for step in steps])
        self.starts = np.flatnonzero(np.diff(self.owner, prepend=-1))

    def total(self, values: Vector) -> Vector:
        """Over each decision, repeated for its rows."""
        totals: Vector = np.add.reduceat(values, self.starts)[self.owner]
        return totals

    def train(
        self, network: Network, slope: Callable[[Vector], Vector], steps: int, rate: float
    ) -> Network:
        """`slope` maps probabilities to the loss's gradient by the scores."""

        def gradient(weights: Vector) -> Vector:
            scores, backward = network.with_weights(weights).trace(self.rows)
            odds = np.exp(scores - np.maximum.reduceat(scores, self.starts)[self.owner])
            slopes = backward(slope(odds / self.total(odds)))
            total: Vector = slopes / len(self.starts) + _DECAY * weights
            return total

        return network.with_weights(descend(network.weights, gradient, steps, rate))


def clone(network: Network, results: Sequence[Rollouts]) -> Network:
    steps = [step for result in results for step in result.heuristic.steps]
    batch = _Softmaxes(steps)
    wanted = np.zeros(len(batch.rows))
    wanted[batch.starts + np.array([step.chosen for step in steps], int)] = 0.8
    wanted += 0.2 / batch.total(np.ones(len(wanted)))  # leaves room to explore
    return batch.train(network, lambda probabilities: probabilities - wanted, 300, 0.02)


def reinforce(
    network: Network, results: Sequence[Rollouts], baselines: Sequence[Baselines]
) -> Network:
    """Every move whose Q is known counts, with its probability, whether or not it was drawn."""
    steps, advantages = [], []
    for result, known in zip(results, baselines, strict=True):
        own = [step for episode in (result.greedy[0], *result.drawn) for step in episode.steps]
        regrets = [known.q(step) - known[step.here.place] for step in own]
        seen = np.concatenate([[1e-4], *regrets])
        typical = np.quantile(seen[seen > 0], 0.25) + 1e-4
        steps += own
        advantages += [-np.clip(regret / typical, 0, _WORST_ADVANTAGE) for regret in regrets]
    batch, advantage = _Softmaxes(steps), np.concatenate(advantages)
    is_known, advantage = ~np.isnan(advantage), np.nan_to_num(advantage)

    def slope(probabilities: Vector) -> Vector:
        tried = probabilities * is_known
        expected = batch.total(tried * advantage) / (batch.total(tried) + 1e-12)
        reward = is_known * (advantage - expected) - _ENTROPY * np.log(probabilities + 1e-12)
        descent: Vector = probabilities * (batch.total(probabilities * reward) - reward)
        return descent

    return batch.train(network, slope, 60, 0.01)
