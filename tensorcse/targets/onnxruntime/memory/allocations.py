"""The allocations of one run, traced once and then replayed at any input sizes."""

from collections import defaultdict

from tensorcse.ir.program import Atom
from tensorcse.ir.sample import Sample
from tensorcse.targets.onnxruntime.memory.arena import Block, Trace, after_three_runs


class Allocations:
    """Their order is the same at every shape, and replaying it costs far less than tracing."""

    def __init__(self, trace: Trace, with_pattern: bool) -> None:
        self._trace, self._with_pattern = trace, with_pattern
        by_type: defaultdict[object, list[Block]] = defaultdict(list)
        for block in dict.fromkeys(trace):
            by_type[block.like and (block.like.type.dtype, block.like.type.shape)].append(block)
        self._alike = {blocks[0].like: blocks for blocks in by_type.values() if blocks[0].like}
        self._needs: dict[Sample, int] = {}

    @property
    def tensors(self) -> list[Atom]:
        """One of each type."""
        return list(self._alike)

    def working_memory(self, sample: Sample) -> int:
        if sample not in self._needs:
            for tensor, blocks in self._alike.items():
                nbytes = sample.nbytes(tensor)
                for block in blocks:
                    block.nbytes = nbytes
            arena = after_three_runs(self._trace, with_pattern=self._with_pattern)
            self._needs[sample] = arena.resident()
        return self._needs[sample]
