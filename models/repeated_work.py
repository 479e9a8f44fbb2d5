"""PyTorch code that repeats work in the ways people write it.

Each `Shared...` class overrides only `forward`, so a seed gives it the same weights as its parent.
"""

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.func import grad, grad_and_value, vmap
from torch.nn import functional

from models.arrays import Feeds, normal
from models.sizes import by_size
from models.torch_workload import TorchWorkload

WIDTH = 256
NODE_FEATURES = 16
VISCOSITY = 0.01


class Task(nn.Module):
    def __init__(self, trunk: nn.Module, outputs: int) -> None:
        super().__init__()
        self.trunk = trunk
        self.head = nn.Linear(WIDTH, outputs)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.head(self.trunk(x))
        return output


class MultiTask(nn.Module):
    """Three task models that were given the same trunk."""

    def __init__(self) -> None:
        super().__init__()
        self.trunk = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH),
            nn.GELU(),
            nn.Linear(4 * WIDTH, WIDTH),
            nn.LayerNorm(WIDTH),
        )
        self.policy = Task(self.trunk, 18)
        self.value = Task(self.trunk, 1)
        self.reward = Task(self.trunk, 3)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return self.policy(x), self.value(x), self.reward(x)


class SharedMultiTask(MultiTask):
    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        features = self.trunk(x)
        return self.policy.head(features), self.value.head(features), self.reward.head(features)


def normalize(adjacency: Tensor) -> Tensor:
    """D^-1/2 (A + I) D^-1/2."""
    looped = adjacency + torch.eye(adjacency.shape[0], device=adjacency.device)
    scale = looped.sum(dim=1).rsqrt()
    return scale[:, None] * looped * scale[None, :]


class Gcn(nn.Module):
    """Every graph convolution normalizes the adjacency matrix that it is given."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(NODE_FEATURES, NODE_FEATURES) for _ in range(4))

    def forward(self, x: Tensor, adjacency: Tensor) -> Tensor:
        for layer in self.layers:
            x = torch.relu(normalize(adjacency) @ layer(x))
        return x


class SharedGcn(Gcn):
    def forward(self, x: Tensor, adjacency: Tensor) -> Tensor:
        normalized = normalize(adjacency)
        for layer in self.layers:
            x = torch.relu(normalized @ layer(x))
        return x


class Burgers(nn.Module):
    """The residual of Burgers' equation; each derivative evaluates the network again."""

    def __init__(self) -> None:
        super().__init__()
        hidden = [part for inputs in (2, 128, 128) for part in (nn.Linear(inputs, 128), nn.Tanh())]
        self.net = nn.Sequential(*hidden, nn.Linear(128, 1))

    def u(self, x: Tensor, t: Tensor) -> Tensor:
        output: Tensor = self.net(torch.stack([x, t]))
        return output.squeeze(-1)

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        u = vmap(self.u)(x, t)
        u_t = vmap(grad(self.u, argnums=1))(x, t)
        u_x = vmap(grad(self.u))(x, t)
        u_xx = vmap(grad(grad(self.u)))(x, t)
        residual: Tensor = u_t + u * u_x - VISCOSITY * u_xx
        return residual


class SharedBurgers(Burgers):
    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        def first_order(x: Tensor, t: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
            (u_x, u_t), u = grad_and_value(self.u, argnums=(0, 1))(x, t)
            return u_x, (u, u_t, u_x)

        u_xx, (u, u_t, u_x) = vmap(grad(first_order, has_aux=True))(x, t)
        residual: Tensor = u_t + u * u_x - VISCOSITY * u_xx
        return residual


class Decoder(nn.Module):
    """Six unrolled steps, each of which projects the encoder's memory to keys and values."""

    steps = 6

    def __init__(self) -> None:
        super().__init__()
        self.query = nn.Linear(WIDTH, WIDTH)
        self.key = nn.Linear(WIDTH, WIDTH)
        self.value = nn.Linear(WIDTH, WIDTH)
        self.update = nn.Linear(2 * WIDTH, WIDTH)

    def step(self, state: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        scores = self.query(state) @ keys.transpose(1, 2) / WIDTH**0.5
        context = scores.softmax(dim=-1) @ values
        return torch.tanh(self.update(torch.cat([state, context], dim=-1)))

    def forward(self, state: Tensor, memory: Tensor) -> Tensor:
        for _ in range(self.steps):
            state = self.step(state, self.key(memory), self.value(memory))
        return state


class SharedDecoder(Decoder):
    def forward(self, state: Tensor, memory: Tensor) -> Tensor:
        keys, values = self.key(memory), self.value(memory)
        for _ in range(self.steps):
            state = self.step(state, keys, values)
        return state


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """Symmetric int8 values, and one scale per row."""
    scale = x.abs().amax(dim=-1, keepdim=True).clamp(min=1e-8) / 127
    return (x / scale).round().to(torch.int8), scale


class QuantizedLinear(nn.Module):
    """Holds int8 weights, and quantizes its input on every call."""

    weight: Tensor
    weight_scale: Tensor

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        weight, scale = quantize(torch.randn(outputs, inputs) / inputs**0.5)
        self.register_buffer("weight", weight)
        self.register_buffer("weight_scale", scale.flatten())

    def project(self, values: Tensor, scale: Tensor) -> Tensor:
        # In float, which is exact at this width and runs on every device.
        return functional.linear(values.float(), self.weight.float()) * scale * self.weight_scale

    def forward(self, x: Tensor) -> Tensor:
        return self.project(*quantize(x))


class QuantizedQkv(nn.Module):
    """The three projections of multi-query attention."""

    def __init__(self) -> None:
        super().__init__()
        self.query = QuantizedLinear(WIDTH, WIDTH)
        self.key = QuantizedLinear(WIDTH, WIDTH // 4)
        self.value = QuantizedLinear(WIDTH, WIDTH // 4)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return self.query(x), self.key(x), self.value(x)


class SharedQuantizedQkv(QuantizedQkv):
    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        values, scale = quantize(x)
        return tuple(layer.project(values, scale) for layer in (self.query, self.key, self.value))


def _features(rng: Generator, *leading: int) -> Feeds:
    return {"x": normal(rng, *leading, WIDTH)}


def _graph(rng: Generator, nodes: int) -> Feeds:
    edges = np.triu(rng.random((nodes, nodes)) < 8 / nodes, k=1)
    adjacency = (edges | edges.T).astype(np.float32)
    return {"x": normal(rng, nodes, NODE_FEATURES), "adjacency": adjacency}


def _points(rng: Generator, count: int) -> Feeds:
    return {"x": 2 * rng.random(count, np.float32) - 1, "t": rng.random(count, np.float32)}


def _state_and_memory(rng: Generator, batch: int, length: int) -> Feeds:
    return {"state": normal(rng, batch, 1, WIDTH), "memory": normal(rng, batch, length, WIDTH)}


REPEATED_WORK: dict[str, TorchWorkload] = {
    "shared_trunk": TorchWorkload(
        MultiTask, _features, by_size((1,), (37,), (2048,)), SharedMultiTask
    ),
    "gcn": TorchWorkload(Gcn, _graph, by_size((16,), (37,), (2048,)), SharedGcn),
    "pinn": TorchWorkload(Burgers, _points, by_size((16,), (37,), (8192,)), SharedBurgers),
    "cross_attention": TorchWorkload(
        Decoder, _state_and_memory, by_size((1, 16), (3, 37), (8, 512)), SharedDecoder
    ),
    "quantized_qkv": TorchWorkload(
        QuantizedQkv, _features, by_size((1, 16), (3, 37), (16, 1024)), SharedQuantizedQkv
    ),
}
