"""Reads a report's details off the states before and after planning."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate

from tensorcse.ir.constants import ConstantPool
from tensorcse.ir.dialect import Dialect, Permit, permits
from tensorcse.ir.program import Binding, Function
from tensorcse.passes.keys import Keys
from tensorcse.plan.runtime import Holding
from tensorcse.plan.state import State
from tensorcse.report.details import Decided, Details, LiveTensor, Timeline
from tensorcse.support.text import show_bytes

_AT_PEAK = 50


def details(
    dialect: Dialect,
    simplified: Function,
    merges: Sequence[tuple[Binding, Binding]],
    before: State | None,
    after: State | None,
) -> Details:
    """Each merge is a repeat, and the binding that took its place.

    Without `before`, sizes are not known, and `after` gives only its moves.
    """
    decisions = [*(_planned(after) if after else ()), *_kept(dialect, simplified)]
    if before is not None:  # the repeats that saved most come first
        timing, nbytes = before.problem.timing, before.problem.sample.nbytes
        seconds = {
            b.origin and id(b.origin): timing.seconds(s) for b, s in before.problem.steps.items()
        }
        merges = sorted(
            merges,
            key=lambda m: (-seconds.get(id(m[0].origin), 0), -sum(map(nbytes, m[1].defines()))),
        )
    for repeat, first in merges:
        reason = f"equals {dialect.label(first)}"
        decisions.append(Decided("merged", dialect.label(repeat), repeat.op, reason))
    if before is None or after is None:
        return Details(None, None, decisions)
    return Details(_timeline(before), _timeline(after), decisions)


def _members(state: State, binding: Binding) -> list[Binding]:
    region = state.steps[binding].region
    return [*region.members] if region else [binding]


def _timeline(state: State) -> Timeline:
    problem, label = state.problem, state.problem.dialect.label
    slots = [(slot, binding) for slot, binding in enumerate(state.slots) if binding is not None]
    if not slots:
        return Timeline([], [], "", [])
    peak, running = max(slots, key=lambda pair: state.live[pair[0]])
    tensors, at_peak = [], label(_members(state, running)[-1])
    for buffer in state.alive_at(peak):
        maker, value = _members(state, state.slots[buffer.start] or running)[-1], buffer.value
        shape = problem.sample.shape(value)
        tensors.append(
            LiveTensor(value.name or maker.op, label(maker), maker.op, shape, buffer.nbytes)
        )
    if (rest := int(state.live[peak]) - sum(tensor.nbytes for tensor in tensors)) > 0:
        kind = "(pieces)" if state.steps[running].region else "(workspace)"
        tensors.append(LiveTensor("", at_peak, kind, (), rest))
    return Timeline(
        list(accumulate(1e3 * problem.timing.in_place(state, binding) for _, binding in slots)),
        [int(state.live[slot]) for slot, _ in slots],
        at_peak,
        sorted(tensors, key=lambda tensor: -tensor.nbytes)[:_AT_PEAK],
    )


def _planned(state: State) -> Iterator[Decided]:
    label, nbytes = state.problem.dialect.label, state.problem.sample.nbytes
    again: Counter[Binding] = Counter()
    for binding in filter(None, state.slots):
        members = _members(state, binding)
        if region := state.steps[binding].region:
            reason = (
                f"{len(members)} operators from {label(members[0])}, "
                f"in {region.tiling.trips} pieces along axis {region.axis}"
            )
            yield Decided("chunked", label(members[-1]), members[-1].op, reason)
        for member in members:
            repeats = any(var in state.originals for var in member.defines())
            if repeats and state.steps[member].usage.holding is Holding.OWN:
                again[state.steps[member].binding] += 1
    for binding, count in again.items():
        size = show_bytes(sum(map(nbytes, binding.defines())))
        reason = f"runs {count + 1} times in place of holding {size}"
        yield Decided("recomputed", label(binding), binding.op, reason)


def _kept(dialect: Dialect, function: Function) -> Iterator[Decided]:
    keys, cache = Keys(dialect, ConstantPool()), dict[object, Permit]()
    first: dict[object, Binding] = {}
    for binding in function.bindings:
        if (earlier := first.setdefault(keys.binding(binding), binding)) is binding:
            continue
        if Permit.MERGE not in permits(dialect, binding, cache):
            why = dialect.why_unmergeable(binding)
        elif dialect.observable_storage:
            why = "a write, a caller or the backward pass could tell the two apart"
        else:
            why = "the policy's rule keeps them apart"
        reason = f"like {dialect.label(earlier)}, but {why}"
        yield Decided("kept", dialect.label(binding), binding.op, reason)
