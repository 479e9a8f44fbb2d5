"""Without a budget: the first form of an ONNX model that needs no more memory than the original.

Few live bytes are not enough. The arena grows in steps, so another layout of the same tensors can
cost a third more at one shape, and nothing at the next. So each form is simulated at many shapes.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from tensorcse.ir.program import Function
from tensorcse.ir.sample import Sample
from tensorcse.plan import no_harm
from tensorcse.plan.problem import Problem
from tensorcse.plan.schedule import proposals
from tensorcse.plan.state import State
from tensorcse.targets.onnxruntime.guesses import Guesses
from tensorcse.targets.onnxruntime.lowering.assumptions import input_sizes
from tensorcse.targets.onnxruntime.lowering.lightening import (
    with_narrow_indices,
    with_sizes_from_inputs,
)
from tensorcse.targets.onnxruntime.lowering.ordering import enforced, mirrored, ordered_like
from tensorcse.targets.onnxruntime.lowering.runtime import OnnxRuntime
from tensorcse.targets.onnxruntime.memory.allocations import Allocations
from tensorcse.targets.onnxruntime.memory.shapes import Naming
from tensorcse.targets.onnxruntime.problem import can_chunk

_LARGE_SHARE, _AIMED_SHARE = 0.1, 0.85  # of the original's live bytes
_ALLOWED_SLOWDOWN = 1.03
_OTHER_NAMINGS = (Naming.AS_SOURCE, Naming.IN_PLACE)


@dataclass(frozen=True)
class Candidate:
    """A main function in the order of its file. `state` has the repeats that it keeps apart."""

    function: Function
    naming: Naming = Naming.APART
    state: State | None = None


def harmless(runtime: OnnxRuntime, original: Function, sample: Sample | None) -> Candidate | None:
    """None if only the original itself keeps the promise, at the sample and at likely shapes.

    `original` is as the runtime loads it.
    """
    judge = _Judge(runtime, original, sample)
    return next(filter(judge.accepts, _candidates(runtime, original, judge)), None)


def _candidates(runtime: OnnxRuntime, original: Function, judge: _Judge) -> Iterator[Candidate]:
    """Those that cost no node come first: other orders in the file, and other annotations."""
    simplified = runtime.module.main
    yield Candidate(simplified)
    following = ordered_like(simplified, runtime.order(original))
    orders = [mirrored(following), mirrored(simplified)]
    yield from map(Candidate, orders)
    for naming, function in product(_OTHER_NAMINGS, [simplified, *orders]):
        yield Candidate(function, naming)
    for candidate in _with_more_nodes(runtime, original, following, judge.hardest()):
        yield candidate
        yield from (replace(candidate, naming=naming) for naming in _OTHER_NAMINGS)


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
        yield proposals.search(shared, before.peak).take(shared)

    for state in states():
        if state.peak <= no_harm.allowance(before.peak) and _is_no_slower(state, before):
            function = enforced(runtime.lower(state.planned()), runtime, sample)
            yield Candidate(function, state=state)


def _is_no_slower(state: State, original: State) -> bool:
    if not state.extra_seconds:
        return True
    seconds = state.problem.timing.unplanned + state.extra_seconds
    return seconds <= _ALLOWED_SLOWDOWN * original.problem.timing.unplanned


class _Judge:
    def __init__(self, runtime: OnnxRuntime, original: Function, sample: Sample | None) -> None:
        self._runtime = runtime
        self._before = runtime.allocations(original, None)
        self._simplified = runtime.allocations(runtime.module.main, Naming.APART)
        guesses = Guesses(runtime.module, [*self._before.tensors, *self._simplified.tensors])
        self._samples = guesses.samples()
        if sample is not None:
            self._samples.insert(0, guesses.completed(sample))

    def accepts(self, candidate: Candidate) -> bool:
        after = self._runtime.allocations(candidate.function, candidate.naming)
        missed = next((s for s in self._samples if self._excess(after, s) > 1), None)
        self._samples.sort(key=lambda sample: sample is not missed)  # the next may fail there too
        return missed is None

    def hardest(self) -> Sample:
        """Where the simplified program is furthest over."""
        return max(self._samples, key=lambda sample: self._excess(self._simplified, sample))

    def _excess(self, after: Allocations, sample: Sample) -> float:
        """The need, over what is allowed."""
        if (need := after.working_memory(sample)) <= no_harm.ALLOWED_BYTES:
            return 0
        return need / no_harm.allowance(self._before.working_memory(sample))
