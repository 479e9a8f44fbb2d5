"""V and Q: the least cost that has been seen to follow a place, and a move."""

from collections.abc import Iterable, Sequence

import numpy as np

from tensorcse.cost.network import Network, Vector, descend
from tensorcse.learn.rollouts import Episode, Step
from tensorcse.plan.decisions import MISS
from tensorcse.plan.policies.learned import from_each_on

_VALUE_STEPS, _VALUE_RATE, _VALUE_DECAY = 150, 0.01, 1e-3


class Baselines(dict[tuple[int, int], float]):
    """V by place, for one task. Episodes that meet at a place pool what they found after it."""

    def add(self, episodes: Iterable[Episode]) -> None:
        backups = []
        for steps, cost, _ in episodes:
            for step, after in zip(steps, [*steps[1:], None], strict=False):
                backups.append((step, after, cost))
        for step, after, cost in sorted(backups, key=lambda each: -each[0].here.slot):
            end = step.previews[step.chosen]
            if after is None:  # only the end shows whether the goal was really met
                self._lower(end.place, cost - end.cost)
            rest = cost - step.here.cost
            self._lower(step.here.place, float(np.nanmin([rest, *self.q(step)])))

    def _lower(self, place: tuple[int, int], value: float) -> None:
        self[place] = min(value, self.get(place, np.inf))

    def q(self, step: Step) -> Vector:
        """For each choice; NaN where nothing has been seen to follow it."""
        return np.array(
            [p.cost - step.here.cost + self.get(p.place, np.nan) for p in step.previews]
        )


def value_targets(baselines: Baselines) -> tuple[Vector, Vector]:
    """The slots of the places on the way to the goal, and V at each."""
    known = sorted((s, v) for (s, missed), v in baselines.items() if not missed and v < MISS / 2)
    slots, values = np.array(known).reshape(-1, 2).T
    return slots.astype(int), values


def fit_value(
    network: Network, slots: Sequence[tuple[Vector, Vector]], baselines: Sequence[Baselines]
) -> Network:
    rows = np.concatenate([rows[shares > 0] for rows, shares in slots])
    starts = np.cumsum([np.count_nonzero(shares) for _, shares in slots])[:-1]
    targets = [value_targets(each) for each in baselines]

    def slope(rates: Vector, shares: Vector, places: Vector, values: Vector) -> Vector:
        costs = shares.copy()
        costs[shares > 0] *= rates
        errors = np.diff(from_each_on(costs)[places] - values)
        pull = np.tanh(errors * len(errors) / 0.05)
        at_places = np.zeros(len(shares) + 1)
        at_places[places[1:]] += pull
        at_places[places[:-1]] -= pull
        return (np.cumsum(at_places)[:-1] * shares)[shares > 0]

    def gradient(weights: Vector) -> Vector:
        rates, backward = network.with_weights(weights).trace(rows)
        parts = zip(np.split(rates, starts), slots, targets, strict=True)
        slopes = [slope(own, shares, *target) for own, (_, shares), target in parts]
        total: Vector = backward(np.concatenate(slopes)) / len(slots) + _VALUE_DECAY * weights
        return total

    return network.with_weights(descend(network.weights, gradient, _VALUE_STEPS, _VALUE_RATE))
