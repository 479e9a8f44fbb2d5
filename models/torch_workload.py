"""A PyTorch workload: a module to build, and the inputs to call it with."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from models.arrays import MakeFeeds
from models.torch_helpers import build_seeded


@dataclass(frozen=True)
class TorchWorkload:
    module: Callable[[], nn.Module]
    make_feeds: MakeFeeds
    dims: Mapping[str, tuple[int, ...]]
    shared_module: Callable[[], nn.Module] | None = None

    def build(self) -> nn.Module:
        """The module in eval mode, with the same weights on every call."""
        return build_seeded(self.module)

    def build_shared(self) -> nn.Module:
        """The same computation and weights as `build`, with the repeat shared by hand."""
        if self.shared_module is None:
            raise ValueError("this workload repeats no work, so it has no shared form")
        return build_seeded(self.shared_module)

    def inputs(self, size: str) -> tuple[Tensor, ...]:
        """Valid positional arguments, the same on every call."""
        feeds = self.make_feeds(np.random.default_rng(0), *self.dims[size])
        return tuple(torch.tensor(array) for array in feeds.values())
