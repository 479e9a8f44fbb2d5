"""Stock architectures at the sizes that a GPU runs, with random weights."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from models.gpu_workloads import Built, Workload
from models.torch_helpers import Positional, from_config
from models.training import WithLoss


class OwnLoss(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens, labels=tokens, use_cache=False).loss


class Head(nn.Linear):
    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        logits = super().forward(x).float()
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def bert(dtype: torch.dtype, scale: int) -> Built:
    """BERT base, on 64 padded sequences of 512 tokens."""
    model = Positional(from_config("BertModel"), ["input_ids", "attention_mask"])
    mask = torch.arange(512) < torch.randint(256, 512, (64, 1))
    return model.to(dtype).eval(), (torch.randint(30000, (64, 512)), mask.long())


def llama(dtype: torch.dtype, scale: int) -> Built:
    """Two layers and the head of Llama 3.2 1B, on 4 sequences of 4,096 tokens."""
    model = from_config(
        "LlamaForCausalLM",
        num_hidden_layers=2,
        hidden_size=2048,
        intermediate_size=8192,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=128256,
        max_position_embeddings=4096,
    )
    return OwnLoss(model).to(dtype), (torch.randint(128256, (4, 4096)),)


def gpt2(dtype: torch.dtype, scale: int) -> Built:
    """On 16 sequences of 1,024 tokens. Without dropout, so that values can be compared."""
    model = from_config("GPT2LMHeadModel", attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    model.loss_type = "ForCausalLM"  # or it logs a warning, which breaks the graph
    return OwnLoss(model).to(dtype), (torch.randint(50257, (16, 1024)),)


def loss_head(dtype: torch.dtype, scale: int) -> Built:
    """GPT-2's head, on 8 sequences of 1,024 tokens."""
    inputs = torch.randn(8, 1024, 768, dtype=dtype), torch.randint(50257, (8, 1024))
    return Head(768, 50257, bias=False).to(dtype), inputs


def classifier(name: str, dtype: torch.dtype, scale: int) -> Built:
    """On 128 images of 224 pixels."""
    model = WithLoss(Positional(from_config(name, num_labels=1000), ["pixel_values"]))
    inputs = torch.randn(128, 3, 224, 224, dtype=dtype), torch.randint(1000, (128,))
    return model.to(dtype), inputs


_trained = partial(Workload, training=True)

GPU_MODELS = {
    "bert": Workload(bert, "35%"),
    "loss_head": _trained(loss_head, "50%"),
    "llama": _trained(llama, "4.5GiB", layer="LlamaDecoderLayer"),
    "gpt2": _trained(gpt2, "35%", layer="GPT2Block"),
    "vit": _trained(partial(classifier, "ViTForImageClassification"), "50%", layer="ViTLayer"),
    "resnet50": _trained(
        partial(classifier, "ResNetForImageClassification"), "50%", layer="ResNetBottleNeckLayer"
    ),
}
