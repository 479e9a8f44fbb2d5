"""Small models around the kernels that only a GPU has, each with a budget that needs pieces.

A real GPU, the simulated one and the CPU all run these. Lengths are odd where a kernel allows it,
so that pieces start at odd addresses.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from models.attention_kernels import attend
from models.language_model import LanguageModel

Built = tuple[nn.Module, tuple[Tensor, ...]]
FLOAT8 = torch.float8_e4m3fn


@dataclass(frozen=True)
class Workload:
    """`build` takes a dtype and a scale for the lengths. In training the model returns a loss."""

    build: Callable[[torch.dtype, int], Built]
    budget: str
    training: bool = False
    dynamic_axis: int | None = None
    backends: tuple[str, ...] = ("tensorcse", "tensorcse_eager")
    tolerance: float = 0.05
    """In bfloat16, as a share of the largest value in a tensor."""
    layer: str | None = None
    """The name of the class that users would wrap in a checkpoint."""

    def compiled(self, model: nn.Module, inputs: tuple, backend: str, **options) -> Callable:
        for each in inputs if self.dynamic_axis is not None else ():
            torch._dynamo.maybe_mark_dynamic(each, self.dynamic_axis)
        return torch.compile(model, backend=backend, options=options or None, fullgraph=True)

    def step(self, model: nn.Module, function: Callable, inputs: tuple) -> list[Tensor]:
        """The output, and in training the gradients."""
        with torch.set_grad_enabled(self.training):
            output = function(*inputs)
        if not self.training:
            return [output]
        output.backward()
        gradients = [weight.grad for weight in model.parameters()]
        model.zero_grad()
        return [output.detach(), *gradients]


class Loss(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(*inputs).float().square().mean()


def _trained(build: Callable[[torch.dtype, int], Built], budget: str, **options) -> Workload:
    def with_loss(dtype: torch.dtype, scale: int) -> Built:
        model, inputs = build(dtype, scale)
        return Loss(model), inputs

    return Workload(with_loss, budget, training=True, **options)


def _mlp(width: int, hidden: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))


class Attention(nn.Module):
    """Much wider inside than outside, so that no budget is met unless the kernel is cut."""

    def __init__(self, kernel: str, key_heads: int) -> None:
        super().__init__()
        self.kernel, self.output = kernel, nn.Linear(8 * 64, 16)
        self.factors = nn.ModuleList(nn.Linear(16, 64 * n) for n in (8, key_heads, key_heads))

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        factors = (each(x).unflatten(-1, (-1, 64)).transpose(1, 2) for each in self.factors)
        mixed = attend(self.kernel, *factors, bias, causal=bias is None)
        return self.output(mixed.transpose(1, 2).flatten(2))


def attention(kernel: str, dtype: torch.dtype, scale: int) -> Built:
    """Flash attention is causal, with shared key heads. The others get a bias."""
    batch, length = 14, 64 * scale + 13
    x = 2 * torch.randn(batch, length, 16, dtype=dtype)
    if kernel == "flash":
        return Attention(kernel, 2).to(dtype), (x,)
    return Attention(kernel, 8).to(dtype), (x, torch.randn(batch, 1, 1, length, dtype=dtype))


class LastToken(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(*inputs)[:, -1].tanh()


def last_query(kernel: str, dtype: torch.dtype, scale: int) -> Built:
    """Attention runs on one query, with that row of its bias, or with no causal mask."""
    model, inputs = attention(kernel, dtype, scale)
    return LastToken(model), inputs


def last_token(dtype: torch.dtype, scale: int) -> Built:
    """Both passes of the second block run on one row of each sequence."""
    blocks = nn.Sequential(_mlp(64, 1024), PlusMean(), nn.LayerNorm(64), _mlp(64, 1024))
    return LastToken(blocks).to(dtype), (torch.randn(16, 128 * scale + 3, 64, dtype=dtype),)


class PlusMean(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x + x.mean(1, keepdim=True)


def one_sequence(dtype: torch.dtype, scale: int) -> Built:
    """Only its heads can be cut, so pieces of a saved output have gaps."""
    return Attention("efficient", 8).to(dtype), (
        2 * torch.randn(1, 256 * scale + 13, 16, dtype=dtype),
    )


class Quantized(nn.Module):
    """Two products of one kind, with weights of random bits."""

    def __init__(self, layer: Callable[[int, int], nn.Module]) -> None:
        super().__init__()
        self.up, self.down = layer(128, 2048), layer(2048, 128)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(functional.silu(self.up(x)))


class Float8(nn.Module):
    def __init__(self, depth: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Buffer(torch.randn(width, depth).to(FLOAT8))
        self.scales = nn.Buffer(torch.rand(1, width) / depth**0.5)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.abs().amax(1, keepdim=True).float() / 256
        factors = (x / rows).to(FLOAT8), self.weight.T
        return torch._scaled_mm(*factors, rows, self.scales, out_dtype=x.dtype)


class Int8(nn.Module):
    def __init__(self, depth: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Buffer(torch.randint(-99, 99, (width, depth), dtype=torch.int8))

    def forward(self, x: Tensor) -> Tensor:
        rows = x.abs().amax(1, keepdim=True) / 99
        product = torch._int_mm((x / rows).round().to(torch.int8), self.weight.T)
        return product.to(x.dtype) * rows / 999


class Int4(nn.Module):
    """Each device packs its weights in another way."""

    def __init__(self, depth: int, width: int) -> None:
        super().__init__()
        tiles = width // 8, depth // 128, 32, 4
        self.tiles = nn.Buffer(torch.randint(-(2**31), 2**31 - 1, tiles, dtype=torch.int32))
        self.pairs = nn.Buffer(torch.randint(256, (width, depth // 2), dtype=torch.uint8))
        self.scales = nn.Buffer(torch.randn(depth // 32, width, 2, dtype=torch.bfloat16) / 50)

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cuda:
            return torch._weight_int4pack_mm(x.bfloat16(), self.tiles, 32, self.scales)
        return torch._weight_int4pack_mm_for_cpu(x.bfloat16(), self.pairs, 32, self.scales)


def quantized(layer: Callable[[int, int], nn.Module], dtype: torch.dtype, scale: int) -> Built:
    return Quantized(layer), (torch.randn(1024 * scale + 3, 128, dtype=dtype),)


class Experts(nn.Module):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.up = nn.Parameter(torch.randn(count, 512, 16) / 4)
        self.down = nn.Parameter(torch.randn(count, 16, 512) / 16)

    def forward(self, x: Tensor, ends: Tensor) -> Tensor:
        hidden = functional.silu(torch._grouped_mm(x, self.up.mT, ends))
        return torch._grouped_mm(hidden, self.down.mT, ends)


def experts(dtype: torch.dtype, scale: int) -> Built:
    """One expert gets no row. Only bfloat16 can be traced."""
    rows = 2048 * scale + 3
    ends = torch.tensor([5, rows // 3, rows // 3, rows], dtype=torch.int32)
    return Experts(len(ends)).bfloat16(), (torch.randn(rows, 16, dtype=torch.bfloat16), ends)


class Normalized(nn.Module):
    def __init__(self, norm: nn.Module) -> None:
        super().__init__()
        self.norm, self.weight = norm, nn.Parameter(torch.randn(norm.normalized_shape))

    def forward(self, x: Tensor) -> Tensor:
        return self.norm((x * self.weight).sin()).tanh().sum(-1)


def normalized(norm: Callable[[int], nn.Module], dtype: torch.dtype, scale: int) -> Built:
    """The batch is too small to cut, so pieces of the statistics have gaps."""
    return Normalized(norm(512)).to(dtype), (torch.randn(2, 1024 * scale + 3, 1, dtype=dtype),)


class Points(nn.Module):
    """Rows of three numbers, one flag and one weight, which generated kernels read in pieces."""

    def __init__(self) -> None:
        super().__init__()
        self.weigh, self.up, self.down = nn.Linear(3, 1), nn.Linear(3, 512), nn.Linear(512, 3)

    def forward(self, points: Tensor, kept: Tensor) -> Tensor:
        weights = self.weigh(points)[1:]
        return self.down(torch.where(kept, self.up(points[:-1] * 2).sin(), weights))


def points(dtype: torch.dtype, scale: int) -> Built:
    rows = 4096 * scale + 3
    return Points().to(dtype), (torch.randn(rows + 1, 3, dtype=dtype), torch.rand(rows, 1) > 0.5)


class Joined(Points):
    """Inductor puts the weights inside their concatenation, after five others."""

    def forward(self, points: Tensor, first: Tensor) -> Tensor:
        weights = self.weigh(points)
        joined = torch.cat([self.weigh(first), weights])
        return self.down(self.up(points).sin() * weights / (joined.T @ joined))


def joined(dtype: torch.dtype, scale: int) -> Built:
    return Joined().to(dtype), tuple(torch.randn(n, 3, dtype=dtype) for n in (4096 * scale, 5))


@torch.library.custom_op("tensorcse_models::double_into", mutates_args=["target"])
def _double_into(source: Tensor, target: Tensor) -> None:
    torch.mul(source, 2, out=target)


def _written(x: Tensor) -> Tensor:
    _double_into(x, y := torch.empty_like(x))
    return y


class _Double(torch.autograd.Function):
    @staticmethod
    def forward(context, kernel, x):
        context.kernel = kernel
        return kernel(x)

    @staticmethod
    def backward(context, gradient):
        return None, context.kernel(gradient)


class OwnKernels(nn.Module):
    """Each layer starts with one."""

    def __init__(self, kernels: list[Callable[[Tensor], Tensor]]) -> None:
        super().__init__()
        self.kernels, self.layers = kernels, nn.ModuleList(_mlp(32, 512) for _ in kernels)

    def forward(self, x: Tensor) -> Tensor:
        for kernel, layer in zip(self.kernels, self.layers, strict=True):
            x = x + layer(_Double.apply(kernel, x))
        return x


class Checkpointed(nn.Module):
    """The widest value of each layer comes from a kernel, so it cannot be cut."""

    def __init__(self, kernel: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.kernel, self.layers = kernel, nn.ModuleList(_mlp(32, 512) for _ in range(4))

    def layer(self, mlp: nn.Sequential, x: Tensor) -> Tensor:
        return x + mlp[2](_Double.apply(self.kernel, mlp[0](x)))

    def forward(self, x: Tensor) -> Tensor:
        for mlp in self.layers:
            x = checkpoint(self.layer, mlp, x, use_reentrant=False)
        return x


def checkpointed_triton(dtype: torch.dtype, scale: int) -> Built:
    from models.triton_kernels import launched

    return Checkpointed(launched).to(dtype), (torch.randn(2048 * scale, 32, dtype=dtype),)


def own_kernels(with_triton: bool, dtype: torch.dtype, scale: int) -> Built:
    kernels = [_written, _written]
    if with_triton:
        from models.triton_kernels import launched, wrapped

        kernels = [launched, wrapped, launched]
    return OwnKernels(kernels).to(dtype), (torch.randn(2048 * scale, 32, dtype=dtype),)


def language_model(dtype: torch.dtype, scale: int) -> Built:
    """Inductor would pad so odd a vocabulary, if timing the whole logits showed a gain."""
    words = 1000 * scale + 1
    return LanguageModel(1, words=words, width=64).to(dtype), (
        torch.randint(words, (8, 32 * scale)),
    )


_FUSED_NORMS = ("tensorcse_eager",)  # Inductor decomposes them

WORKLOADS = {
    "language_model": Workload(language_model, "50%", training=True),
    "flash_training": _trained(partial(attention, "flash"), "50%"),
    "cudnn_training": _trained(partial(attention, "cudnn"), "50%"),
    "efficient_training": _trained(partial(attention, "efficient"), "50%"),
    "odd_offsets": Workload(points, "30%"),
    "odd_offsets_dynamic": Workload(points, "30%", dynamic_axis=0),
    "triton_kernels": _trained(partial(own_kernels, True), "35%"),
    "one_sequence": _trained(one_sequence, "60%"),
    "experts_training": _trained(experts, "40%"),
    "float8": Workload(partial(quantized, Float8), "30%", tolerance=0.15),
    "int4": Workload(partial(quantized, Int4), "30%"),
    "int8": Workload(partial(quantized, Int8), "30%", tolerance=0.15),
    "rms_norm": _trained(partial(normalized, nn.RMSNorm), "30%", backends=_FUSED_NORMS),
    "layer_norm": _trained(partial(normalized, nn.LayerNorm), "30%", backends=_FUSED_NORMS),
    "flash": Workload(partial(attention, "flash"), "30%"),
    "cudnn": Workload(partial(attention, "cudnn"), "30%"),
    "efficient": Workload(partial(attention, "efficient"), "30%"),
    "concatenated": Workload(joined, "30%"),
    "flash_dynamic": _trained(partial(attention, "flash"), "50%", dynamic_axis=0),
    "efficient_dynamic": _trained(partial(attention, "efficient"), "50%", dynamic_axis=0),
    "checkpointed_triton": _trained(checkpointed_triton, "120MiB"),
    "experts": Workload(experts, "30%"),
    "last_query_flash": Workload(partial(last_query, "flash"), "30%"),
    "last_query_cudnn": Workload(partial(last_query, "cudnn"), "30%"),
    "last_token": _trained(last_token, "50%"),
    "mutating_operator": _trained(partial(own_kernels, False), "35%"),
}
"""The most telling come first."""
CASES = [f"{name}:{backend}" for name, each in WORKLOADS.items() for backend in each.backends]
