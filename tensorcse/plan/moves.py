"""The moves, as plain data that names bindings by label, and what they do to a state."""

import copy
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

from tensorcse.errors import InputError
from tensorcse.ir.program import Atom, Binding, Var
from tensorcse.passes.lifting import rewire
from tensorcse.plan.options import Option
from tensorcse.plan.problem import Step
from tensorcse.plan.regions.candidate import Candidate
from tensorcse.plan.regions.finder import Finder
from tensorcse.plan.regions.footprint import chunked
from tensorcse.plan.regions.proposals import proposals
from tensorcse.plan.runtime import Holding
from tensorcse.plan.state import State

_MISFIT = "the plan does not fit this model"


class Move(ABC):
    """Each subclass is a frozen dataclass of numbers and labels, which stored plans hold."""

    reorders = False

    @abstractmethod
    def apply(self, state: State) -> State:
        """It may change `state`. Raises InputError where it does not fit."""

    @staticmethod
    def options(state: State, slot: int, target: float, *, thorough: bool) -> Iterable[Option]:
        """The moves of this kind that a policy may choose at a crowded slot."""
        return ()


@dataclass(frozen=True)
class Chunk(Move):
    """Run `members` as a region, in pieces of `piece` rows.

    The rows are along `axis` of one of their values, which `seed` counts back from the last.
    """

    members: tuple[str, ...]
    axis: int
    piece: int
    seed: int = 0

    @staticmethod
    def options(state: State, slot: int, target: float, *, thorough: bool) -> Iterable[Option]:
        found = proposals(state, slot, target, to_the_end=thorough)
        return (Option(features, partial(apply_region, region=each)) for features, each in found)

    def apply(self, state: State) -> State:
        region = self._find(state)
        if region is None or {state.steps[b].label for b in region.members} != {*self.members}:
            raise InputError(_MISFIT)
        if self.piece < 1 or self.piece % region.tiling.alignment:
            raise InputError(_MISFIT)
        return apply_region(state, region.in_pieces_of(self.piece))

    def _find(self, state: State) -> Candidate | None:
        labelled = {state.steps[b].label: b for b in state.slots if b is not None}
        listed = (labelled[label] for label in self.members if label in labelled)
        values = [var for binding in listed for var in binding.defines()][::-1]
        if self.seed >= len(values) or self.axis >= len(values[self.seed].type.shape or ()):
            return None
        if not state.problem.sample.shape(values[self.seed])[self.axis]:
            raise InputError("the plan does not fit: it cuts an empty axis")
        finder = partial(Finder, state, values[self.seed], self.axis, set(self.members))
        for stop in (first := finder()).upstream():
            if stop.members == len(self.members):
                return first.from_stop(stop)
        return finder().all_around()


def apply_region(state: State, region: Candidate) -> State:
    labels = tuple(state.steps[member].label for member in region.members)
    seed = [var for member in region.members for var in member.defines()][::-1].index(region.seed)
    seconds = state.problem.timing.chunking(state, region)
    new = chunked(state, region)
    new.moves += (Chunk(labels, region.axis, region.tiling.piece, seed),)
    new.extra_seconds += seconds
    return new


@dataclass(frozen=True)
class Schedule(Move):
    """Run these bindings in this order; a repeated label is rematerialized.

        a = Exp(x)  b = f(a)  c = g(b)  d = a + c     order = (a, b, c, a, d) frees a during c

    Reordering, recomputing and keeping a repeat apart are all this move. A binding that is not
    listed, such as a view, runs just before it is needed, on the latest copies of its operands.
    """

    order: tuple[str, ...]
    reorders = True

    def apply(self, state: State) -> State:
        if any(not isinstance(move, Schedule) for move in state.moves):
            raise InputError(_MISFIT)
        return _Rescheduling(state, self).run()


@dataclass(frozen=True)
class Reserve(Move):
    """Start each run with one allocation, so that an arena grows once and reuses that memory."""

    nbytes: int

    def apply(self, state: State) -> State:
        new = copy.copy(state)
        new.moves, new.reserved = (*state.moves, self), self.nbytes
        new.extra_seconds += state.problem.timing.reserving(self.nbytes)
        return new


class _Rescheduling:
    def __init__(self, state: State, move: Schedule) -> None:
        self._state, self._move = state, move
        by_label = {state.steps[b].label: b for b in state.slots if b is not None}
        pinned = [label for label, binding in by_label.items() if state.steps[binding].pinned]
        listed = [label for label in move.order if label in by_label]
        if len(listed) < len(move.order) or pinned != [
            label for label in listed if state.steps[by_label[label]].pinned
        ]:
            raise InputError(_MISFIT)
        self._order = [by_label[label] for label in listed]
        self._listed = set(self._order)
        self._latest: dict[Atom, Atom] = {}
        self._last_operands: dict[Binding, tuple[Atom, ...]] = {}
        self._current: set[Binding] = set()  # unlisted ones that no later copy has outdated
        self._runs: Counter[Binding] = Counter()
        self._steps: dict[Binding, Step] = {}
        self._originals = dict(state.originals)
        self._seconds = 0.0

    def run(self) -> State:
        state = self._state
        for binding in self._order:
            if self._runs[binding]:
                self._forget_fused(binding)
            self._prepare(list(binding.uses()))
            if self._runs[binding]:
                self._current.clear()
            self._emit(binding)
        self._prepare(list(state.results))
        results = [self._latest.get(atom, atom) for atom in state.results]
        new = State(state.problem, list(self._steps), results, self._steps)
        new.moves, new.originals = (*state.moves, self._move), self._originals
        new.extra_seconds = state.extra_seconds + self._seconds
        return new

    def _forget_fused(self, binding: Binding) -> None:
        """A copy gets its own of what is fused into it, so that a region can take both."""
        pending, seen = [binding], set[Binding]()
        while pending:
            for source in map(self._state.producer, pending.pop().uses()):
                if source is not None and source not in seen and source not in self._listed:
                    seen.add(source)
                    pending.append(source)
                    self._current.discard(source)
                    if self._state.steps[source].usage.holding is Holding.FUSED:
                        self._last_operands.pop(source, None)

    def _prepare(self, atoms: list[Atom]) -> None:
        """Bring the unlisted producers of these values up to date."""
        pending = [(atom, False) for atom in reversed(atoms)]
        while pending:
            atom, ready = pending.pop()
            binding = self._state.producer(atom)
            if binding is None or binding in self._current:
                continue
            if binding in self._listed:
                if not self._runs[binding]:
                    raise InputError(_MISFIT)
            elif not ready:
                pending += [(atom, True), *((operand, False) for operand in binding.uses())]
            else:
                self._current.add(binding)
                operands = tuple(self._latest.get(x, x) for x in binding.uses())
                if self._last_operands.get(binding) != operands:
                    self._last_operands[binding] = operands
                    self._emit(binding)

    def _emit(self, binding: Binding) -> None:
        step, results = self._state.steps[binding], binding.results
        self._runs[binding] += 1
        if self._runs[binding] > 1:
            if not step.repeatable:
                raise InputError(_MISFIT)
            step = replace(
                step, label=f"{step.label}@{len(self._state.moves)}.{self._runs[binding]}"
            )
            self._seconds += self._state.problem.timing.seconds(step)
            results = [var and Var(var.type, var.name, var.origin) for var in results]
            for old, new in zip(binding.results, results, strict=True):
                if old is not None and new is not None:
                    self._latest[old], self._originals[new] = new, self._originals.get(old, old)
        copied = replace(
            binding, results=results, bodies=[replace(body) for body in binding.bodies]
        )
        rewire(copied, lambda atom: self._latest.get(atom, atom))
        self._steps[copied] = step
