"""Seeded models over [batch, length, 8] that repeat rows at the start and pick some at the end."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tensorcse.cost.roofline import Roofline
from tensorcse.plan.row_costs import RuntimeSetting

WIDTH = 8


@pytest.fixture
def any_saving_pays(monkeypatch):
    """As on a machine where small models are slow."""
    monkeypatch.setattr(RuntimeSetting, "_roofline", Roofline(1e8, 1e8, 1e-9))


def _heads(x):
    return x.reshape(x.shape[0], x.shape[1], 2, WIDTH // 2).transpose(1, 2)


def _attention(x, w, mask=None, causal=False):
    q, k, v = (_heads(x @ each) for each in (w, w.T, w * 2))
    mixed = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal)
    return x + mixed.transpose(1, 2).reshape(x.shape)


def _distances(x):
    position = torch.arange(x.shape[1])
    return -(position[:, None] - position).abs().to(x.dtype)


def _convolved(x, w, taps, **options):
    kernel = torch.stack([w * (tap - 0.5) for tap in range(taps)], -1)
    return F.conv1d(x.transpose(1, 2), kernel, **options).transpose(1, 2)


LAYERS = {
    "linear": lambda x, w: F.linear(x, w, w[0]),
    "block": lambda x, w: x + F.gelu(x @ w) @ w.T,
    "merged": lambda x, w: (x.reshape(-1, WIDTH) @ w).relu().reshape(x.shape),
    "norm": lambda x, w: F.layer_norm(x, (WIDTH,), w[0], w[1]),
    "rms": lambda x, w: x * (x.pow(2).mean(-1, keepdim=True) + 1).rsqrt(),
    "softmax": lambda x, w: (x @ w).softmax(-1),
    "halves": lambda x, w: torch.cat([-x[..., WIDTH // 2 :], x[..., : WIDTH // 2]], -1) @ w,
    "gated": lambda x, w: torch.mul(*(x @ torch.cat([w, w.T], 1)).chunk(2, -1)),
    "length first": lambda x, w: (x.transpose(0, 1) @ w).transpose(0, 1),
    "positions": lambda x, w: x @ w + torch.arange(x.shape[1])[:, None] / 10,
    "attention": _attention,
    "masked": lambda x, w: _attention(x, w, _distances(x)),
    "causal": lambda x, w: _attention(x, w, causal=True),
    "same convolution": lambda x, w: x + _convolved(x, w, 3, padding=1),
    "dilated": lambda x, w: _convolved(x, w, 3, padding=2, dilation=2),
    "valid convolution": lambda x, w: _convolved(x, w, 2),
    "strided": lambda x, w: _convolved(x, w, 3, padding=1, stride=2),
    "shifted": lambda x, w: F.pad(x, (0, 0, 2, 0)) @ w,
    "pooled": lambda x, w: F.max_pool1d(x.transpose(1, 2), 3, 1, 1).transpose(1, 2),
    "doubled": lambda x, w: F.interpolate(x.transpose(1, 2), scale_factor=2.0).transpose(1, 2),
    "running sum": lambda x, w: x.cumsum(1) @ w,
    "centred": lambda x, w: x - x.mean(0, keepdim=True) @ w,
    "ones": lambda x, w: x + torch.ones(x.shape) @ w,
}
STARTS = {
    "plain": lambda x: x,
    "expanded": lambda x: x[:1].expand(x.shape[0], -1, -1),
    "expanded tokens": lambda x: x[:, :1].expand(-1, x.shape[1], -1),
    "repeated": lambda x: x.repeat(3, 1, 1),
    "repeated twice": lambda x: x.repeat(2, 2, 1),
    "interleaved": lambda x: x.repeat_interleave(3, 0),
    "doubled": lambda x: torch.cat([x, x]),
    "stacked": lambda x: torch.stack([x, x], 1).flatten(0, 1),
}


def _last(h):
    """An index for each of the batch, from values that are not differentiated."""
    return (torch.arange(h.shape[0]) * 5 + 1) % h.shape[1]


ENDS = {
    "all": lambda h: h,
    "first": lambda h: h[:, 0],
    "last": lambda h: h[:, -1],
    "third": lambda h: h[:, 2],
    "third last": lambda h: h[:, -3],
    "head": lambda h: h[:, :2],
    "tail": lambda h: h[:, -2:],
    "middle": lambda h: h[:, 2:5],
    "middle from the end": lambda h: h[:, -5:-2],
    "all but the last": lambda h: h[:, :-1].contiguous(),
    "every third": lambda h: h[:, 1::3],
    "half": lambda h: h[:, : h.shape[1] // 2],
    "two": lambda h: h[:, 0] * h[:, 1],
    "both ends": lambda h: h[:, 0] * h[:, -1],
    "one of the batch": lambda h: h[0],
    "columns of the last": lambda h: h[:, -1, :3],
    "listed": lambda h: h[:, torch.tensor([2, 0, 2, -1])],
    "selected": lambda h: h.index_select(1, torch.tensor([1, 0])),
    "each one's own": lambda h: h[torch.arange(h.shape[0]), _last(h)],
    "gathered": lambda h: h.gather(1, _last(h)[:, None, None].expand(-1, 1, WIDTH)),
    "flat": lambda h: h.reshape(-1, WIDTH)[torch.tensor([3, 1])],
}


class RandomRows(nn.Module):
    def __init__(self, seed):
        super().__init__()
        rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.start = rng.choice([*STARTS, *["plain"] * 6])
        self.layers = rng.choices(list(LAYERS), k=rng.randint(2, 4))
        self.end = list(ENDS)[seed % len(ENDS)]
        self.is_used, self.returns_more = rng.random() < 0.5, rng.random() < 0.15
        self.weights = nn.ParameterList(
            torch.randn(WIDTH, WIDTH, generator=generator) / 3 for _ in self.layers
        )

    def extra_repr(self):
        return f"{self.start}, {self.layers}, {self.end}"

    def forward(self, x):
        values = [STARTS[self.start](x)]
        for name, weight in zip(self.layers, self.weights, strict=True):
            values.append(LAYERS[name](values[-1], weight))
        picked = ENDS[self.end](values[-1])
        picked = picked.tanh() if self.is_used else picked
        return (picked, values[-2] * 2) if self.returns_more else (picked,)
