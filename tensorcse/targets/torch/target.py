"""A module under `torch.compile`, as the driver sees it. Its graphs are planned as they compile."""

import statistics
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tensorcse.dialects.aten.fake_values import leaves
from tensorcse.errors import InputError
from tensorcse.plan.policies import find_policy
from tensorcse.plan.policies.base import Policy
from tensorcse.support import torch_private
from tensorcse.support.timing import interleaved
from tensorcse.targets.target import Measured, Target
from tensorcse.targets.torch import PLANNING_OPTIONS, measuring

Step = Callable[[], None]

_ROUNDS, _COMPILATIONS = 7, 64


@dataclass(eq=False)
class Variant:
    """Options of the backend. Until it has run, its budget stands for its need."""

    description: str
    options: dict[str, Any]
    predicted: int
    seconds: float = 0.0
    reports: list[Any] = field(default_factory=list)

    @property
    def key(self) -> tuple[str, object]:
        return self.description, self.options.get("policy")


class TorchTarget(Target[Variant]):
    """With a `loss`, a step is a forward and a backward pass; without, one inference."""

    plans_cheaply = False

    def __init__(
        self,
        module: nn.Module,
        inputs: Sequence[Any] | Mapping[str, Any],
        loss: Callable[[Any], Tensor] | None,
        backend: str,
        options: Mapping[str, Any],
    ) -> None:
        if not isinstance(inputs, tuple | list | Mapping):
            raise InputError("example_inputs must be a tuple or a dict of the module's arguments")
        if backend not in ("tensorcse", "tensorcse_eager"):
            raise InputError(f"the backend is 'tensorcse' or 'tensorcse_eager', not {backend!r}")
        self._module, self._loss, self._backend, self._options = module, loss, backend, options
        self._args: Sequence[Any] = () if isinstance(inputs, Mapping) else inputs
        self._kwargs: Mapping[str, Any] = inputs if isinstance(inputs, Mapping) else {}
        given = [each for each in leaves([self._args, dict(self._kwargs)]) if torch.is_tensor(each)]
        self._state = [*module.buffers(), *(each for each in given if not each.requires_grad)]
        self._leaves = [t for t in (*module.parameters(), *given) if t.requires_grad and t.is_leaf]
        devices = (tensor.device for tensor in (*module.parameters(), *given))
        self._device = next((d for d in devices if d.type != "cpu"), torch.device("cpu"))
        self.policy = find_policy(options.get("policy"))
        self._unplanned = Variant("no budget", dict(options), sys.maxsize)
        self.killed = 0
        self._variants: dict[object, Variant] = {}
        self._steps: dict[Variant | None, Step] = {}
        self._reference: tuple[Step, float] | None = None

    def simulate(self, aim: float, policy: Policy, count: int = 1) -> list[Variant]:
        if aim >= self._unplanned.predicted:
            return [self._unplanned]
        text = f"{aim / 2**20:.3f}".rstrip("0").rstrip(".") + "MiB" if aim >= 1 << 11 else "min"
        options = {**self._options, "memory_budget": text}
        if policy is not self.policy:
            options["policy"] = policy.name
        variant = Variant(text, options, int(aim))
        return [self._variants.setdefault(variant.key, variant)]

    def lower(self, plan: Variant | None) -> Callable[..., Any]:
        """With static shapes, as a user's first call compiles it. None is without tensorcse."""
        compiled = partial(torch.compile, self._module, dynamic=False)
        if plan is not None:
            options = {**plan.options, "report": plan.reports.append}
            return compiled(backend=self._backend, options=options)
        if self._backend == "tensorcse_eager":
            return self._module
        # Inductor's own backend takes no mode among its options.
        theirs = {k: v for k, v in self._options.items() if k not in (*PLANNING_OPTIONS, "mode")}
        spelled_out = torch_private.list_mode_options(self._options.get("mode", "default"))
        return compiled(options={**spelled_out, **theirs} or None)

    def measure(self, plans: Sequence[Variant | None]) -> list[Measured | None]:
        peaks = {plan: peak for plan in plans if (peak := self._peak(plan)) is not None}
        times = dict(zip(peaks, self._times([self._steps[plan] for plan in peaks]), strict=True))
        return [Measured(peaks[plan], times[plan]) if plan in peaks else None for plan in plans]

    def options(self, plan: Variant) -> dict[str, Any]:
        return plan.options

    def _peak(self, plan: Variant | None) -> int | None:
        if plan not in self._steps:
            self._steps[plan] = partial(self._step, self.lower(plan))
        try:
            peak = max(measuring.peaks(self._steps[plan], self._device))
        except RuntimeError as error:
            if not measuring.is_out_of_memory(error):
                raise
            self.killed += 1
            return None
        if plan is not None:
            plan.predicted = max(
                (r.memory.optimized for r in plan.reports if r.memory), default=peak
            )
        return peak

    def _times(self, steps: list[Step]) -> list[list[float]]:
        """Beside the first step that ever ran, since a machine's speed drifts."""
        if not steps:
            return []
        reference, *times = interleaved(
            [self._reference[0] if self._reference else steps[0], *steps], _ROUNDS
        )
        now = statistics.median(reference)
        self._reference = self._reference or (steps[0], now)
        return [[each * self._reference[1] / now for each in own] for own in times]

    def _step(self, function: Callable[..., Any]) -> None:
        with torch.set_grad_enabled(self._loss is not None):
            result = function(*self._args, **self._kwargs)
            if self._loss is not None:
                result = self._loss(result)
                result.backward()
        for leaf in self._leaves:
            leaf.grad = None
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    @contextmanager
    def trying(self) -> Iterator[None]:
        """Trial steps must leave no trace in statistics, gradients or random state."""
        values = [tensor.to("cpu", copy=True) for tensor in self._state]
        gradients = [leaf.grad for leaf in self._leaves]
        for leaf in self._leaves:
            leaf.grad = None
        devices = [self._device] if self._device.type == "cuda" else []
        try:
            with (
                torch.random.fork_rng(devices),
                # Past its limit, Dynamo would run a variant uncompiled.
                torch_private.dynamo_config.patch(recompile_limit=_COMPILATIONS),
                warnings.catch_warnings(),
            ):
                warnings.filterwarnings("ignore", "tensorcse")  # it is measured here
                yield
        finally:
            torch.compiler.reset()
            for tensor, value in zip(self._state, values, strict=True):
                if not torch.equal(tensor.cpu(), value):
                    tensor.detach().copy_(value)
            for leaf, gradient in zip(self._leaves, gradients, strict=True):
                leaf.grad = gradient
