"""What has been measured of one target, so that no plan is measured twice by accident."""

import math
from collections.abc import Callable, Hashable, Iterable

from tensorcse.targets.target import Measured, Plan, Target

OnStep = Callable[[str], object]
"""Told what is being done now, in a few words."""


class Trials[P: Plan]:
    """Without `measures`, a prediction stands for each measurement."""

    def __init__(self, target: Target[P], on_step: OnStep, *, measures: bool = True) -> None:
        self.target, self.on_step, self.measures = target, on_step, measures
        self.plans: dict[Hashable, P] = {}
        self._found: dict[Hashable, list[Measured | None]] = {}

    def measure(self, plans: Iterable[P], *, again: bool = False) -> None:
        new = {plan.key: plan for plan in plans if again or plan.key not in self._found}
        if new:
            self.on_step("measuring again" if again else f"measuring plan {len(self.plans) + 1}")
        for key, found in zip(new, self.target.measure([*new.values()]), strict=True):
            self.plans.setdefault(key, new[key])
            self._found.setdefault(key, []).append(found)

    def original(self, repeats: int = 1) -> int | None:
        """Measure the original, and give its need. None if it does not fit in this machine."""
        self.on_step("measuring the original")
        self._found[None] = self.target.measure([None] * repeats)
        return max((each.working for each in self.of(None)), default=None)

    def need(self, plan: P) -> float:
        """The most that it was seen to need; infinite if memory ran out."""
        if not self.measures:
            return plan.predicted
        self.measure([plan])
        return max((each.working for each in self.of(plan)), default=math.inf)

    def of(self, plan: P | None) -> list[Measured]:
        """Empty if memory ever ran out. None is the original."""
        found = self._found.get(None if plan is None else plan.key, [])
        return [] if None in found else list(filter(None, found))
