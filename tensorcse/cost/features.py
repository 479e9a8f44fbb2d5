"""What the learned cost model sees of a kernel: work, memory traffic, and ratios of the two."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from tensorcse.cost.kernels import Kernel, Tensor
from tensorcse.cost.network import Vector

KINDS = ("product", "convolution", "other")
"""Each has a network of its own, or the erratic many would blur the regular few."""
GROUPS = {"work": slice(0, 8), "memory": slice(8, 16), "ratios": slice(16, 22)}
COUNT = 22

_VECTOR = 16  # elements
_LARGE, _LONG = 128 << 20, 4096  # bytes past every cache; rows past every block size
_CENTRES, _CEILINGS = np.array(
    [
        *[
            (16, 4e9),
            (10, _LARGE / 4),
            (4, 2 * _LONG),
            (4, _LONG),
            (4, _LONG),
            (4, _LONG),
            (2, 64),
            (1, 10),
        ],
        *[(12, _LARGE)] * 3,
        *[(8, _LARGE), (4, _LARGE), (6, _LONG), (4, _LONG), (1, 16)],
        *[(2, 300), (3, 4000), (3, 4000), (3, 400), (1, 100), (1, 100)],
    ]
).T


def kinds(kernels: Sequence[Kernel]) -> list[Vector]:
    """The indices of the kernels of each kind."""
    found = np.array([2 if not k.flops else "conv" in k.words[0].lower() for k in kernels], int)
    return [np.flatnonzero(found == kind) for kind in range(len(KINDS))]


def features(kernels: Sequence[Kernel], words: Mapping[str, int]) -> Vector:
    """The numbers on a logarithmic scale, and then a column for each known word."""
    rows = np.zeros((len(kernels), COUNT + len(words)))
    numbers = np.array([_numbers(kernel) for kernel in kernels], float).reshape(-1, COUNT)
    rows[:, :COUNT] = (np.log(np.minimum(numbers, _CEILINGS) + 1) - _CENTRES) / 3
    for row, kernel in zip(rows, kernels, strict=True):
        for word in kernel.words:
            if word in words:
                row[COUNT + words[word]] = 1
    return rows


def _numbers(kernel: Kernel) -> tuple[float, ...]:
    shape, written = (1, 1, *kernel.result.shape), kernel.result.nbytes
    elements, read = math.prod(shape) or 1, kernel.read
    first, second, *_ = *kernel.operands, Tensor(), Tensor()
    has_weights = "packed" in kernel.words or "one matrix" in kernel.words
    if has_weights:  # all leading axes are rows of one matmul
        shape = (1, math.prod(shape[:-1]), shape[-1])
    is_matmul = kernel.flops and "conv" not in kernel.words[0].lower()
    channels = shape[3] if len(shape) > 4 and not is_matmul else shape[-1]
    return (
        kernel.flops,
        elements,
        kernel.flops / elements,
        shape[-1],
        shape[-2],
        channels,
        math.prod(shape[:-2]),
        10 * (kernel.trips > 1),
        # memory
        read,
        written,
        first.nbytes,
        second.nbytes,
        kernel.workspace,
        0 if kernel.flops else kernel.run,
        first.shape[-1] if first.shape and not is_matmul else 0,
        kernel.resident >> 22,
        # ratios
        kernel.flops / (read + written + 1),
        20 * read / (written + 1),
        20 * written / (read + 1),
        400 * second.nbytes / (first.nbytes + 1),
        100 * (-shape[-1] % _VECTOR) / (shape[-1] + 1),
        100 * (-channels % _VECTOR) / (channels + 1),
    )
