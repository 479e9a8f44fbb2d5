"""The roofline, times a correction that was learned from measurements."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from tensorcse.cost import features
from tensorcse.cost.kernels import Kernel
from tensorcse.cost.network import Network, Vector
from tensorcse.cost.roofline import Roofline

MAX_CORRECTION = 8.0  # its logarithm


@dataclass(frozen=True, eq=False)
class LearnedCost:
    """`words` gives the column of each; `threads` is how many the runtime was measured with."""

    roofline: Roofline
    words: dict[str, int]
    networks: Sequence[Network]
    threads: int
    source: str = "calibrated"

    def seconds(self, kernels: Sequence[Kernel]) -> Vector:
        rows, correction = features.features(kernels, self.words), np.zeros(len(kernels))
        for network, own in zip(self.networks, features.kinds(kernels), strict=True):
            correction[own] = network(rows[own]) if own.size else 0
        bounded = correction.clip(-MAX_CORRECTION, MAX_CORRECTION)
        seconds: Vector = self.roofline.seconds(kernels) * np.exp(bounded)
        return seconds

    def to_data(self) -> dict[str, Any]:
        return {
            "threads": self.threads,
            "roofline": asdict(self.roofline),
            "words": list(self.words),
            "networks": {
                k: n.to_data() for k, n in zip(features.KINDS, self.networks, strict=True)
            },
        }

    @staticmethod
    def from_data(data: dict[str, Any], source: str) -> LearnedCost:
        rates = {name: float(rate) for name, rate in data["roofline"].items()}
        if not all(1e-20 < rate < 1e20 for rate in rates.values()):
            raise ValueError("a rate is out of range")
        words = {str(word): column for column, word in enumerate(data["words"])}
        inputs = features.COUNT + len(words)
        networks = [Network.from_data(data["networks"][kind], inputs) for kind in features.KINDS]
        if len(words) != len(data["words"]):
            raise ValueError("a word is listed twice")
        return LearnedCost(Roofline(**rates), words, networks, int(data["threads"]), source)
