"""The peak memory of a PyTorch step, in this process."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from tensorcse.support import torch_private

_REPEATS, _COMPILATIONS = 2, 64


def peaks(step: Callable[[], object], device: torch.device) -> list[int]:
    """What the allocator holds beyond what it held before, in each of a few warm steps."""
    if device.type == "cuda":
        return _on_gpu(step, device)
    step()
    return [_on_cpu(step) for _ in range(_REPEATS)]


def _on_cpu(step: Callable[[], object]) -> int:
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        step()
    results: Any = trace.profiler.kineto_results
    events = sorted(
        (e for e in results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns()
    )
    return max(accumulate(event.nbytes() for event in events), default=0)


def _on_gpu(step: Callable[[], object], device: torch.device) -> list[int]:
    """A CUDA graph allocates only while it is recorded, in the second step, so that one counts."""
    step()
    before, found = torch.cuda.memory_allocated(device), []
    torch.cuda.reset_peak_memory_stats(device)
    for _ in range(_REPEATS):
        step()
        found.append(torch.cuda.max_memory_allocated(device) - before)
    return found


def wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def is_out_of_memory(error: RuntimeError) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def compiled_apart(function: Callable[..., Any], backend: str, options: Mapping[str, Any]) -> Any:
    """With static shapes, as a user's first call compiles it."""
    return torch.compile(function, backend=backend, dynamic=False, options=dict(options) or None)


def with_mode_spelled_out(options: Mapping[str, Any]) -> dict[str, Any]:
    """Inductor's own backend takes no mode among its options."""
    rest = {name: value for name, value in options.items() if name != "mode"}
    return {**torch_private.list_mode_options(options.get("mode", "default")), **rest}


@contextmanager
def many_compilations() -> Iterator[None]:
    """Past its limit, Dynamo would run a variant uncompiled. Afterwards it starts afresh."""
    try:
        with torch_private.dynamo_config.patch(recompile_limit=_COMPILATIONS):
            yield
    finally:
        torch.compiler.reset()
