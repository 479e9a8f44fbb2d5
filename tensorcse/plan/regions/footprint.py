"""What running a region in pieces does to the live bytes."""

from dataclasses import dataclass

import numpy as np

from tensorcse.ir.program import Binding
from tensorcse.ir.regions import CHUNKED
from tensorcse.plan.problem import Step
from tensorcse.plan.regions.candidate import Candidate
from tensorcse.plan.runtime import Holding, Usage
from tensorcse.plan.state import Bytes, State, coverage


@dataclass
class Footprint:
    """Over the slots from the region's first member to its last, where it runs.

    Attributes:
        live: The new bytes at each slot, without the region's own needs at the last.
        inner: The peak of its members' buffers and of its slices, if it were one piece.
        fixed: What it needs besides, however small the pieces are.
        joining: What it needs while the pieces are joined.
    """

    live: Bytes
    held: Bytes
    inner: float
    fixed: float
    joining: float

    def peak(self, share: float) -> float:
        return float(self.live[-1]) + max(self.fixed + self.inner * share, self.joining)


def footprint(state: State, region: Candidate) -> Footprint:
    """Its values leave the slots before it, and its inputs stay until it has run."""
    problem, first, last = state.problem, region.slots[0], region.slots[-1]
    nbytes, copies, count = problem.sample.nbytes, problem.runtime.copies_pieces, last - first + 1
    made = {var for binding in (*region.members, *region.tail) for var in binding.defines()}
    own = [buffer for buffer in state.buffers_of(made) if buffer.value in made]
    gone = [(buffer.start, min(state.ends[buffer], last), buffer.nbytes) for buffer in own]
    read = [*(a for a, _ in region.inputs), *(a for b in region.tail for a in b.uses())]
    extended = [
        (state.ends[buffer] + 1, last, buffer.nbytes)
        for buffer in state.buffers_of(read)
        if state.ends[buffer] < last and buffer.value not in made
    ]
    changes = [*extended, *((start, end, -size) for start, end, size in gone)]
    live = state.live[first : last + 1] + coverage(changes, first, count)
    after = [(start - (size > 0), end - 1, size) for start, end, size in changes]
    held = state.held[first : last + 1] + coverage(after, first, count)

    offsets = np.array(region.slots) - first
    scratch = list(map(state.scratch, region.slots, region.members, strict=True))
    through, waiting = live[-1] - scratch[-1], {None, *region.tail}
    live[offsets] = 0
    live[[i for i, binding in enumerate(state.slots[first:last]) if binding in waiting]] = 0
    live[-1] = through

    pieces = [span for buffer, span in zip(own, gone, strict=True) if buffer.value in region.cuts]
    inner = float((coverage(pieces, first, count)[offsets] + scratch).max())
    inner += copies * sum(nbytes(atom) for atom, cut in region.inputs if cut is not None)
    # A fused value at the region's edge has to be written out after all.
    inner += sum(nbytes(var) for var, _ in region.outputs if state.holding(var) is Holding.FUSED)
    fixed = sum(nbytes(atom) for atom, _ in region.inputs if state.holding(atom) is Holding.FUSED)
    fixed += 2 * sum(nbytes(var) for var, cut in region.outputs if cut is None)
    stored = sum(nbytes(var) for var, cut in region.outputs if cut is not None)
    stored = 0 if _overwrites_an_input(state, region) else stored
    return Footprint(live, held, inner, fixed + stored, fixed + stored * (1 + copies))


def _overwrites_an_input(state: State, region: Candidate) -> bool:
    spare = () if state.problem.is_training else state.problem.runtime.overwritable(region)
    buffers = state.buffers_of(atom for atom in spare if state.holding(atom) is Holding.OWN)
    return any(state.ends[buffer] <= region.slots[-1] for buffer in buffers)


def chunked(state: State, region: Candidate) -> State:
    """With the region as one step. It may change `state`, and return that."""
    found, results = footprint(state, region), [var for var, _ in region.outputs]
    binding = Binding(CHUNKED, tuple(dict.fromkeys(a for a, _ in region.inputs)), [*results])
    own = found.peak(region.tiling.share) - found.live[-1]
    usage = Usage(workspace=int(own) - sum(map(state.problem.sample.nbytes, results)))
    first, last = region.slots[0], region.slots[-1]
    step = Step(binding, state.steps[state.binding(last)].label, usage, region=region)
    if all(state.place[var] == last and state.holding(var) is Holding.OWN for var in results):
        # No buffer starts elsewhere than it did, so the rest of the program is not counted again.
        state.live[first : last + 1], state.held[first : last + 1] = found.live, found.held
        state.live[last] = found.peak(region.tiling.share)
        state.collapse(region.slots, step)
        return state
    slots, moved = state.slots.copy(), {*region.members, *region.tail}
    order = [*(b for b in slots[first : last + 1] if b and b not in moved), binding, *region.tail]
    slots[first : last + 1] = [*[None] * (last + 1 - first - len(order)), *order]
    return state.with_slots(slots, state.results, {**state.steps, binding: step})
