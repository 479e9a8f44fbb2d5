"""The runtime's allocation plan: which values share a buffer, and when each buffer is freed."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

from tensorcse.ir.program import Atom, Binding, Function, Var
from tensorcse.ir.regions import Region
from tensorcse.ir.sample import Sample
from tensorcse.plan.runtime import Holding, Usage
from tensorcse.targets.onnxruntime.memory.arena import Block
from tensorcse.targets.onnxruntime.memory.kernels import temporaries

Look = Callable[[Atom], Hashable]
"""Equal for two values whose shapes the runtime sees are equal; None where it cannot tell."""

_TRACED_TRIPS = 3
"""Later trips of a loop find the chunks that these left, and add only their pieces."""
_PLAIN = Usage()


@dataclass(eq=False, slots=True)
class _Buffer:
    block: Block
    look: Hashable
    last_step: int


@dataclass
class Tracer:
    """Attributes:

    plain_trace: The allocations of a subgraph, which has not been planned.
    in_sequences: Whether a loop lists its pieces, or else appends each to a copy of the others.
    """

    usages: Mapping[Binding, Usage]
    sample: Sample
    look: Look
    plain_trace: Callable[[Function], list[Block]]
    in_sequences: bool

    def trace(self, bindings: Sequence[Binding], results: Sequence[Atom]) -> list[Block]:
        return self._trace(bindings, results, None)

    def _trace(
        self, bindings: Sequence[Binding], results: Sequence[Atom], region: Region | None
    ) -> list[Block]:
        share = 1.0 if region is None else region.tiling.share
        born, dying = self._assign(bindings, results, region)
        trace: list[Block] = []
        for step, binding in enumerate(bindings):
            if isinstance(binding, Region):
                trace += self._loop(binding, born[step])
            else:
                for body in binding.bodies:
                    trace += self.plain_trace(body.function)
                trace += self._kernel(binding, born[step], share)
            trace += dying[step]
        return trace + dying[len(bindings)]

    def _kernel(self, binding: Binding, results: list[Block], share: float) -> list[Block]:
        workspace = int(self.usages.get(binding, _PLAIN).workspace * share)
        if not workspace:
            return results
        tensors = temporaries(binding, workspace, self.sample)
        whole = sum(map(self.sample.nbytes, tensors))
        scratch = [Block(workspace * self.sample.nbytes(t) // whole, like=t) for t in tensors]
        if binding.op == "Where":
            return [*scratch, *results, *scratch]
        return [*results, *scratch, *scratch]

    def _last_reads(self, bindings: Sequence[Binding], results: Sequence[Atom]) -> dict[Atom, int]:
        last = dict.fromkeys(results, len(bindings))
        for step in reversed(range(len(bindings))):
            binding, read = bindings[step], step
            if self.usages.get(binding, _PLAIN).holding is Holding.FUSED:
                read = max((last.get(result, step) for result in binding.defines()), default=step)
            for atom in binding.uses():
                if last.get(atom, -1) < read:
                    last[atom] = read
        return last

    def _assign(
        self, bindings: Sequence[Binding], results: Sequence[Atom], region: Region | None
    ) -> tuple[Mapping[int, list[Block]], Mapping[int, list[Block]]]:
        """The blocks that each step allocates, and those that it frees."""
        last, outputs = self._last_reads(bindings, results), set(results)
        share = 1.0 if region is None else region.tiling.share
        buffer_of: dict[Atom | None, _Buffer] = {}
        born: defaultdict[int, list[Block]] = defaultdict(list)
        ending: defaultdict[int, list[_Buffer]] = defaultdict(list)
        idle: defaultdict[Hashable, list[_Buffer]] = defaultdict(list)
        buffers: list[_Buffer] = []
        for step, binding in enumerate(bindings):
            holding, base, _ = self.usages.get(binding, _PLAIN)
            is_stored = holding in (Holding.OWN, Holding.VIEW)
            for result in binding.defines():
                if not is_stored and not (region and result in outputs):
                    continue
                look = None if region else self.look(result)
                operand = None if base is None else binding.operands[base]
                buffer = buffer_of.get(operand)
                if result in outputs:
                    buffer = look = None
                elif holding is Holding.VIEW:
                    if buffer is None:
                        continue
                elif not (buffer and buffer.last_step == step and self._fits(binding, region)):
                    buffer = idle[look].pop() if look is not None and idle[look] else None
                if buffer is None:
                    nbytes = int(self.sample.nbytes(result) * (share if result.cut else 1))
                    block = Block(nbytes, region is None and result not in outputs, result)
                    buffers.append(buffer := _Buffer(block, look, -1))
                    born[step].append(block)
                buffer_of[result] = buffer
                if buffer.last_step < (end := last.get(result, step)):
                    buffer.last_step = end
                    ending[end].append(buffer)
            for buffer in ending.pop(step, ()):
                if buffer.last_step == step and buffer.look is not None:
                    idle[buffer.look].append(buffer)
        dying: defaultdict[int, list[Block]] = defaultdict(list)
        for buffer in buffers:
            dying[buffer.last_step].append(buffer.block)
        return born, dying

    def _fits(self, binding: Binding, region: Region | None) -> bool:
        """Whether the runtime sees that the result can take its base's place."""
        if region is not None or binding.op == "Add":  # a blocked sum needs no annotation
            return True
        look = self.look(binding.defines()[0])
        return look is not None and look == self.look(next(binding.uses()))

    def _loop(self, region: Region, joined: list[Block]) -> list[Block]:
        """Each trip slices the inputs, runs the body, and adds a copy of each piece to a list."""
        tiling, count = region.tiling, len(region.results)
        body = self._trace(_with_slices(region.body), region.body.results, region)
        computing, computed = body[:-count], body[-count:]
        trace: list[Block] = []
        kept: list[list[Block]] = [[] for _ in region.results]
        for trip in range(1, tiling.trips + 1):
            new, freed = [], []
            for blocks, (var, cut) in zip(kept, region.outputs, strict=True):
                whole = self.sample.nbytes(var)
                piece = whole * tiling.piece // tiling.length
                if cut is None or not self.in_sequences:  # it replaces what was there
                    piece = whole if cut is None else min(whole, trip * piece)
                    freed += blocks
                    blocks.clear()
                blocks.append(block := Block(piece))
                new.append(block)
            is_traced = trip <= _TRACED_TRIPS or (trip == tiling.trips and not self.in_sequences)
            trace += [*computing, *new, *computed, *freed] if is_traced else [*new, *freed]
        return [*trace, *joined, *(block for blocks in kept for block in blocks)]


def _with_slices(body: Function) -> list[Binding]:
    """With a stand-in that makes each cut input just before its first reader."""
    waiting = {param for param in body.params if param.cut}
    bindings = []
    for member in body.bindings:
        for atom in member.uses():
            if isinstance(atom, Var) and atom in waiting:
                waiting.remove(atom)
                bindings.append(Binding("Slice", (), [atom]))
        bindings.append(member)
    return bindings
