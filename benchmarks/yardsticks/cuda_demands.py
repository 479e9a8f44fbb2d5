"""What PyTorch's CUDA kernels need of their operands, and their meta functions do not check.

Read from ATen's sources. Operands are given by their place in the operator's schema.
"""

from collections.abc import Iterator, Sequence

import torch

_ALL_ALIGNED = ("_scaled_dot_product", "_scaled_mm", "_grouped_mm", "_int_mm", "_weight_int")
_CONTIGUOUS = {
    "_scaled_dot_product_flash_attention_backward": [5],  # logsumexp
    "_scaled_dot_product_cudnn_attention_backward": [5],
    "native_layer_norm_backward": [3, 4],  # mean, rstd
    "_fused_rms_norm_backward": [3],
    "_weight_int4pack_mm": [0],
}


def is_misaligned(tensor: torch.Tensor) -> bool:
    return tensor.storage_offset() * tensor.element_size() % 16 != 0


def faults(operator: str, args: Sequence) -> Iterator[str]:
    if operator.startswith(_ALL_ALIGNED):
        for place, arg in enumerate(args):
            if torch.is_tensor(arg) and arg.numel() > 1 and is_misaligned(arg):
                yield f"{operator}: argument {place} is misaligned"
    for place in _CONTIGUOUS.get(operator, ()):
        if not args[place].is_contiguous():
            yield f"{operator}: argument {place} has gaps"
    if operator.startswith("_scaled_dot_product_efficient_attention"):
        yield from _efficient_attention(operator, args)
    if operator == "_int_mm" and (args[0].shape[0] <= 16 or any(n % 8 for n in args[1].shape)):
        yield f"{operator}: cuBLAS takes no {tuple(args[0].shape)} by {tuple(args[1].shape)}"


def _efficient_attention(operator: str, args: Sequence) -> Iterator[str]:
    is_backward = operator.endswith("backward")
    for tensor in filter(torch.is_tensor, args[1:5] if is_backward else args[:4]):
        *outer, last = tensor.stride()
        steps = (stride for stride, size in zip(outer, tensor.shape, strict=False) if size > 1)
        if last != 1 or any(step * tensor.element_size() % 16 for step in steps):
            yield f"{operator}: it takes no strides {tensor.stride()}"
    if is_backward and not args[5].transpose(1, 2).is_contiguous():
        yield f"{operator}: the output of the forward pass has gaps"
