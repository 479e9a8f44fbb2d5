"""Runs a graph that was compiled under a budget, and tells the user where that does not hold."""

import operator
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tensorcse.driver.torch.traffic import Traffic
from tensorcse.support.text import show_bytes
from tensorcse.support.torch_private import next_sequence_number
from tensorcse.targets.torch import dynamo
from tensorcse.targets.torch.allocations import (
    Recorder,
    Rise,
    may_resume,
    own_bytes,
    recorder,
    storages,
)
from tensorcse.targets.torch.traced_numbers import Number, symbol_name, value_at

SEVERAL_GRAPHS = (
    "a graph break leaves the memory budget unenforced: each graph meets it alone, but what they "
    "hold adds up, and uncompiled code is not counted; fullgraph=True shows the break"
)
_SEVERAL_CALLS = (
    "compiled calls that follow each other leave the memory budget unenforced: each meets it "
    "alone, but what they hold adds up; compile the whole step as one function"
)
_GROWTH = 1.1  # or a length that rises by one would have every call measured
_FEWEST_LAYERS = 3  # two sets of weights may be a model and its reference


@dataclass
class Promise:
    """Attributes:

    allowed: The bytes that a call may take. None if it was not promised any.
    used: The share of those that it was predicted to take.
    is_told: Whether the user knows that the budget spans less than their step.
    """

    allowed: Number | None
    used: float = 1.0
    is_told: bool = False


@dataclass
class _Call:
    """A forward pass whose backward pass is yet to come."""

    watch: Watch
    allowed: int | None
    recorder: Recorder | None
    forward: Rise
    given: Iterable[torch.UntypedStorage] = ()
    gradient_bytes: int = 0


class _Pending(threading.local):
    """By autograd node. Each thread runs steps of its own."""

    def __init__(self) -> None:
        self.calls: weakref.WeakKeyDictionary[Any, _Call] = weakref.WeakKeyDictionary()


_PENDING = _Pending()


class Watch:
    """Measures the first call, and each that is notably larger in some size than those measured."""

    def __init__(
        self,
        compiled: Callable[..., Any],
        inputs: Sequence[Any],
        axes: Mapping[dynamo.Axis, Number],
        traffic: Traffic,
        promise: Promise,
    ) -> None:
        self._compiled, self._axes, self._traffic, self._promise = compiled, axes, traffic, promise
        self.holds, self._share = True, traffic.share
        numbers = ((i, n) for i, n in enumerate(inputs) if isinstance(n, torch.SymInt))
        self._places = {name: i for i, number in numbers if (name := symbol_name(number))}
        devices = {each.device.type for each in inputs if isinstance(each, torch.Tensor)} - {"cpu"}
        self._device = min(devices, default="cpu")
        # On a GPU the first call also tunes kernels and sets up libraries.
        self._is_warm = self._device == "cpu"
        self._measured: list[list[float]] = []
        self._rise = Rise(0, 0)
        weights = (i for i, each in enumerate(inputs) if isinstance(each, torch.nn.Parameter))
        self._weight = next(weights, None)
        self._layers: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()

    def __call__(self, *args: Any) -> Any:
        self._look_for_parts(args)
        since, allowed = next_sequence_number(), self._due(args)
        if (recording := None if allowed is None else recorder(self._device)) is None:
            results = self._compiled(*args)
        else:
            recording.start(args)
            try:
                results = self._compiled(*args)
            finally:
                self._rise = recording.stop()
        call = _Call(self, allowed, recording, self._rise)
        if recording is not None:
            call.given = weakref.WeakSet(storages(args))
        for node in (nodes := dynamo.backward_nodes(results, since)):
            self._await_backward(node, call)
        if allowed is not None and (not nodes or call.forward.peak > allowed):
            self._judge(call.forward.peak, allowed)
        return results

    def _due(self, args: Sequence[Any]) -> int | None:
        """The bytes that this call may take, if it is to be measured."""
        if dynamo.is_intercepted():  # as when DDP calls it on fake tensors, while compiling
            return None
        sizes = [args[place] for place in self._places.values()]
        if any(all(map(operator.le, sizes, known, strict=True)) for known in self._measured):
            return None
        if not self._is_warm:
            self._is_warm = True
            return None
        self._measured.append([_GROWTH * abs(size) for size in sizes])
        point = dict(zip(self._places, sizes, strict=True))
        allowed = self._traffic.add(self._axes, self._promise.allowed, point)
        return allowed if self._device in ("cpu", "cuda") else None

    def _await_backward(self, node: Any, call: _Call) -> None:
        own = weakref.ref(node)  # a hook that held its node would keep the saved tensors alive
        pending = _PENDING.calls  # on a GPU, another thread runs the hooks

        def before(gradients: Sequence[torch.Tensor | None]) -> None:
            # A plan may save none of the inputs by which PyTorch would notice this.
            if torch.is_grad_enabled():
                raise RuntimeError(
                    "tensorcse: torch.compile does not currently support double backward, "
                    "which create_graph=True asks for"
                )
            pending.pop(own(), None)
            if call.recorder is not None and not may_resume(call.recorder):
                call.recorder = None
            if call.recorder is not None:
                # Held, as plans assume. The profiler complains of a free that it cannot size.
                call.given = {*call.given, *storages(gradients)}
                call.gradient_bytes = own_bytes(gradients)
                call.recorder.start(gradients)

        def after(*_: object) -> None:
            if call.recorder is not None and call.allowed is not None:
                rise, call.recorder, call.given = call.recorder.stop(), None, ()
                self._judge(call.forward.held + call.gradient_bytes + rise.peak, call.allowed)

        pending[node] = call
        node.register_prehook(torch.compiler.disable(before))
        if call.recorder is not None:
            node.register_hook(torch.compiler.disable(after))

    def _judge(self, peak: int, allowed: int) -> None:
        if peak <= allowed or self._promise.allowed is None:
            return
        self._promise.allowed, traffic = None, self._traffic
        measured = f"a call took {show_bytes(peak)} (measured)"
        if not self._share:
            _warn(
                f"the memory budget of {show_bytes(allowed)} cannot be met: {measured} "
                "under the leanest plan"
            )
            return
        # Where aiming lower in proportion did not help, only the least is left.
        share = self._promise.used * allowed / peak if self._share == 1 else 0.0
        traffic.share = min(traffic.share, share)
        self.holds = False
        _warn(
            f"{measured}, more than the memory budget of {show_bytes(allowed)}; "
            "the next call compiles a tighter plan"
        )

    def _look_for_parts(self, args: Sequence[Any]) -> None:
        notes = dynamo.compiled_call()
        before = notes.setdefault("graphs", []) if notes is not None else []
        before.append(self)
        if self._promise.is_told:
            return
        calls = [call for node, call in _PENDING.calls.items() if self._adds_to(args, node, call)]
        if self._weight is not None:
            self._layers[id(args[self._weight])] = args[self._weight]
        others: list[Watch] = [*before[:-1], *(call.watch for call in calls)]
        if others or len(self._layers) >= _FEWEST_LAYERS:
            is_news = not any(watch._promise.is_told for watch in others)
            for watch in (self, *others):
                watch._promise.is_told = True
            if is_news:
                _warn(SEVERAL_GRAPHS if len(before) > 1 else _SEVERAL_CALLS)

    def _adds_to(self, args: Sequence[Any], node: Any, earlier: _Call) -> bool:
        """Whether this call goes on from an earlier one, or cannot fit beside what that saved."""
        if earlier.watch is self and (allowed := self._promise.allowed) is not None:
            point = {name: args[place] for name, place in self._places.items()}
            held = sum(c.forward.held for c in _PENDING.calls.values() if c.watch is self)
            if held > (1 - self._promise.used) * value_at(allowed, point):
                return True
        return dynamo.follows_from(args, node)


def _warn(message: str) -> None:
    warnings.warn(f"tensorcse: {message}", stacklevel=3)
