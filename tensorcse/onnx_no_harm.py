"""Without a budget: the first form of an ONNX model that needs no more memory than the original.

Few live bytes are not enough. The arena grows in steps, so another layout of the same tensors can
cost a third more at one shape, and nothing at the next. So each form is simulated at many shapes.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tensorcse.dialects.onnx.assumptions import input_sizes
from tensorcse.dialects.onnx.lightening import with_narrow_indices, with_sizes_from_inputs
from tensorcse.ir.program import Function
from tensorcse.onnx_guesses import Guesses
from tensorcse.onnx_planning import can_chunk
from tensorcse.plan import no_harm, schedules
from tensorcse.plan.problem import Problem
from tensorcse.plan.sample import Sample
from tensorcse.plan.state import State
from tensorcse.runtimes.onnxruntime_memory.allocations import Allocations
from tensorcse.runtimes.onnxruntime_memory.shapes import Naming
from tensorcse.runtimes.onnxruntime_order import enforced, mirrored, ordered_like
from tensorcse.runtimes.onnxruntime_plans import OnnxRuntime

_LARGE_SHARE, _AIMED_SHARE = 0.1, 0.85  # of the original's live bytes
_ALLOWED_SLOWDOWN = 1.03


@dataclass(frozen=True)
class Candidate:
    """A main function in the order of its file. `state` has the repeats that it keeps apart."""

    function: Function
    naming: Naming = Naming.APART
    state: State | None = None


def harmless(runtime: OnnxRuntime, original: Function, sample: Sample | None) -> Candidate | None:
    """None if only the original itself keeps the promise, at the sample and at common shapes.

    At other shapes, a miss is avoided where that takes no further node.
    """
    original = no_harm.as_run(original, runtime)
    judge, simplified = _Judge(runtime, original, sample), runtime.module.main
    if judge.misses(Candidate(simplified)) == 0:
        return Candidate(simplified)
    following = ordered_like(simplified, runtime.order(original))
    for function in (simplified, mirrored(following), mirrored(simplified)):
        for naming in Naming:
            if judge.misses(candidate := Candidate(function, naming)) == 0:
                return candidate
    if judge.best is not None:
        return judge.best
    for candidate in _with_more_nodes(runtime, original, following, judge.hardest):
        for naming in Naming:
            if judge.misses(replace(candidate, naming=naming)) == 0:
                break
        if judge.best is not None:
            break
    return judge.best


def _with_more_nodes(
    runtime: OnnxRuntime, original: Function, following: Function, sample: Sample
) -> Iterator[Candidate]:
    """With fences that keep the original's order, from the least sharing to the most.

    The leanest comes first, since the original may need less than is predicted.
    """
    before = State.initial(Problem(original, runtime, sample))
    if can_chunk(runtime.module):
        least = _LARGE_SHARE * before.peak
        sources = input_sizes(runtime.module)
        following = with_narrow_indices(
            with_sizes_from_inputs(following, sources, {}, lambda x: sample.nbytes(x) >= least)
        )
    problem = Problem(following, runtime, sample)
    shared = State(problem, following.bindings, following.results, problem.steps)
    target = _AIMED_SHARE * before.peak

    def states() -> Iterator[State]:
        yield from reversed([shared, *no_harm.less_sharing(shared, target)])
        yield schedules.search(shared, before.peak).take(shared)

    for state in states():
        if state.peak <= no_harm.allowance(before.peak) and _is_no_slower(state, before):
            function = enforced(runtime.realize(state.planned()), runtime, sample)
            yield Candidate(function, state=state)


def _is_no_slower(state: State, original: State) -> bool:
    if not state.extra_seconds:
        return True
    seconds = state.problem.timing.unplanned + state.extra_seconds
    return seconds <= _ALLOWED_SLOWDOWN * original.problem.timing.unplanned


class _Judge:
    """Attributes:

    best: Of the candidates that hold where they must, the first with the fewest other misses.
    """

    def __init__(self, runtime: OnnxRuntime, original: Function, sample: Sample | None) -> None:
        self._runtime = runtime
        self._before = runtime.allocations(original, None)
        self._seen: dict[tuple[Function, Naming], Allocations] = {}
        ours = self._allocations(Candidate(runtime.module.main))
        guesses = Guesses(runtime.module, [*self._before.tensors, *ours.tensors])
        self._required = guesses.common()
        if sample is not None:
            self._required.insert(0, guesses.completed(sample))
        self._others = guesses.others()
        self._fewest = len(self._others) + 1
        self.best: Candidate | None = None

    @property
    def hardest(self) -> Sample:
        """Where the simplified program is furthest over."""
        ours = self._allocations(Candidate(self._runtime.module.main))
        return max(self._required, key=lambda s: ours.working_memory(s) / self._allowed(s))

    def misses(self, candidate: Candidate) -> int | None:
        """None as soon as it is clear that the candidate is not the best so far."""
        after = self._allocations(candidate)
        for sample in self._required:
            if self._is_over(after, sample):
                self._required.sort(key=lambda other: other is not sample)  # likely to fail again
                return None
        count = 0
        for sample in self._others:
            count += self._is_over(after, sample)
            if count >= self._fewest:
                return None
        self.best, self._fewest = candidate, count
        return count

    def _allocations(self, candidate: Candidate) -> Allocations:
        key = candidate.function, candidate.naming
        if key not in self._seen:
            self._seen[key] = self._runtime.allocations(*key)
        return self._seen[key]

    def _allowed(self, sample: Sample) -> float:
        return no_harm.allowance(self._before.working_memory(sample))

    def _is_over(self, after: Allocations, sample: Sample) -> bool:
        need = after.working_memory(sample)
        return need > no_harm.ALLOWED_BYTES and need > self._allowed(sample)
