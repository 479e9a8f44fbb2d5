"""The device memory that this process takes, as NVML reports it."""

import os
from typing import NamedTuple

from tensorcse.errors import TensorcseError


class _Reading(NamedTuple):
    """Of one GPU. `own` is zero in a container or under Windows' driver, which hide a process."""

    own: int
    used: int


class GpuMemory:
    """Make it before the process uses a GPU, and read it first once the model is loaded."""

    def __init__(self) -> None:
        self._empty = _read()
        self._source: tuple[int, bool] | None = None

    def taken(self) -> int:
        """Every reading is of the same GPU and the same kind, so that they can be subtracted."""
        now = _read()
        if self._source is None:
            self._source = _choose(self._empty, now)
        gpu, listed = self._source
        return now[gpu].own if listed else now[gpu].used - self._empty[gpu].used


def _choose(empty: list[_Reading], loaded: list[_Reading]) -> tuple[int, bool]:
    """The GPU in use, and whether it lists this process. NVML and CUDA number GPUs differently."""
    for gpu, (before, after) in enumerate(zip(empty, loaded, strict=True)):
        # An entry that was there before is a process of the host with the same number.
        if after.own and not before.own:
            return gpu, True
    return max(range(len(loaded)), key=lambda gpu: loaded[gpu].used - empty[gpu].used), False


def _read() -> list[_Reading]:
    try:
        import pynvml
    except ModuleNotFoundError as error:
        raise TensorcseError("measuring on a GPU needs the 'onnxruntime-gpu' extra") from error
    readings = []
    try:
        pynvml.nvmlInit()
        for gpu in map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount())):
            users = pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)
            own = sum(user.usedGpuMemory or 0 for user in users if user.pid == os.getpid())
            readings.append(_Reading(own, pynvml.nvmlDeviceGetMemoryInfo(gpu).used))
    except pynvml.NVMLError as error:
        raise TensorcseError(f"NVML cannot read the GPU's memory: {error}") from error
    return readings
