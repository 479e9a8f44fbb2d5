"""Builds library models repeatably, with the plain signature that exporters and compilers want."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn


class Positional(nn.Module):
    """Passes positional tensors to `model` under `names`, and returns its main output."""

    def __init__(self, model: nn.Module, names: Sequence[str], **options: Any) -> None:
        super().__init__()
        self.model = model
        self.names = tuple(names)
        self.options = options

    def forward(self, *inputs: Tensor) -> Tensor:
        output: Tensor = self.model(**dict(zip(self.names, inputs, strict=True)), **self.options)[0]
        return output


def from_config(class_name: str, **config: Any) -> nn.Module:
    """A transformers model with random weights."""
    import transformers  # Slow to import, and the repeated-work models do without it.

    model_class = getattr(transformers, class_name)
    return jitter(model_class(model_class.config_class(**config)))


def jitter(model: nn.Module) -> nn.Module:
    """Fresh biases and norm scales are all 0 or 1, which would be repeats no trained model has."""
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.detach().add_(torch.randn_like(parameter), alpha=0.02)
    return model


def build_seeded(build: Callable[[], nn.Module]) -> nn.Module:
    """The module in eval mode, with the same weights every time. The caller's RNG is untouched."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return build().eval()
