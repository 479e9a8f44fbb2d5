"""The peak memory of a PyTorch step, in this process."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

_REPEATS = 2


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


def is_out_of_memory(error: RuntimeError) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)
