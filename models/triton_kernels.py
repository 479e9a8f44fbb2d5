"""A user's own Triton kernel, called directly and as a `triton_op`. Importing it needs triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


@triton.jit
def _double(source, target, count, block: tl.constexpr):
    places = tl.program_id(0) * block + tl.arange(0, block)
    inside = places < count
    tl.store(target + places, 2 * tl.load(source + places, inside), inside)


def launched(x: Tensor) -> Tensor:
    x = x.contiguous()
    y = torch.empty_like(x)
    _double[(triton.cdiv(x.numel(), _BLOCK),)](x, y, x.numel(), block=_BLOCK)
    return y


@torch.library.triton_op("tensorcse_models::doubled", mutates_args=())
def wrapped(x: Tensor) -> Tensor:
    x = x.contiguous()
    y = torch.empty_like(x)
    kernel = torch.library.wrap_triton(_double)
    kernel[(triton.cdiv(x.numel(), _BLOCK),)](x, y, x.numel(), block=_BLOCK)
    return y
