"""Random PyTorch modules: single operators of every common kind, and layers that combine them."""

import math
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from tensorcse.driver.calibration.random_plans import log_uniform

_FLOPS, _ELEMENTS = 1.5e11, 5e8  # roughly, in a second; they only set the sizes
_ACTIVATIONS = (nn.GELU, nn.GELU, nn.ReLU, nn.SiLU, nn.Tanh, lambda: nn.GELU("tanh"))


class Block(NamedTuple):
    """`shape` gives an input on which the module runs for about that many seconds."""

    module: nn.Module
    shape: Callable[[float], tuple[int, ...]]
    is_layer: bool = False


class _Applying(nn.Module):
    def __init__(self, function: Callable[..., Any], *parts: nn.Module) -> None:
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x: Tensor) -> Any:
        return self.function(x, *self.parts)


def _width(rng: random.Random, low: int, high: int) -> int:
    return 16 * max(1, round(log_uniform(rng, low, high) / 16))


def _rows(rng: random.Random, width: int, each: float) -> Callable[[float], tuple[int, ...]]:
    batch = rng.choice([1, 1, 2, 8])
    return lambda seconds: (batch, max(9, int(seconds / each / batch)), width)


def _pixels(rng: random.Random, channels: int, each: float) -> Callable[[float], tuple[int, ...]]:
    batch = rng.choice([1, 1, 4])
    return lambda seconds: (batch, channels, *[max(9, int((seconds / each / batch) ** 0.5))] * 2)


def _norm(rng: random.Random, width: int) -> nn.Module:
    by_hand = _Applying(lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))
    return rng.choice([nn.LayerNorm(width), nn.LayerNorm(width), by_hand])


def _memory_bound(rng: random.Random) -> Block:
    width = _width(rng, 16, 4096)
    functions: list[Callable[[Tensor], Tensor]] = [
        lambda x: x * x[:, :1] + x,
        lambda x: (x / 3 - x[..., :1]).exp(),
        lambda x: x.softmax(-1),
        lambda x: x.log_softmax(-1),
        lambda x: x.transpose(1, 2).contiguous(),
        lambda x: x.unflatten(-1, (2, -1)).transpose(1, 2).contiguous(),
        lambda x: x * x.cos() + torch.cat([-x[..., 8:], x[..., :8]], -1) * x.sin(),
        lambda x: torch.where(x[:, :1] > 0, x, -1e4),
        lambda x: 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.044 * x.pow(3)))),
        lambda x: x.sum(1) + x.amax(1),
        lambda x: x.sigmoid().to(torch.bfloat16).float(),
        lambda x: functional.embedding((x[..., 0] * 3).long().clamp(0, 8), x[0]),
    ]
    modules = [*map(_Applying, functions), *(_norm(rng, width) for _ in range(3))]
    modules += [activation() for activation in _ACTIVATIONS]
    return Block(rng.choice(modules), _rows(rng, width, width / _ELEMENTS))


def _linear(rng: random.Random) -> Block:
    depth, width = _width(rng, 32, 3072), _width(rng, 32, 8000)
    each = 2 * depth * width / _FLOPS + width / _ELEMENTS
    return Block(nn.Linear(depth, width, rng.random() < 0.5), _rows(rng, depth, each))


def _convolution(rng: random.Random) -> Block:
    size, stride = rng.choice([1, 1, 3, 3, 7]), rng.choice([1, 1, 2])
    depth, width = (
        rng.choice([3, *(_width(rng, 16, 1024 // size) for _ in range(5))]),
        _width(rng, 16, 1024 // size),
    )
    groups = rng.choice([1] * 5 + [depth])
    width = depth if groups > 1 else width
    each = (2 * depth * width * size**2 / groups / _FLOPS + width / _ELEMENTS) / stride**2
    module = nn.Conv2d(
        depth, width, size, stride, size // 2, groups=groups, bias=rng.random() < 0.5
    )
    return Block(module, _pixels(rng, depth, each + depth / _ELEMENTS))


def _feed_forward(rng: random.Random, width: int) -> nn.Module:
    up, down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
    layers = nn.Sequential(_norm(rng, width), up, rng.choice(_ACTIVATIONS)(), down)
    return _Applying(lambda x, layers: x + layers(x), layers)


def _perceptron(rng: random.Random) -> Block:
    width = _width(rng, 64, 1024)
    each = 16 * width**2 / _FLOPS + 8 * width / _ELEMENTS
    return Block(_feed_forward(rng, width), _rows(rng, width, each), True)


def _encoder(rng: random.Random) -> Block:
    heads, head, kind = rng.choice([2, 4, 6, 12]), rng.choice([32, 64]), rng.randrange(4)
    width, batch = heads * head, rng.choice([1, 1, 2, 8])

    def attend(x: Tensor, norm: nn.Module, project: nn.Module, join: nn.Module) -> Any:
        q, k, v = project(norm(x)).unflatten(-1, (3, heads, head)).permute(2, 0, 3, 1, 4)
        if kind == 0:
            mixed = (q @ k.transpose(-1, -2) * 0.1).softmax(-1) @ v
        else:
            mask = x[:, None, None, :, 0] if kind == 1 else None
            mixed = functional.scaled_dot_product_attention(q, k, v, mask, is_causal=kind == 2)
        return x + join(mixed.transpose(1, 2).flatten(2))

    def shape(seconds: float) -> tuple[int, ...]:
        pair, row = 6 * width / _FLOPS, 24 * width**2 / _FLOPS
        return (
            batch,
            max(9, int((math.sqrt(row**2 + 4 * pair * seconds / batch) - row) / 2 / pair)),
            width,
        )

    parts = _norm(rng, width), nn.Linear(width, 3 * width), nn.Linear(width, width)
    return Block(nn.Sequential(_Applying(attend, *parts), _feed_forward(rng, width)), shape, True)


def _convolutional(rng: random.Random) -> Block:
    width = _width(rng, 16, 256)
    layers: list[nn.Module] = []
    for depth, channels, size in ((4 * width, width, 1), (width, width, 3), (width, 4 * width, 1)):
        norm = nn.BatchNorm2d(channels) if rng.random() < 0.8 else nn.GroupNorm(8, channels)
        layers += [nn.Conv2d(depth, channels, size, padding=size // 2, bias=False), norm, nn.ReLU()]
    ends = [nn.Identity(), nn.MaxPool2d(3, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Upsample(None, 2)]
    module = _Applying(
        lambda x, body, end: end(x + body(x)), nn.Sequential(*layers), rng.choice(ends)
    )
    each = 34 * width**2 / _FLOPS + 20 * width / _ELEMENTS
    return Block(module, _pixels(rng, 4 * width, each), True)


def generate(rng: random.Random, index: int) -> Block:
    """The first few already cover every kind, since compiling leaves time for few."""
    recipes = [_encoder, _convolutional, _memory_bound, _linear, _perceptron, _memory_bound]
    recipes += [_convolution, _memory_bound, _linear, _convolution]
    return recipes[index % len(recipes)](rng)
