"""What stays the same while a program is planned."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

from tensorcse.cost.roofline import CostModel
from tensorcse.ir.axes import Cut
from tensorcse.ir.dialect import Permit, permits
from tensorcse.ir.program import Binding, Function
from tensorcse.ir.storage import Storages
from tensorcse.plan.runtime import Holding, Runtime, Usage
from tensorcse.plan.sample import Sample


class Passage(NamedTuple):
    """How a cut of a binding's results passes to its operands. Margins are in output rows."""

    cuts: tuple[Cut | None, ...]
    margins: Sequence[Fraction | int]
    widest: Fraction | int
    alignment: int


@dataclass(slots=True)
class Step:
    """The facts about a binding, which its recomputed copies share.

    Attributes:
        label: Names it in a stored plan.
        heavy: It is a product or a convolution.
        repeatable: It may run again, whole or in pieces.
        pinned: It has an effect or reads what one changes, so it keeps its place among those.
        blocks: Nothing may be delayed past it.
        passages: What has been worked out so far, by the identity of a cut in `Problem.cuts`.
    """

    label: str
    usage: Usage
    seconds: float
    heavy: bool
    repeatable: bool = False
    pinned: bool = False
    blocks: bool = False
    passages: dict[int, Passage | None] = field(default_factory=dict)


class Problem:
    def __init__(
        self, function: Function, runtime: Runtime, sample: Sample, cost: CostModel | None = None
    ) -> None:
        self.runtime, self.sample, self.cost = runtime, sample, cost or runtime.machine
        self.dialect = dialect = runtime.module.dialect
        self.function = Function(function.params, runtime.order(function), function.results)
        usages = runtime.usages(self.function, sample)
        storages = Storages(dialect) if dialect.observable_storage else None
        if storages:
            storages.scan(self.function)
        self.cuts: dict[Cut, Cut] = {}  # one object for each, since fractions are slow to hash
        self.steps: dict[Binding, Step] = {}
        names: Counter[str] = Counter()
        cache: dict[object, Permit] = {}
        for binding in self.function.bindings:
            name = next((var.name for var in binding.defines() if var.name), binding.op)
            names[name] += 1
            label = name if names[name] == 1 else f"{name}#{names[name]}"
            usage = usages[binding]
            flops = dialect.flops(binding, sample.shape)
            seconds = self._seconds(binding, flops) if usage.holding is Holding.OWN else 0.0
            step = self.steps[binding] = Step(label, usage, seconds, flops > 0)
            allowed = permits(dialect, binding, cache)
            step.repeatable = Permit.DUPLICATE in allowed and not binding.bodies
            step.repeatable &= runtime.may_repeat(binding)
            step.pinned = Permit.DUPLICATE not in allowed
            if storages:
                step.pinned |= not storages.is_stable(binding)
                step.repeatable &= not any(map(storages.is_written, binding.defines()))
                step.blocks = bool(dialect.writes(binding)) or dialect.is_barrier(binding)

    def _seconds(self, binding: Binding, flops: float) -> float:
        written = sum(map(self.sample.nbytes, binding.defines()))
        read = (self.sample.nbytes(atom) for atom in binding.uses())
        # A lookup in a large table reads little of it.
        traffic = sum(read if flops else (min(nbytes, 8 * written) for nbytes in read))
        return self.cost.seconds(flops, written + traffic)
