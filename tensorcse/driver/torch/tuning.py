"""`tensorcse.tune`: compiles a module under several budgets, and measures each in this process."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tensorcse.backend import PLANNING_OPTIONS
from tensorcse.dialects.aten.fake_values import leaves
from tensorcse.driver.calibration.trials import interleaved
from tensorcse.errors import BudgetError, InputError
from tensorcse.plan import no_harm
from tensorcse.plan.budget import Budget
from tensorcse.report import Report
from tensorcse.report.tuning import Point, Tuning
from tensorcse.support.text import show_bytes
from tensorcse.targets.torch import measuring

BASELINES = {"tensorcse": "inductor", "tensorcse_eager": None}
_SHARES = (0.5, 0.25, 0.7, 0.35)
_ATTEMPTS, _ROUNDS = 4, 7


@dataclass
class _Variant:
    name: str
    options: dict[str, Any] | None
    step: Callable[[], object]
    peaks: list[int]
    reports: list[Report]


class TorchTuner:
    """With a `loss`, a step is a forward and a backward pass; without, one inference."""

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
        if backend not in BASELINES:
            raise InputError(f"the backend is 'tensorcse' or 'tensorcse_eager', not {backend!r}")
        self._module, self._loss, self._backend, self._options = module, loss, backend, options
        self._args: Sequence[Any] = () if isinstance(inputs, Mapping) else inputs
        self._kwargs: Mapping[str, Any] = inputs if isinstance(inputs, Mapping) else {}
        given = [each for each in leaves([self._args, dict(self._kwargs)]) if torch.is_tensor(each)]
        self._state = [*module.buffers(), *(each for each in given if not each.requires_grad)]
        self._leaves = [t for t in (*module.parameters(), *given) if t.requires_grad and t.is_leaf]
        devices = (tensor.device for tensor in (*module.parameters(), *given))
        self._device = next((d for d in devices if d.type != "cpu"), torch.device("cpu"))
        self._variants: list[_Variant] = []
        self._killed, self._notes = 0, list[str]()

    def tune(self, budget: Budget | None, seconds: float) -> Tuning:
        deadline = time.monotonic() + seconds
        with self._untouched():
            original = self._try("original", None)
            plain = self._try("no budget", {})
            known = original or plain or self._try("min", {"memory_budget": "min"})
            if known is None:
                raise BudgetError("the module runs out of memory under every plan")
            predicted = sum(report.memory.original for report in known.reports if report.memory)
            need = predicted or max(known.peaks)
            limit = budget.in_bytes(need) if budget else int(no_harm.allowance(need))
            if budget is not None:
                limit = self._meet(limit)
            for share in (*_SHARES, 0):
                if time.monotonic() > deadline:
                    self._notes.append("The time limit ended the search early.")
                    break
                self._try_budget(int(share * need))
            timed = [*filter(None, [original]), *self._variants]
            times = interleaved([variant.step for variant in timed], _ROUNDS)
        points = [
            replace(Point.of(variant.name, variant.peaks, None, own), options=variant.options)
            for variant, own in zip(timed, times, strict=True)
        ]
        first = points.pop(0) if original else None
        fitting = [point for point in points if point.working_memory_bytes <= limit] or points[:1]
        chosen = min(fitting, key=lambda point: point.latency_ms)
        reports = self._variants[points.index(chosen)].reports
        report = max(reports, key=lambda each: each.nodes_before, default=None)
        shown = limit if budget else None
        return Tuning(
            first,
            points,
            chosen,
            shown,
            self._killed,
            None,
            report,
            list(dict.fromkeys(self._notes)),
        )

    def _meet(self, limit: int) -> int:
        """Aim lower for as long as measuring shows that the prediction was too low."""
        aim = limit
        for _ in range(_ATTEMPTS if limit else 0):
            if self._least() <= limit:
                return limit
            variant = self._try_budget(aim)
            aim = int(aim * (min(0.95, limit / max(*variant.peaks, 1)) if variant else 0.7))
        if self._least() > limit:
            self._try_budget(0)
        if limit and self._least() > limit:
            raise BudgetError(
                f"the memory budget of {show_bytes(limit)} cannot be met: "
                f"the least is {show_bytes(self._least())} (measured)"
            )
        return limit or self._least()

    def _least(self) -> int:
        return min((max(variant.peaks) for variant in self._variants), default=1 << 62)

    def _try_budget(self, nbytes: int) -> _Variant | None:
        text = (
            f"{nbytes / 2**20:.3f}".rstrip("0").rstrip(".") + "MiB" if nbytes >= 1 << 11 else "min"
        )
        known = next((variant for variant in self._variants if variant.name == text), None)
        return known or self._try(text, {"memory_budget": text})

    def _try(self, name: str, options: dict[str, Any] | None) -> _Variant | None:
        reports: list[Report] = []
        function: Callable[..., Any] = self._module
        if options is not None:
            options = {**self._options, **options}
            function = measuring.compiled_apart(
                function, self._backend, {**options, "report": reports.append}
            )
        elif baseline := BASELINES[self._backend]:
            theirs = {k: v for k, v in self._options.items() if k not in PLANNING_OPTIONS}
            options = measuring.with_mode_spelled_out(theirs)
            function = measuring.compiled_apart(function, baseline, options)
        step = partial(self._step, function)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "tensorcse")  # it is measured here
                peaks = measuring.peaks(step, self._device)
        except (torch.OutOfMemoryError, RuntimeError) as error:
            if not measuring.is_out_of_memory(error):
                raise
            self._killed += 1
            return None
        variant = _Variant(name, options, step, peaks, reports)
        self._variants += [variant] * (options is not None)
        return variant

    def _step(self, function: Callable[..., Any]) -> None:
        with torch.set_grad_enabled(self._loss is not None):
            result = function(*self._args, **self._kwargs)
            if self._loss is not None:
                result = self._loss(result)
                result.backward()
        for leaf in self._leaves:
            leaf.grad = None
        measuring.wait(self._device)

    @contextmanager
    def _untouched(self) -> Iterator[None]:
        """Trial steps must leave no trace in statistics, gradients or random state."""
        values = [tensor.to("cpu", copy=True) for tensor in self._state]
        gradients = [leaf.grad for leaf in self._leaves]
        for leaf in self._leaves:
            leaf.grad = None
        devices = [self._device] * (self._device.type == "cuda")
        try:
            with torch.random.fork_rng(devices), measuring.many_compilations():
                yield
        finally:
            for tensor, value in zip(self._state, values, strict=True):
                if not torch.equal(tensor.cpu(), value):
                    tensor.detach().copy_(value)
            for leaf, gradient in zip(self._leaves, gradients, strict=True):
                leaf.grad = gradient
