"""What stays the same while a program is planned."""

import copy
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

from tensorcse.cost.roofline import CostModel
from tensorcse.ir.axes import Cut
from tensorcse.ir.dialect import Permit, permits
from tensorcse.ir.program import BOUNDARY, Binding, Function, boundary_of
from tensorcse.ir.sample import Sample
from tensorcse.ir.storage import Storages
from tensorcse.plan.regions.candidate import Candidate
from tensorcse.plan.regions.slicing import Slicing
from tensorcse.plan.runtime import Runtime, Usage
from tensorcse.plan.timing import Timing


@dataclass(slots=True)
class Step:
    """The facts about a binding, which its recomputed copies share.

    Attributes:
        label: Names it in a stored plan.
        repeatable: It may run again, whole or in pieces.
        pinned: It has an effect or reads what one changes, so it keeps its place among those.
        blocks: Nothing may be delayed past it.
        region: The region that it stands for, if any.
        slicings: How it runs on pieces, as far as that has been worked out.
    """

    binding: Binding
    label: str
    usage: Usage
    repeatable: bool = False
    pinned: bool = False
    blocks: bool = False
    region: Candidate | None = None
    slicings: dict[object, Slicing | None] = field(default_factory=dict)


class Problem:
    """Time is worked out only when it is asked for: most programs need no plan."""

    may_sum = True
    """Whether a region in inference may add a sum up in pieces."""

    def __init__(
        self, function: Function, runtime: Runtime, sample: Sample, *, as_written: bool = False
    ) -> None:
        """With `as_written`, the function is in the order in which it runs already."""
        self.runtime, self.sample = runtime, sample
        self.dialect = dialect = runtime.module.dialect
        order = function.bindings if as_written else runtime.order(function)
        self.function = Function(function.params, order, function.results)
        usages = runtime.usages(self.function, sample)
        self.is_training = boundary_of(function) is not None
        # A training step comes with its readers of overwritten values pinned already.
        storages = (
            Storages(dialect) if dialect.observable_storage and not self.is_training else None
        )
        if storages:
            storages.scan(self.function)
        self.cuts: dict[Cut, Cut] = {}  # one object for each, since fractions are slow to hash
        self.steps: dict[Binding, Step] = {}
        self._inner: dict[Function, Problem] = {}
        names: Counter[str] = Counter()
        cache: dict[object, Permit] = {}
        for binding in self.function.bindings:
            name = next((var.name for var in binding.defines() if var.name), binding.op)
            names[name] += 1
            label = name if names[name] == 1 else f"{name}#{names[name]}"
            step = self.steps[binding] = Step(binding, label, usages[binding])
            allowed = permits(dialect, binding, cache)
            step.repeatable = Permit.DUPLICATE in allowed and not binding.bodies
            step.repeatable &= runtime.may_repeat(binding)
            step.pinned = Permit.DUPLICATE not in allowed
            if storages:
                step.pinned |= not storages.is_stable(binding)
                step.repeatable &= not any(map(storages.is_written, binding.defines()))
            if dialect.observable_storage:
                step.blocks = bool(dialect.writes(binding)) or dialect.is_barrier(binding)
                step.blocks |= binding.op == BOUNDARY

    @cached_property
    def cost(self) -> CostModel:
        from tensorcse.cost.profiles import cost_model

        return cost_model(self.runtime.name, self.runtime.device)

    @cached_property
    def timing(self) -> Timing:
        return Timing(self)

    def priced_by(self, cost: CostModel) -> Problem:
        """The same bindings, so that its plans can be exported as this one's are."""
        priced = copy.copy(self)
        priced.cost, priced._inner = cost, {}
        priced.timing = Timing(priced)
        return priced

    def is_heavy(self, binding: Binding) -> bool:
        """Whether it is a matmul or a convolution."""
        return self.dialect.flops(binding, self.sample.shape) > 0

    def within(self, body: Function) -> Problem:
        if body not in self._inner:
            self._inner[body] = Problem(body, self.runtime, self.sample)
        return self._inner[body]
