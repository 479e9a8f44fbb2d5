"""What stays the same while a program is planned."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from tensorcse.cost.roofline import CostModel
from tensorcse.ir.dialect import Permit, permits
from tensorcse.ir.program import Binding, Function
from tensorcse.ir.storage import Storages
from tensorcse.plan.runtime import Holding, Runtime, Usage
from tensorcse.plan.sample import Sample


@dataclass(slots=True)
class Step:
    """The facts about a binding, which its recomputed copies share.

    Attributes:
        label: Names it in a stored plan.
        repeatable: It may run again, whole or in pieces.
        pinned: It has an effect or reads what one changes, so it keeps its place among those.
        blocks: Nothing may be delayed past it.
    """

    label: str
    usage: Usage
    seconds: float
    repeatable: bool = False
    pinned: bool = False
    blocks: bool = False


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
        self.steps: dict[Binding, Step] = {}
        names: Counter[str] = Counter()
        cache: dict[object, Permit] = {}
        for binding in self.function.bindings:
            name = next((var.name for var in binding.defines() if var.name), binding.op)
            names[name] += 1
            label = name if names[name] == 1 else f"{name}#{names[name]}"
            usage = usages[binding]
            step = self.steps[binding] = Step(label, usage, self._seconds(binding, usage))
            allowed = permits(dialect, binding, cache)
            step.repeatable = Permit.DUPLICATE in allowed and not binding.bodies
            step.pinned = Permit.DUPLICATE not in allowed
            if storages:
                step.pinned |= not storages.is_stable(binding)
                step.repeatable &= not any(map(storages.is_written, binding.defines()))
                step.blocks = bool(dialect.writes(binding)) or dialect.is_barrier(binding)

    def _seconds(self, binding: Binding, usage: Usage) -> float:
        if usage.holding is not Holding.OWN:
            return 0.0
        written = sum(map(self.sample.nbytes, binding.defines()))
        flops = self.dialect.flops(binding, self.sample.shape)
        read = (self.sample.nbytes(atom) for atom in binding.uses())
        # A lookup in a large table reads little of it.
        traffic = sum(read if flops else (min(nbytes, 8 * written) for nbytes in read))
        return self.cost.seconds(flops, written + traffic)
