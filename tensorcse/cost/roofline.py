"""An operator takes as long as its arithmetic or its memory traffic, whichever is slower."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol


class CostModel(Protocol):
    def seconds(self, flops: float, nbytes: float) -> float:
        """For one run of one kernel."""


@dataclass(frozen=True)
class Machine:
    """Round figures. Plans depend only on their ratios."""

    flops_per_second: float
    bytes_per_second: float
    launch_seconds: float

    def seconds(self, flops: float, nbytes: float) -> float:
        busy = max(flops / self.flops_per_second, nbytes / self.bytes_per_second)
        return self.launch_seconds + busy


MACHINES = {"cpu": Machine(150e9, 20e9, 8e-6), "cuda": Machine(30e12, 1e12, 8e-6)}
