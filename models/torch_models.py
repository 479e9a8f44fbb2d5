"""Stock architectures with random weights. None of them downloads anything."""

from torch import nn

from models import arrays
from models.sizes import by_size
from models.torch_helpers import Positional, from_config
from models.torch_workload import TorchWorkload

__all__ = ["TORCH_MODELS", "TorchWorkload", "llama"]


def bert() -> nn.Module:
    model = from_config(
        "BertModel",
        vocab_size=8000,
        hidden_size=384,
        intermediate_size=1536,
        num_hidden_layers=4,
        num_attention_heads=12,
    )
    return Positional(model, ["input_ids", "attention_mask"])


def gpt2() -> nn.Module:
    model = from_config("GPT2LMHeadModel", n_layer=4, n_embd=384, n_head=6)
    return Positional(model, ["input_ids", "attention_mask"], use_cache=False)


def llama(logits_to_keep: int = 1) -> nn.Module:
    """A prefill that returns the last token's logits; 0 returns them all, as training needs."""
    model = from_config(
        "LlamaForCausalLM",
        vocab_size=8000,
        hidden_size=256,
        intermediate_size=688,
        num_hidden_layers=4,
        num_attention_heads=4,
        max_position_embeddings=4096,
    )
    return Positional(model, ["input_ids"], use_cache=False, logits_to_keep=logits_to_keep)


def vit() -> nn.Module:
    model = from_config(
        "ViTForImageClassification",
        hidden_size=384,
        intermediate_size=1536,
        num_hidden_layers=4,
        num_attention_heads=6,
        num_labels=1000,
    )
    return Positional(model, ["pixel_values"])


def resnet50() -> nn.Module:
    model = from_config("ResNetForImageClassification", num_labels=1000)
    return Positional(model, ["pixel_values"])


TORCH_MODELS: dict[str, TorchWorkload] = {
    "bert": TorchWorkload(bert, arrays.text, by_size((1, 16), (3, 37), (8, 512))),
    "gpt2": TorchWorkload(gpt2, arrays.text, by_size((1, 16), (3, 37), (1, 1024))),
    "llama": TorchWorkload(llama, arrays.prompt, by_size((1, 16), (3, 37), (1, 4096))),
    "vit": TorchWorkload(vit, arrays.image, by_size((1,), (3,), (16,))),
    "resnet50": TorchWorkload(
        resnet50, arrays.image, by_size((1, 64, 64), (3, 101, 139), (1, 1024, 1024))
    ),
}
