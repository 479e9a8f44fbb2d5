"""Timing calls beside each other."""

import statistics
import time
from collections.abc import Callable, Sequence

_ENOUGH_SECONDS, _MOST_ROUNDS = 0.01, 31


def interleaved(calls: Sequence[Callable[[], object]], rounds: int) -> list[list[float]]:
    """The seconds of each call in each round, after two that warm it up."""

    def seconds(call: Callable[[], object]) -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    warm = [min(seconds(call), seconds(call)) for call in calls]
    rounds = max(rounds, min(_MOST_ROUNDS, int(_ENOUGH_SECONDS / sum(warm))))
    times: list[list[float]] = [[] for _ in calls]
    for turn in range(rounds):
        for offset in range(len(calls)):
            index = (turn + offset) % len(calls)
            times[index].append(seconds(calls[index]))
    return times


def typical(times: list[list[float]]) -> list[float]:
    """Each round is scaled by its own pace, since a machine's speed drifts."""
    paces = [statistics.geometric_mean(turn) for turn in zip(*times, strict=True)]
    pace = statistics.median(paces)
    return [
        pace * statistics.median(t / p for t, p in zip(own, paces, strict=True)) for own in times
    ]
