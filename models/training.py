"""Training steps: a stock architecture with its loss, and one batch for it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from models import torch_models
from models.torch_helpers import build_seeded, from_config


class WithLoss(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(self.model(x).flatten(0, -2), labels.flatten())


@dataclass(frozen=True)
class TrainingWorkload:
    """`layer` is the name of the class that users would wrap in a checkpoint."""

    module: Callable[[], nn.Module]
    shape: tuple[int, ...]
    classes: int
    layer: str

    def build(self, *, checkpointed: bool = False) -> nn.Module:
        model = WithLoss(build_seeded(self.module)).train()
        if checkpointed:
            checkpoint_layers(model, self.layer)
        return model

    def batch(self, seed: int = 0) -> tuple[Tensor, Tensor]:
        rng = torch.Generator().manual_seed(seed)
        if len(self.shape) == 2:
            tokens = torch.randint(self.classes, self.shape, generator=rng)
            return tokens, tokens.roll(-1, 1)
        labels = torch.randint(self.classes, self.shape[:1], generator=rng)
        return torch.randn(self.shape, generator=rng), labels


def checkpoint_layers(model: nn.Module, class_name: str) -> None:
    for layer in model.modules():
        if type(layer).__name__ == class_name:
            layer.forward = _checkpointed(layer.forward)


def _checkpointed(forward: Callable) -> Callable:
    return lambda *args, **kwargs: checkpoint(forward, *args, use_reentrant=False, **kwargs)


def _gpt2() -> nn.Module:
    """With dropout on its residuals, as it is trained."""
    model = from_config(
        "GPT2LMHeadModel",
        n_layer=4,
        n_embd=256,
        n_head=4,
        vocab_size=16000,
        attn_pdrop=0.0,
        bos_token_id=0,
        eos_token_id=0,
    )
    return torch_models.Positional(model, ["input_ids"], use_cache=False)


TRAINING = {
    "llama": TrainingWorkload(lambda: torch_models.llama(0), (4, 512), 8000, "LlamaDecoderLayer"),
    "gpt2": TrainingWorkload(_gpt2, (4, 512), 16000, "GPT2Block"),
    "vit": TrainingWorkload(torch_models.vit, (16, 3, 224, 224), 1000, "ViTLayer"),
    "resnet50": TrainingWorkload(
        torch_models.resnet50, (8, 3, 224, 224), 1000, "ResNetBottleNeckLayer"
    ),
}
