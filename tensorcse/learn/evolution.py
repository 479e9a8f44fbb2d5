"""Evolution strategies: step toward the perturbed weights that planned best."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tensorcse.cost.network import Network
from tensorcse.learn.rollouts import Rollouts
from tensorcse.plan.policies.learned import Weights

_PAIRS, _SIGMA, _RATE = 8, 0.15, 1.0


def population(weights: Weights, rng: np.random.Generator) -> list[Weights]:
    """The weights themselves, then pairs that are perturbed in opposite directions."""
    moves = weights.moves
    noise = _SIGMA * rng.standard_normal((_PAIRS, len(moves.weights)))
    shifted = (moves.weights + sign * each for each in noise for sign in (1, -1))
    return [weights, *(replace(weights, moves=moves.with_weights(each)) for each in shifted)]


def evolve(population: Sequence[Weights], results: Sequence[Rollouts]) -> Network:
    """Each task votes on each pair, so that no one graph's scale decides."""
    costs = np.array([[episode.cost for episode in result.greedy[1:]] for result in results])
    votes = np.sign(costs[:, 1::2] - costs[:, ::2]).sum(axis=0)
    centre = population[0].moves
    noise = np.array([each.moves.weights for each in population[1::2]]) - centre.weights
    step = _RATE * votes @ noise / max(np.abs(votes).sum(), 1)
    return centre.with_weights(centre.weights + step)
