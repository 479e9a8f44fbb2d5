"""The sizes that a compiled function has been called at, and the range to plan for next."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from tensorcse.runtimes.dynamo import Axis
from tensorcse.runtimes.traced_numbers import Number, Point, symbol_name, upper_bound, value_at

_HEADROOM = (2.0, 2.0, 4.0, 32.0)
"""By the number of earlier compilations: tighter plans are slower, but compiling has to end."""
_LEAST_HEADROOM = 1.25
_SHORTEST_SHARE = 1 / 8  # of the least size so far


@dataclass
class Traffic:
    """Of one function under one budget, over all its compilations.

    Attributes:
        calls: The sizes of the calls that compiled, or were the largest so far in some way.
        ranges: Which axes were dynamic, in each compilation.
        share: What plans may use of the budget, after one was measured to exceed it.
    """

    calls: list[dict[Axis, int]] = field(default_factory=list)
    compilations: int = 0
    ranges: set[frozenset[Axis]] = field(default_factory=set)
    share: float = 1.0

    def add(self, axes: Mapping[Axis, Number], point: Point) -> None:
        self.calls.append({axis: value_at(size, point) for axis, size in axes.items()})


class Span(NamedTuple):
    """A plan is to fit at `largest`, with no more pieces than there are rows at `shortest`."""

    largest: Point
    shortest: Point


class Sizes:
    """The dynamic sizes of one graph: now, and in the calls so far."""

    def __init__(self, axes: Mapping[Axis, Number], traffic: Traffic) -> None:
        self._traffic = traffic
        self._dynamic = frozenset(a for a, n in axes.items() if symbol_name(n) not in (None, a[0]))
        self._symbols = {name: n for n in axes.values() if (name := symbol_name(n))}
        self.now: Point = {name: value_at(n, {}) for name, n in self._symbols.items()}
        self.seen = [self.now]
        for call in traffic.calls:
            known = ((symbol_name(n), call[axis]) for axis, n in axes.items() if axis in call)
            self.seen.append({**self.now, **{name: max(n, 2) for name, n in known if name}})

    @property
    def has_range(self) -> bool:
        """Whether an earlier plan was for these dynamic sizes."""
        return self._dynamic in self._traffic.ranges

    def note_compilation(self) -> None:
        self._traffic.compilations += 1
        self._traffic.ranges.add(self._dynamic)

    def spans(self) -> Iterator[Span]:
        """Ever narrower ones, down to the call at hand."""
        headroom = _HEADROOM[min(self._traffic.compilations, len(_HEADROOM) - 1)]
        least = {name: min(point[name] for point in self.seen) for name in self.now}
        shortest = {name: max(2, int(n * _SHORTEST_SHARE)) for name, n in least.items()}
        wide, near = self._grown(headroom), self._grown(_LEAST_HEADROOM)
        spans = [Span(wide, shortest), Span(wide, self.now)]
        if headroom > _HEADROOM[-2]:
            spans.append(Span(self._grown(_HEADROOM[-2]), self.now))
        spans += [Span(near, self.now), Span(self.now, self.now)]
        return (span for index, span in enumerate(spans) if span not in spans[index + 1 :])

    def _grown(self, headroom: float) -> Point:
        """The largest of each size so far, with the headroom spread over those that vary."""
        values = {name: {point[name] for point in self.seen} for name in self.now}
        varying = [name for name in values if len(values[name]) > 1] or list(values)
        grown = {}
        for name, number in self._symbols.items():
            assert isinstance(number, torch.SymInt)
            factor = headroom ** (1 / len(varying)) if name in varying else 1
            grown[name] = int(min(math.ceil(max(values[name]) * factor), upper_bound(number)))
        return grown
