"""Liveness: a program in some order, with the bytes that are live at each step, or slot.

Memory belongs to buffers: views and fused values have none, and keep those of others alive.
"""

import copy
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tensorcse.ir.program import Atom, Binding, Function, Var
from tensorcse.plan.problem import Problem, Step
from tensorcse.plan.runtime import Holding, Planned

if TYPE_CHECKING:
    from tensorcse.plan.moves import Move
    from tensorcse.plan.regions.candidate import Candidate

Bytes = NDArray[np.float64]


@dataclass(eq=False, slots=True)
class Buffer:
    value: Var
    nbytes: int
    start: int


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
        self.originals: dict[Atom, Atom] = {}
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

    def collapse(self, slots: Sequence[int], step: Step) -> None:
        """Put one step in place of those at `slots`, of which the last makes all its results."""
        made = {var for slot in slots for var in self.binding(slot).defines()}
        inner, binding, last = made.difference(step.binding.defines()), step.binding, slots[-1]
        for slot in (gone := set(slots)):
            self.slots[slot] = None
        self.slots[last], self.steps[binding] = binding, step
        for buffer in self.buffers_of(inner):
            if buffer.value in inner:
                del self.ends[buffer]
        for atom in binding.uses():
            self.users[atom] = [slot for slot in self.users[atom] if slot not in gone] + [last]
        for buffer in self.buffers_of(binding.uses()):
            self.ends[buffer] = max(self.ends[buffer], last)

    def with_slots(
        self, slots: Sequence[Binding | None], results: Sequence[Atom], steps: dict[Binding, Step]
    ) -> State:
        """The same plan so far, with the liveness of another order."""
        new = State(self.problem, slots, results, steps)
        new.moves, new.originals, new.extra_seconds = self.moves, self.originals, self.extra_seconds
        return new

    def copy(self) -> State:
        new = copy.copy(self)
        for name in ("slots", "steps", "users", "ends", "live", "held"):
            setattr(new, name, copy.copy(getattr(self, name)))
        return new

    @property
    def regions(self) -> list[Candidate]:
        return [region for b in self.slots if b and (region := self.steps[b].region)]

    def planned(self) -> Planned:
        usages = {binding: step.usage for binding, step in self.steps.items()}
        recomputed = {b for b in self.steps if any(v in self.originals for v in b.defines())}
        bindings, originals = [], dict(self.originals)
        for binding in filter(None, self.slots):
            if found := self.steps[binding].region:
                region, sources = found.outlined
                pairs = zip((region, *region.body.bindings), (binding, *found.members), strict=True)
                usages.update([(new, usages[old]) for new, old in pairs])
                originals.update((new, self.originals.get(v, v)) for new, v in sources.items())
                binding = region
            bindings.append(binding)
        function = Function(self.problem.function.params, bindings, self.results)
        reordered = any(move.reorders for move in self.moves)
        return Planned(function, usages, recomputed, originals, reordered, self.reserved)


def coverage(spans: Sequence[tuple[int, int, int]], first: int, count: int) -> Bytes:
    """The sum at each of `count` slots from `first`, of spans that include both their ends."""
    change = np.zeros(count + 2)
    if spans:
        starts, ends, nbytes = np.array(spans, np.float64).T
        np.add.at(change, starts.astype(int) - first, nbytes)
        np.add.at(change, ends.astype(int) - first + 1, -nbytes)
    return np.cumsum(change)[:count]
