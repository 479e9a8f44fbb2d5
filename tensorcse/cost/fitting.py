"""Fits a cost model to the measured times of whole programs.

A runtime does not say what each kernel took after its own fusion, so only sums are fitted.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import astuple
from typing import NamedTuple

import numpy as np

from tensorcse.cost import features
from tensorcse.cost.kernels import Kernel, Runs
from tensorcse.cost.learned import MAX_CORRECTION, LearnedCost
from tensorcse.cost.network import Network, Vector, descend
from tensorcse.cost.roofline import Roofline, demands

_HIDDEN = ((16, 8), (24, 12), (48, 24))  # for each kind
_LEAST_PROGRAMS_PER_WORD = 3
_OUTLIER = 0.05  # an error beyond this share pulls no harder
_CONTRAST = 2.0  # what a difference between plans of one program counts for
_DECAY, _PULL_TO_PRIOR, _JITTER = 2.0, 100.0, 0.01


class Timed(NamedTuple):
    runs: Runs
    seconds: float


class Trial(NamedTuple):
    """Plans of one program that were timed in turn, so that their differences are exact."""

    plans: list[Timed]
    weight: float = 1.0


class _Sums:
    """Which distinct kernels each program runs."""

    def __init__(self, trials: Sequence[Trial]) -> None:
        plans = [plan for trial in trials for plan in trial.plans]
        numbers: dict[Kernel, int] = {}
        counts: Counter[tuple[int, int]] = Counter()
        for index, plan in enumerate(plans):
            for kernel, count in plan.runs:
                counts[index, numbers.setdefault(kernel, len(numbers))] += count  # type: ignore[assignment]
        self.kernels = list(numbers)
        self._plan, self._kernel = np.array(list(counts)).T
        self._count = np.array(list(counts.values()), float)
        self._measured = np.log([plan.seconds for plan in plans])
        self._trial = np.repeat(range(len(trials)), [len(trial.plans) for trial in trials])
        # The shortest programs are mostly noise, and decide nothing.
        length = np.clip((np.exp(self._measured) / 2e-3) ** 0.3, 0.2, 1.5)
        self._weight = length * np.array([trial.weight for trial in trials])[self._trial]

    def errors(self, seconds: Vector) -> Vector:
        predicted = np.bincount(self._plan, self._count * seconds[self._kernel])
        return np.log(predicted) - self._measured

    def slope(self, seconds: Vector) -> Vector:
        """Of the loss, by the logarithm of each kernel's time."""
        errors = self.errors(seconds)
        contrast = np.tanh(self._centred(errors) / _OUTLIER * 2)
        pull = self._weight * (np.tanh(errors / _OUTLIER) + _CONTRAST * self._centred(contrast))
        per_second = pull / np.exp(errors + self._measured)
        return seconds * np.bincount(self._kernel, self._count * per_second[self._plan])

    def _centred(self, values: Vector) -> Vector:
        means = np.bincount(self._trial, values) / np.bincount(self._trial)
        centred: Vector = values - means[self._trial]
        return centred


def fit_roofline(
    trials: Sequence[Trial], start: Roofline, under: LearnedCost | None = None
) -> Roofline:
    """The three rates that fit best, by themselves or under a model's correction."""
    sums = _Sums(trials)
    needs = demands(sums.kernels)
    factor = under.seconds(sums.kernels) / start.of_demands(needs) if under else 1.0

    def gradient(logs: Vector) -> Vector:
        roofline = Roofline(*np.exp(logs))
        seconds = roofline.of_demands(needs)
        slope = sums.slope(seconds * factor)
        launch = roofline.launch_seconds / seconds
        bound = (needs / np.exp(logs[:2])).argmax(axis=1)
        busy = np.bincount(bound, slope * (1 - launch), minlength=2)
        return np.array([*-busy, slope @ launch])

    rates = np.exp(descend(np.log(astuple(start)), gradient, 300, 0.05))
    return Roofline(*(float(f"{rate:.4g}") for rate in rates))


def fit(
    trials: Sequence[Trial],
    prior: LearnedCost | Roofline,
    threads: int,
    *,
    steps: int = 600,
    without: Collection[str] = (),
) -> LearnedCost:
    """A learned `prior` is kept where the trials say nothing. `without` names feature groups."""
    sums, rng = _Sums(trials), np.random.default_rng(0)
    if isinstance(prior, LearnedCost):
        roofline, words, networks = (
            fit_roofline(trials, prior.roofline, prior),
            prior.words,
            prior.networks,
        )
        anchor, pull, rate = _flat(networks), _PULL_TO_PRIOR, 0.001
    else:
        roofline, words = fit_roofline(trials, prior), _vocabulary(trials)
        networks = [Network.new((features.COUNT + len(words), *hidden), rng) for hidden in _HIDDEN]
        anchor, pull, rate = 0 * _flat(networks), _DECAY, 0.01
    rows = features.features(sums.kernels, words).astype(np.float32)
    seen = np.ones(features.COUNT, np.float32)
    for group in without:
        seen[features.GROUPS[group]] = 0
    base, kinds = roofline.seconds(sums.kernels), features.kinds(sums.kernels)
    parts = [rows[own] for own in kinds]
    numbers = [part[:, : features.COUNT].copy() for part in parts]
    jitter = rng.normal(0, _JITTER, (2 * len(rows), features.COUNT)).astype(np.float32)

    def gradient(weights: Vector) -> Vector:
        """Jitter keeps a network from telling programs apart by the last digits of their sizes."""
        correction, backwards = np.zeros(len(rows)), []
        for network, own, part, exact in zip(
            _split(weights, networks), kinds, parts, numbers, strict=True
        ):
            part[:, : features.COUNT] = seen * (
                exact + jitter[rng.integers(len(rows)) :][: len(own)]
            )
            correction[own], backward = network.trace(part)
            backwards.append(backward)
        slope = sums.slope(base * np.exp(correction.clip(-MAX_CORRECTION, MAX_CORRECTION)))
        slopes = [backward(slope[own]) for backward, own in zip(backwards, kinds, strict=True)]
        total: Vector = np.concatenate(slopes) + pull * (weights - anchor)
        return total

    networks = _split(descend(_flat(networks), gradient, steps, rate), networks)
    for network in networks:
        next(network.layers())[: features.COUNT] *= seen[:, None]
    return LearnedCost(roofline, words, [network.rounded() for network in networks], threads)


def _flat(networks: Sequence[Network]) -> Vector:
    return np.concatenate([network.weights for network in networks])


def _split(weights: Vector, like: Sequence[Network]) -> list[Network]:
    parts = np.split(weights, np.cumsum([len(network.weights) for network in like])[:-1])
    return [network.with_weights(part) for network, part in zip(like, parts, strict=True)]


def _vocabulary(trials: Sequence[Trial]) -> dict[str, int]:
    seen = Counter(
        word
        for trial in trials
        for word in {
            word for plan in trial.plans for kernel, _ in plan.runs for word in kernel.words
        }
    )
    common = sorted(word for word, count in seen.items() if count >= _LEAST_PROGRAMS_PER_WORD)
    return {word: column for column, word in enumerate(common)}
