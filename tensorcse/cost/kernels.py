"""One run of one kernel, as a cost model sees it."""

import math
from typing import NamedTuple

LOOKUP = "lookup"
"""The word for an operator that reads no more of an operand than it writes."""


class Tensor(NamedTuple):
    """`axis` is the one that a region cuts, if any."""

    shape: tuple[int, ...] = ()
    nbytes: float = 0
    axis: int | None = None

    def piece(self, share: float) -> Tensor:
        if (axis := self.axis) is None:
            return self
        rows = max(1, round(self.shape[axis] * share))
        return Tensor((*self.shape[:axis], rows, *self.shape[axis + 1 :]), self.nbytes * share)


class Kernel(NamedTuple):
    """Attributes:

    words: Its main operator, what sets this call apart, and the operators fused into it.
    operands: What it reads from memory, the largest first.
    resident: The bytes of all weights and inputs of the program, which compete for the cache.
    trips: How many times in a row it runs, on one piece each.
    """

    words: tuple[str, ...]
    flops: float = 0
    result: Tensor = Tensor()
    operands: tuple[Tensor, ...] = ()
    workspace: float = 0
    resident: int = 0
    trips: int = 1

    def piece(self, share: float, trips: int) -> Kernel:
        operands = tuple(operand.piece(share) for operand in self.operands)
        flops, workspace = self.flops * share, self.workspace * share
        result = self.result.piece(share)
        return Kernel(self.words, flops, result, operands, workspace, self.resident, trips)

    @property
    def read(self) -> float:
        return sum(operand.nbytes for operand in self.operands)

    @property
    def run(self) -> int:
        """The elements at the end of the result over which each operand is dense or constant."""
        shape = self.result.shape[::-1]
        runs = [math.prod(shape)]
        for operand in self.operands:
            pairs = list(zip((*operand.shape[::-1], *[1] * len(shape)), shape, strict=False))
            dense = next((i for i, (a, b) in enumerate(pairs) if a != b), len(pairs))
            constant = next((i for i, (a, _) in enumerate(pairs) if a != 1), len(pairs))
            part = min(pairs[dense]) if dense < len(pairs) else 1
            runs.append(max(math.prod(shape[:dense]) * part, math.prod(shape[:constant])))
        return min(runs)


Runs = list[tuple[Kernel, float]]
"""The kernels of a program, each with how often it runs."""
