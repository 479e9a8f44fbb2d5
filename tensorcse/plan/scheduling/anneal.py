"""Simulated annealing of order and recomputation, aimed at the highest steps.

The energy is compute plus a price per byte times a soft maximum of the memory. The price
rises while the peak is over the goal and falls while it is under, so the walk follows the goal.
"""

from collections.abc import Iterator
from math import exp, log
from random import Random

import numpy as np
from numpy.typing import NDArray

from tensorcse.plan.scheduling.reruns import Rerun, chains, hold, recompute
from tensorcse.plan.scheduling.shifts import shift
from tensorcse.plan.scheduling.timeline import Memory, Timeline

# Each pair is a start and an end. Bytes are in grains: the typical size of a result at the peak.
_SOFTNESS = (1.0, 0.15)
_ORDER_TEMPERATURE = (0.2, 0.02)
_RERUN_TEMPERATURE = (0.1, 0.02)

_SHIFTS_PER_ROUND = 60
_RERUNS_PER_ROUND = 15
_AIMED_SHARE = 0.2  # of shifts, which carry an idle result or its last reader over the hot step
_HOLD_SHARE = 0.2  # of reruns, which undo a recomputation
_REACH = 40
_MOST_MOVED = 12
_LONGEST_CHAIN = 8
_PRICE_STEP = 1.03
_LARGEST_EXPONENT = 30


class Annealer:
    def __init__(self, timeline: Timeline, goal: int, random: Random) -> None:
        self.timeline = timeline
        self.goal = goal
        self.random = random
        hot = int(timeline.memory.argmax())
        runs = [*timeline.idle_at(hot), *timeline.sources[timeline.order[hot]], timeline.order[hot]]
        sizes = [timeline.size[run] for run in runs]
        self.grain = max(1.0, sum(size * size for size in sizes) / max(1, sum(sizes)))
        costs = [cost for cost in timeline.dag.cost if cost > 0] or [1.0]
        self.least_price = min(costs) / self.grain / 10
        self.most_price = max(costs) / self.grain * len(costs)
        self.price = float(np.median(costs)) / self.grain / 10
        # The soft maximum is `level + softness * log(pressure)`.
        self.softness = self.grain
        self.level = 0
        self.pressure = 1.0

    def walk(self, work: int, *, recomputing: bool) -> Iterator[None]:
        """Cool over the given work, pausing wherever the timeline may be the best so far."""
        timeline = self.timeline
        start = timeline.work
        while (progress := (timeline.work - start) / work) < 1:
            self.softness = self.grain * _between(_SOFTNESS, progress)
            hot = self._pick_hot_step()
            idle = timeline.idle_at(hot)
            self._reorder(hot, idle, _between(_ORDER_TEMPERATURE, progress))
            yield
            if recomputing:
                temperature = self.price * self.grain * _between(_RERUN_TEMPERATURE, progress)
                yield from self._recompute(hot, idle, temperature)
                price = self.price * _PRICE_STEP ** (1 if timeline.peak() > self.goal else -1)
                self.price = min(max(price, self.least_price), self.most_price)

    def _weights(self, memory: Memory) -> NDArray[np.float64]:
        exponents = (memory - self.level) / self.softness
        weights: NDArray[np.float64] = np.exp(exponents.clip(-_LARGEST_EXPONENT, _LARGEST_EXPONENT))
        return weights

    def _pick_hot_step(self) -> int:
        self.level = self.timeline.peak()
        self.timeline.work += 40 + len(self.timeline.order) // 50
        # The root spreads the attention to steps that are about to matter.
        odds = np.sqrt(self._weights(self.timeline.memory[:-1])).cumsum()
        return int(odds.searchsorted(self.random.random() * odds[-1]))

    def _reorder(self, hot: int, idle: list[int], temperature: float) -> None:
        timeline, uniform = self.timeline, self.random.random
        order = timeline.order
        level, sharpness = self.level, 1 / self.softness
        ceiling = level + _LARGEST_EXPONENT * self.softness
        for _ in range(_SHIFTS_PER_ROUND):
            kind = uniform()
            distance = int(_REACH ** uniform())
            if kind < _AIMED_SHARE and idle:
                run = idle[int(uniform() * len(idle))]
                if kind < _AIMED_SHARE / 2:
                    target = hot + distance - 1
                else:
                    run, target = timeline.last_user[run], hot - distance + 1
            else:
                origin = hot + int((uniform() - uniform()) * _REACH)
                if not 0 <= origin < len(order):
                    continue
                run = order[origin]
                target = origin + distance if uniform() < 0.5 else origin - distance
            edit = shift(timeline, run, target, _MOST_MOVED)
            if edit is None or max(edit.memory) > ceiling:
                continue
            rise = 0.0
            old = timeline.memory[edit.start : edit.stop].tolist()
            for before, after in zip(old, edit.memory, strict=True):
                rise += exp((after - level) * sharpness) - exp((before - level) * sharpness)
            if rise <= -temperature * log(1 - uniform()):
                edit.apply(timeline)

    def _recompute(self, hot: int, idle: list[int], temperature: float) -> Iterator[None]:
        timeline, random = self.timeline, self.random
        self.level = timeline.peak()
        self.pressure = float(self._weights(timeline.memory).sum())
        repeats = timeline.repeats()
        for _ in range(_RERUNS_PER_ROUND):
            allowance = -temperature * log(1 - random.random())
            if repeats and random.random() < _HOLD_SHARE:
                edit = hold(timeline, random.choice(repeats))
            elif idle:
                edit = self._promising_chain(random.choice(idle), hot, allowance)
            else:
                continue
            if edit is None:
                continue
            old = self._weights(timeline.memory[edit.start : edit.stop]).sum()
            pressure = max(self.pressure - old, 0.0) + self._weights(edit.memory).sum()
            rise = self.softness * log(pressure / self.pressure)
            if edit.cost + self.price * rise < allowance:
                edit.apply(timeline)
                self.level = timeline.peak()
                self.pressure = float(self._weights(timeline.memory).sum())
                yield

    def _promising_chain(self, run: int, hot: int, allowance: float) -> Rerun | None:
        """Recompute a result after the hot step, unless a cheap estimate rules that out."""
        timeline, random, step = self.timeline, self.random, self.timeline.step
        timeline.work += 4
        at = timeline.next_use(run, hot)
        if not at or step[run] >= hot:
            return None
        if timeline.sources[run] and random.random() < 0.5:
            # Right after an input's last use, that input need not be held any longer.
            freed = step[timeline.last_user[random.choice(timeline.sources[run])]] + 1
            if hot < freed < at:
                at = freed
        nodes, least = None, allowance
        for chain in chains(timeline, run, hot, at, random.randint(1, _LONGEST_CHAIN)):
            if chain.cost - self.price * timeline.size[run] > least:
                break
            if (energy := chain.cost - self.price * chain.saved) < least:
                nodes, least = chain.nodes, energy
        return recompute(timeline, nodes, at) if nodes else None


def _between(ends: tuple[float, float], progress: float) -> float:
    return float(ends[0] * (ends[1] / ends[0]) ** progress)
