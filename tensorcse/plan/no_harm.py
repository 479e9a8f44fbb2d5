"""Without a budget: sharing may not raise working memory by more than the promised allowance."""

from collections.abc import Iterator
from dataclasses import replace

from tensorcse.ir.constants import Const, ConstantPool
from tensorcse.ir.dialect import Permit
from tensorcse.ir.program import Atom, Binding, Function
from tensorcse.ir.sample import Sample
from tensorcse.passes.keys import Keys
from tensorcse.passes.lifting import rewire, snapshot
from tensorcse.plan.problem import Problem
from tensorcse.plan.runtime import Runtime
from tensorcse.plan.schedule import proposals
from tensorcse.plan.state import State

ALLOWED_BYTES, ALLOWED_SHARE = 32 << 20, 0.05
_MAX_RECOMPUTED_VALUES = 8


def allowance(original: int) -> float:
    return original + max(ALLOWED_BYTES, ALLOWED_SHARE * original)


def as_run(original: Function, runtime: Runtime) -> Function:
    """The original, less the duplicates that the runtime merges anyway."""
    if not runtime.merges_duplicates:
        return original
    dialect, pool = runtime.module.dialect, ConstantPool()
    keys, function = Keys(dialect, pool), snapshot(original)
    values: dict[Atom, Atom] = {}
    first: dict[object, Binding] = {}
    kept = []

    def value(atom: Atom) -> Atom:
        small = isinstance(atom, Const) and atom.nbytes <= 64
        return pool.intern(atom) if small and isinstance(atom, Const) else values.get(atom, atom)

    for binding in function.bindings:
        rewire(binding, value)
        earlier = binding
        if (
            len(binding.results) == 1
            and not binding.bodies
            and Permit.MERGE in dialect.permits(binding)
        ):
            earlier = first.setdefault(
                (keys.binding(binding), binding.op, binding.operands), binding
            )
        if earlier is binding:
            kept.append(binding)
        else:
            values.update(zip(binding.defines(), earlier.defines(), strict=False))
    return replace(function, bindings=kept, results=[value(atom) for atom in function.results])


def less_sharing(state: State, target: float) -> Iterator[State]:
    """With one more value recomputed each time, until the live bytes are within `target`."""
    for _ in range(_MAX_RECOMPUTED_VALUES):
        if state.peak <= target:
            return
        if (option := proposals.recomputation(state, target, cheap_only=False)) is None:
            return
        yield (state := option.take(state))


def keep_apart(
    original: Function, runtime: Runtime, sample: Sample, *, search: bool
) -> State | None:
    """None if the simplified program does no harm; else the fastest state found that does none.

    The original's own order and repeats are the last resort, but only where a search was allowed:
    at sizes that are a guess, the repeats that were found to matter are enough.
    """
    state = State.initial(Problem(runtime.module.main, runtime, sample))
    if state.peak <= ALLOWED_BYTES:
        return None
    before = State.initial(Problem(as_run(original, runtime), runtime, sample))
    target = allowance(before.peak)
    if state.peak <= target:
        return None
    found = [state, *less_sharing(state, target)]
    if search:
        found.append(proposals.search(state, target).take(state))
    best = min(found, key=lambda s: (max(s.peak, target), s.extra_seconds))
    if best.peak > target and search:
        return before
    return None if best is state else best
