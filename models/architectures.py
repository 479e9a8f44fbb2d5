"""Small forms of many architectures, to see that tensorcse holds up. Their weights are random."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module

import numpy as np
import torch
from torch import Tensor, nn

from models import arrays
from models.torch_helpers import Positional, build_seeded, from_config, jitter


@dataclass(frozen=True)
class Architecture:
    """`feeds` takes a generator and one of `sizes`, which give the leading axes of every input."""

    module: Callable[[], nn.Module]
    feeds: arrays.MakeFeeds
    sizes: tuple[tuple[int, ...], tuple[int, ...]]
    dtype: str = "float32"

    def build(self, *, quantized: bool = True) -> nn.Module:
        """ONNX Runtime quantizes an export itself, and needs it in floats."""
        model = build_seeded(self.module)
        if self.dtype != "int8":
            return model.to(getattr(torch, self.dtype))
        for parent in list(model.modules()) if quantized else ():
            for name, child in parent.named_children():
                if type(child) is nn.Linear:
                    setattr(parent, name, _Int8Linear(child))
        return model

    def inputs(self, index: int = 0) -> dict[str, Tensor]:
        dtype = torch.float32 if self.dtype == "int8" else getattr(torch, self.dtype)
        feeds = self.feeds(np.random.default_rng(0), *self.sizes[index])
        tensors = {name: torch.from_numpy(array) for name, array in feeds.items()}
        return {name: x.to(dtype) if x.is_floating_point() else x for name, x in tensors.items()}


class _Int8Linear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight, scale = _quantized(linear.weight.detach())
        self.weight, self.scale, self.bias = nn.Buffer(weight), nn.Buffer(scale.T), linear.bias

    def forward(self, x: Tensor) -> Tensor:
        rows, scale = _quantized(x.flatten(0, -2))
        y = (torch._int_mm(rows, self.weight.T) * scale * self.scale).unflatten(0, x.shape[:-1])
        return y if self.bias is None else y + self.bias


def _quantized(matrix: Tensor) -> tuple[Tensor, Tensor]:
    scale = matrix.abs().amax(1, keepdim=True).clamp(min=1e-8) / 127
    return (matrix / scale).round().to(torch.int8), scale


_WIDTHS = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
_LAYERS = _WIDTHS | {"intermediate_size": 512}
_GROUPED = _LAYERS | {"num_key_value_heads": 2, "head_dim": 32}
_IMAGES = (8,), (3,)


def _library(name: str, feeds: arrays.MakeFeeds, sizes: tuple, config: dict, **call: object):
    names = list(feeds(np.random.default_rng(0), *sizes[1]))
    return Architecture(
        lambda: Positional(from_config(name, **config), names, **call), feeds, sizes
    )


def _text(name: str, config: dict = _LAYERS, *, decoder: bool = False, **more: object):
    config = config | {"vocab_size": 8000, "pad_token_id": 0} | more
    call = {"use_cache": False} if decoder else {}
    return _library(f"{name}Model", arrays.text, ((4, 448), (3, 70)), config, **call)


_decoder = partial(_text, decoder=True)


def _vision(name: str, **config: object) -> Architecture:
    return _library(f"{name}Model", arrays.image, _IMAGES, config)


def _timm(name: str, **config: object) -> Architecture:
    def build() -> nn.Module:
        timm = import_module("timm.models")
        made = getattr(timm, name)(**config) if config else timm.create_model(name)
        return jitter(made)

    return Architecture(build, arrays.image, _IMAGES)


def _diffusers(name: str, shapes: dict[str, tuple[int, ...]], part: str = "", **config: object):
    def feeds(rng: np.random.Generator, batch: int) -> arrays.Feeds:
        return {
            name: arrays.normal(rng, batch, *shape) if shape else rng.integers(1, 9, batch)
            for name, shape in shapes.items()
        }

    def build() -> nn.Module:
        model = jitter(getattr(import_module("diffusers"), name)(**config))
        return getattr(model, part) if part else Positional(model, list(shapes), return_dict=False)

    return Architecture(build, feeds, ((2,), (3,)))


def _spectra(rng: np.random.Generator, batch: int) -> arrays.Feeds:
    return {"input_values": arrays.normal(rng, batch, 512, 128)}


def _translation(rng: np.random.Generator, batch: int, length: int) -> arrays.Feeds:
    return arrays.text_to_text(rng, batch, length, length)


_PEGASUS = {"vocab_size": 8000, "d_model": 128} | {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in {"layers": 1, "attention_heads": 4, "ffn_dim": 512}.items()
}
_HUBERT = _LAYERS | {"conv_dim": (64, 64, 64), "conv_stride": (5, 4, 4), "conv_kernel": (10, 4, 4)}
_HEADS = {"num_attention_heads": 4, "attention_head_dim": 32, "num_layers": 2}

ARCHITECTURES: dict[str, Architecture] = {
    "albert": _text("Albert"),
    "mpnet": _text("MPNet"),
    "roformer": _text("RoFormer"),
    "convbert": _text("ConvBert", embedding_size=128),
    "modernbert": _text("ModernBert"),
    "xlnet": _text("XLNet", {"d_model": 128, "n_layer": 1, "n_head": 4, "d_inner": 512}),
    "gpt_neox": _decoder("GPTNeoX"),
    "gptj": _decoder("GPTJ", {"n_embd": 128, "n_layer": 2, "n_head": 4, "rotary_dim": 16}),
    "opt": _decoder("OPT", _WIDTHS, ffn_dim=512, word_embed_proj_dim=128),
    "bloom": _decoder("Bloom", _WIDTHS),
    "falcon": _decoder("Falcon", _WIDTHS),
    "gemma2": _decoder("Gemma2", _GROUPED, sliding_window=64),
    "qwen3": _decoder("Qwen3", _GROUPED),
    "pegasus": _library(
        "PegasusModel", _translation, ((4, 448), (3, 70)), _PEGASUS, use_cache=False
    ),
    "swin": _vision("Swin", embed_dim=32, depths=[2, 1], num_heads=[2, 4]),
    "beit": _vision("Beit", **_LAYERS, use_relative_position_bias=True),
    "clip": _vision("CLIPVision", **_LAYERS, patch_size=8),
    "segformer": _vision(
        "Segformer", num_encoder_blocks=2, depths=[1, 1], hidden_sizes=[32, 64], sr_ratios=[8, 4]
    ),
    "poolformer": _vision("PoolFormer", num_encoder_blocks=2, depths=[1, 1], hidden_sizes=[32, 64]),
    "ast": _library("ASTModel", _spectra, ((4,), (3,)), _LAYERS | {"max_length": 512}),
    "hubert": _library("HubertModel", arrays.waveform, ((4, 48000), (3, 9001)), _HUBERT),
    "efficientnet": _timm("test_efficientnet"),
    "nfnet": _timm("test_nfnet"),
    "byobnet": _timm("test_byobnet"),
    "mambaout": _timm("test_mambaout"),
    "densenet": _timm("DenseNet", block_config=(2, 2), growth_rate=16),
    "mixer": _timm("MlpMixer", num_blocks=2, embed_dim=128, patch_size=8),
    "xcit": _timm("Xcit", embed_dim=64, depth=1, num_heads=4, cls_attn_layers=1, patch_size=8),
    "vae": _diffusers(
        "AutoencoderKL",
        {"sample": (4, 48, 48)},
        "decoder",
        block_out_channels=(32, 64),
        up_block_types=("UpDecoderBlock2D",) * 2,
        down_block_types=("DownEncoderBlock2D",) * 2,
    ),
    "tiny_vae": _diffusers(
        "AutoencoderTiny", {"x": (4, 24, 24)}, "decoder", num_decoder_blocks=(1, 1, 1, 1)
    ),
    "dit": _diffusers(
        "DiTTransformer2DModel",
        {"hidden_states": (4, 64, 64), "timestep": (), "class_labels": ()},
        sample_size=64,
        **_HEADS,
    ),
    "sd3": _diffusers(
        "SD3Transformer2DModel",
        {
            "hidden_states": (16, 64, 64),
            "encoder_hidden_states": (77, 64),
            "pooled_projections": (64,),
            "timestep": (),
        },
        joint_attention_dim=64,
        caption_projection_dim=128,
        pooled_projection_dim=64,
        **_HEADS,
    ),
}
ARCHITECTURES |= {
    f"{name}-{dtype}": replace(ARCHITECTURES[name], dtype=dtype)
    for dtype, names in {
        "float16": ("albert", "efficientnet"),
        "bfloat16": ("qwen3", "dit"),
        "int8": ("roformer", "clip"),
    }.items()
    for name in names
}
