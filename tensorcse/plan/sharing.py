"""What may be shared in a forward and a backward pass, before they are split.

Nothing can be computed again there, since the partitioner would save the copy as well. So where
sharing raises the peak past the allowance, the larger repeats are not merged in the first place.
"""

from collections.abc import Callable

from tensorcse.ir.program import Binding, Function, Module
from tensorcse.ir.sample import Sample
from tensorcse.passes.cse import MayMerge
from tensorcse.passes.simplify import simplify
from tensorcse.plan.no_harm import allowance, as_run
from tensorcse.plan.problem import Problem
from tensorcse.plan.runtime import Runtime
from tensorcse.plan.state import State

Model = Callable[[Module], tuple[Runtime, Sample]]

_STEP, _SMALLEST = 4, 1 << 16  # each attempt's most bytes are that much less than the last's


def harmless_merging(
    original: Function, shared: Module, load: Callable[[], Module], model: Model
) -> int | None:
    """The most bytes that a merged value may have, or None if all that `shared` shares may stay.

    `load` gives the module before any sharing.
    """

    def peak(module: Module, function: Function) -> int:
        return State.initial(Problem(function, *model(module))).peak

    runtime, sample = model(shared)
    target = allowance(peak(shared, as_run(original, runtime)))
    least, best = peak(shared, shared.main), None
    most = max(sum(map(sample.nbytes, binding.defines())) for binding in original.bindings)
    while least > target and most >= _SMALLEST:
        module, most = load(), most // _STEP
        simplify(module, may_merge=at_most(most, model(module)[1]))
        if (found := peak(module, module.main)) < least:
            least, best = found, most
    return best


def at_most(nbytes: int, sample: Sample) -> MayMerge:
    def may_merge(binding: Binding, _longer: int) -> bool:
        return sum(map(sample.nbytes, binding.defines())) <= nbytes

    return may_merge
