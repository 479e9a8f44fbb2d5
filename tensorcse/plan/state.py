"""A program in some order, with the bytes that are live at each step.

Memory belongs to buffers: views and fused values have none, and keep those of others alive.
Chunking a region changes only the steps that it spans, so it costs no pass over the rest.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tensorcse.ir.axes import Region
from tensorcse.ir.program import Atom, Binding, Function, Var
from tensorcse.plan.problem import Problem, Step
from tensorcse.plan.runtime import Holding, Planned, Usage

if TYPE_CHECKING:
    from tensorcse.plan.moves import Move

Bytes = NDArray[np.float64]


@dataclass(eq=False, slots=True)
class Buffer:
    value: Var
    nbytes: int
    start: int


@dataclass
class Footprint:
    """What chunking a region does to the slots from `first` to that of its output.

    Attributes:
        live: The new bytes at each slot, without the region's own needs at the last.
        inner: The peak of its members' buffers and of its slices, if it were one piece.
        fixed: What it needs besides, however small the pieces are.
        joining: What it needs while the pieces are joined.
    """

    first: int
    live: Bytes
    held: Bytes
    inner: float
    fixed: float
    joining: float

    def peak(self, share: float) -> float:
        return float(self.live[-1]) + max(self.fixed + self.inner * share, self.joining)


class State:
    """Slots keep their numbers when a region takes the place of its last member.

    Attributes:
        live: The bytes in use while each slot runs; zero for an empty slot.
        held: The bytes that stay after it.
    """

    def __init__(
        self,
        problem: Problem,
        bindings: Sequence[Binding | None],
        results: Sequence[Atom],
        steps: dict[Binding, Step],
    ) -> None:
        self.problem, self.results, self.steps = problem, list(results), steps
        self.slots: list[Binding | None] = list(bindings)
        self.moves: tuple[Move, ...] = ()
        self.extra_seconds, self.reserved = 0.0, 0
        self.originals: dict[Atom, Var] = {}
        self.place: dict[Atom, int] = {}
        self.users: dict[Atom, list[int]] = defaultdict(list)
        self.buffers: dict[Atom, tuple[Buffer, ...]] = {}
        self.ends: dict[Buffer, int] = {}
        self._trace(bindings)
        self.blockers = np.cumsum([b is not None and steps[b].blocks for b in bindings])
        spans = [(buffer.start, end, buffer.nbytes) for buffer, end in self.ends.items()]
        self.live = coverage(spans, 0, len(bindings))
        self.held = coverage([(a, b - 1, n) for a, b, n in spans], 0, len(bindings))
        for slot, binding in enumerate(bindings):
            self.live[slot] += self.scratch(slot, binding) if binding else 0

    @classmethod
    def initial(cls, problem: Problem) -> State:
        return cls(problem, problem.function.bindings, problem.function.results, problem.steps)

    def _trace(self, bindings: Sequence[Binding | None]) -> None:
        nbytes = self.problem.sample.nbytes
        for slot, binding in enumerate(bindings):
            if binding is None:
                continue
            usage = self.steps[binding].usage
            read = self.buffers_of(binding.uses())
            self.ends.update(dict.fromkeys(read, slot))
            for atom in binding.uses():
                self.users[atom].append(slot)
            if usage.holding is Holding.VIEW:
                read = self.buffers_of([binding.operands[usage.base or 0]])
            for result in binding.defines():
                self.place[result] = slot
                if usage.holding is Holding.OWN:
                    self.buffers[result] = (buffer := Buffer(result, nbytes(result), slot),)
                    self.ends[buffer] = slot
                elif usage.holding is not Holding.RESIDENT:
                    self.buffers[result] = read
        for atom in self.results:
            self.users[atom].append(len(bindings))
        self.ends.update(dict.fromkeys(self.buffers_of(self.results), len(bindings)))

    def scratch(self, slot: int, binding: Binding) -> int:
        """A kernel's workspace, less what it saves by overwriting an operand."""
        usage = self.steps[binding].usage
        if usage.holding is Holding.OWN and usage.base is not None:
            nbytes = sum(map(self.problem.sample.nbytes, binding.defines()))
            for buffer in self.buffers_of([binding.operands[usage.base]]):
                if self.ends[buffer] == slot and buffer.nbytes == nbytes:
                    return usage.workspace - nbytes
        return usage.workspace

    def buffers_of(self, atoms: Iterable[Atom | None]) -> tuple[Buffer, ...]:
        found = (b for atom in atoms if atom is not None for b in self.buffers.get(atom, ()))
        return tuple(dict.fromkeys(found))

    def binding(self, slot: int) -> Binding:
        binding = self.slots[slot]
        assert binding is not None
        return binding

    def producer(self, atom: Atom) -> Binding | None:
        return self.slots[self.place[atom]] if atom in self.place else None

    def holding(self, atom: Atom) -> Holding:
        producer = self.producer(atom)
        return Holding.RESIDENT if producer is None else self.steps[producer].usage.holding

    @property
    def peak(self) -> int:
        return int(self.live.max(initial=0))

    @property
    def seconds(self) -> float:
        return self.problem.timing.unplanned + self.extra_seconds

    def alive_at(self, slot: int) -> list[Buffer]:
        """The largest first."""
        alive = (buffer for buffer, end in self.ends.items() if buffer.start <= slot <= end)
        return sorted(alive, key=lambda buffer: -buffer.nbytes)

    def footprint(self, region: Region) -> Footprint:
        nbytes, copies = self.problem.sample.nbytes, self.problem.runtime.copies_pieces
        slots = [self.place[member.defines()[0]] for member in region.members]
        first, last = slots[0], slots[-1]
        count = last - first + 1
        inside = [b for b in self.buffers_of(region.cuts) if b.value in region.cuts]
        spans = [(b.start, min(self.ends[b], last), b.nbytes) for b in inside]
        interior = coverage(spans, first, count)
        inputs = region.inputs()
        extended = [
            (self.ends[buffer], last, buffer.nbytes)
            for buffer in self.buffers_of(atom for atom, _ in inputs)
            if self.ends[buffer] < last
        ]
        live = self.live[first : last + 1] - interior
        live += coverage([(a + 1, b, n) for a, b, n in extended], first, count)
        held = self.held[first : last + 1] - coverage(
            [(a, b - 1, n) for a, b, n in spans], first, count
        )
        held += coverage([(a, b - 1, n) for a, b, n in extended], first, count)
        offsets = np.array(slots) - first
        scratch = np.array([self.scratch(s, m) for s, m in zip(slots, region.members, strict=True)])
        through = live[-1] - scratch[-1]
        live[offsets] = 0
        live[[i for i, slot in enumerate(self.slots[first:last]) if slot is None]] = 0
        live[-1] = through
        inner = float((interior[offsets] + scratch).max())
        inner += copies * sum(nbytes(atom) for atom, cut in inputs if cut is not None)
        # A fused value that a region reads has to be written out after all.
        unfused = sum(nbytes(atom) for atom, _ in inputs if self.holding(atom) is Holding.FUSED)
        spare = (
            self.buffers.get(atom, ())
            for atom in self.problem.runtime.overwritable(region)
            if self.holding(atom) is Holding.OWN
        )
        in_place = any(self.ends[buffer] <= last for buffers in spare for buffer in buffers)
        output = 0 if in_place else nbytes(region.output)
        return Footprint(
            first, live, held, inner, output + unfused, output * (1 + copies) + unfused
        )

    def chunk(self, region: Region, footprint: Footprint) -> None:
        first, last = footprint.first, self.place[region.output]
        self.live[first : last + 1], self.held[first : last + 1] = footprint.live, footprint.held
        self.live[last] = footprint.peak(region.share)
        gone = {self.place[member.defines()[0]] for member in region.members}
        for slot in gone:
            self.slots[slot] = None
        self.slots[last] = binding = region.as_binding()
        self.steps[binding] = Step(binding, self.steps[region.members[-1]].label, Usage())
        for buffer in self.buffers_of(region.cuts):
            if buffer.value in region.cuts and buffer.value is not region.output:
                del self.ends[buffer]
        for atom in binding.uses():
            self.users[atom] = [slot for slot in self.users[atom] if slot not in gone] + [last]
        for buffer in self.buffers_of(binding.uses()):
            self.ends[buffer] = max(self.ends[buffer], last)

    def copy(self) -> State:
        twin = copy.copy(self)
        for name in ("slots", "steps", "users", "ends", "live", "held"):
            setattr(twin, name, copy.copy(getattr(self, name)))
        return twin

    def planned(self) -> Planned:
        bindings = [binding for binding in self.slots if binding is not None]
        function = Function(self.problem.function.params, bindings, self.results)
        recomputed = {b for b in self.steps if any(v in self.originals for v in b.defines())}
        usages = {binding: step.usage for binding, step in self.steps.items()}
        reordered = any(move.reorders for move in self.moves)
        return Planned(function, usages, recomputed, self.originals, reordered, self.reserved)


def coverage(spans: Sequence[tuple[int, int, int]], first: int, count: int) -> Bytes:
    """The sum at each of `count` slots from `first`, of spans that include both their ends."""
    change = np.zeros(count + 2)
    if spans:
        starts, ends, nbytes = np.array(spans, np.float64).T
        np.add.at(change, starts.astype(int) - first, nbytes)
        np.add.at(change, ends.astype(int) - first + 1, -nbytes)
    return np.cumsum(change)[:count]
