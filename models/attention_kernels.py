"""Calls one of CUDA's attention kernels by name, on any device that has it."""

import torch
from torch import Tensor
from torch.nn import functional

aten = torch.ops.aten


def attend(kernel, query, key, value, mask=None, dropout=0.0, causal=False, scale=None) -> Tensor:
    """`kernel` is "flash", "cudnn" or "efficient", which also stands in for flash with a mask."""
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -torch.inf).to(query.dtype)
    factors = query, key, value
    saves = torch.is_grad_enabled() and any(each.requires_grad for each in factors)
    if kernel == "cudnn":
        call, options = aten._scaled_dot_product_cudnn_attention, (mask, saves)
    elif kernel == "flash" and mask is None:
        call, options = aten._scaled_dot_product_flash_attention, ()
    else:
        if (sharing := query.shape[1] // key.shape[1]) > 1:
            factors = query, *(each.repeat_interleave(sharing, 1) for each in (key, value))
        if mask is not None:
            length = key.shape[2]
            if length % 8:  # its rows have to start at aligned addresses
                mask = functional.pad(mask, (0, 8 - length % 8))[..., :length]
            mask = mask.expand(*query.shape[:3], length)
        call, options = aten._scaled_dot_product_efficient_attention, (mask, saves)
    return call(*factors, *options, dropout, causal, scale=scale)[0]
