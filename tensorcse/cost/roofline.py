"""A kernel takes as long as its arithmetic or its memory traffic, whichever is slower."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from tensorcse.cost.kernels import Kernel
from tensorcse.cost.network import Vector

_LINE_ELEMENTS = 16


class CostModel(Protocol):
    @property
    def source(self) -> str:
        """For reports: "roofline", "shipped" or "calibrated"."""

    def seconds(self, kernels: Sequence[Kernel]) -> Vector:
        """For one run of each."""


@dataclass(frozen=True)
class Roofline:
    flops_per_second: float
    bytes_per_second: float
    launch_seconds: float
    source = "roofline"

    def seconds(self, kernels: Sequence[Kernel]) -> Vector:
        return self.of_demands(demands(kernels))

    def of_demands(self, demands: Vector) -> Vector:
        rates = self.flops_per_second, self.bytes_per_second
        busy: Vector = (demands / rates).max(axis=1)
        return self.launch_seconds + busy


def demands(kernels: Sequence[Kernel]) -> Vector:
    """The arithmetic and the memory traffic of each."""
    return np.array([(kernel.flops, _traffic(kernel)) for kernel in kernels], float).reshape(-1, 2)


def _traffic(kernel: Kernel) -> float:
    """Copying rows that are shorter than a cache line moves whole lines."""
    copies = kernel.words[0] in ("slice", "store")
    return (kernel.read + kernel.result.nbytes) * (
        math.ceil(_LINE_ELEMENTS / max(kernel.run, 1)) if copies else 1
    )


ROOFLINES = {"cpu": Roofline(150e9, 20e9, 8e-6), "cuda": Roofline(30e12, 1e12, 8e-6)}
"""Round figures, for a device that has not been measured."""
