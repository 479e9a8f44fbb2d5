"""The sizes that a compiled function has been called at, and the range to plan for next."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from tensorcse.targets.torch.dynamo import Axis
from tensorcse.targets.torch.traced_numbers import Number, Point, symbol_name, upper_bound, value_at

_NEAR, _USUAL, _WIDE, _LAST = 1.25, 2.0, 4.0, 32.0
"""Headrooms: what the product of the largest sizes so far is multiplied by."""
_MOST_COMPILATIONS = 4
_SHORTEST_SHARE = 1 / 8  # of the least size so far


@dataclass
class Traffic:
    """Of one function under one budget, over all its compilations.

    Attributes:
        calls: The sizes of the calls that compiled, or were the largest so far in some way.
        ranges: Which axes were dynamic, in each compilation.
        allowed: The most bytes that the budget has given to a call.
        share: What plans may use of the budget, after one was measured to exceed it.
    """

    calls: list[dict[Axis, int]] = field(default_factory=list)
    compilations: int = 0
    ranges: set[frozenset[Axis]] = field(default_factory=set)
    allowed: int = 0
    share: float = 1.0

    def add(self, axes: Mapping[Axis, Number], limit: Number | None, point: Point) -> int | None:
        """Note a call at these sizes, and give its limit."""
        self.calls.append({axis: value_at(size, point) for axis, size in axes.items()})
        allowed = None if limit is None else value_at(limit, point)
        self.allowed = max(self.allowed, allowed or 0)
        return allowed


class Span(NamedTuple):
    """A plan is to fit at `largest`, with no more pieces than there are rows at `shortest`."""

    largest: Point
    shortest: Point


class Sizes:
    """The dynamic sizes of one graph: now, and in the calls so far."""

    def __init__(self, axes: Mapping[Axis, Number], traffic: Traffic) -> None:
        self._traffic, self.allowed = traffic, traffic.allowed
        self._dynamic = frozenset(a for a, n in axes.items() if symbol_name(n) not in (None, a[0]))
        self._symbols = {name: n for n in axes.values() if (name := symbol_name(n))}
        self.now: Point = {name: value_at(n, {}) for name, n in self._symbols.items()}
        self._seen = [self.now]
        for call in traffic.calls:
            known = ((symbol_name(n), call[axis]) for axis, n in axes.items() if axis in call)
            self._seen.append({**self.now, **{name: max(n, 2) for name, n in known if name}})

    def note_compilation(self) -> None:
        self._traffic.compilations += 1
        self._traffic.ranges.add(self._dynamic)

    def spans(self, *, needs_no_plan: bool) -> Iterator[Span]:
        """Ever narrower ones. A call that needs no plan gets one only to spare a compilation."""
        if needs_no_plan and self._dynamic in self._traffic.ranges:
            return  # it is too short for the pieces of the last plan
        least = {name: min(point[name] for point in self._seen) for name in self.now}
        shortest = {name: max(2, int(n * _SHORTEST_SHARE)) for name, n in least.items()}
        headroom = self._headroom()
        yield Span(self._grown(headroom), shortest)
        if not needs_no_plan or self._traffic.compilations >= _MOST_COMPILATIONS // 2:
            for each in sorted({headroom, min(headroom, _WIDE), _NEAR}, reverse=True):
                yield Span(self._grown(each), self.now)

    def _headroom(self) -> float:
        """Tighter plans are slower, but compiling has to end."""
        if any(self._dynamic < earlier for earlier in self._traffic.ranges):
            return _USUAL  # the likes of a batch of one, whose other sizes are known by now
        if self._traffic.compilations >= _MOST_COMPILATIONS - 1:
            return _LAST
        volumes = [math.prod(point.values()) for point in self._seen]
        is_erratic = max(volumes) >= _USUAL * min(volumes) or self._traffic.compilations > 1
        return _WIDE if is_erratic else _USUAL

    def _grown(self, headroom: float) -> Point:
        """The largest of each size so far, with the headroom spread over those that vary."""
        values = {name: {point[name] for point in self._seen} for name in self.now}
        varying = [name for name in values if len(values[name]) > 1] or list(values)
        grown = {}
        for name, number in self._symbols.items():
            assert isinstance(number, torch.SymInt)
            factor = headroom ** (1 / len(varying)) if name in varying else 1
            grown[name] = int(min(math.ceil(max(values[name]) * factor), upper_bound(number)))
        return grown
