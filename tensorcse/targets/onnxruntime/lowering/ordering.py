"""Makes ONNX Runtime run the large kernels of a function in a wanted order."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from tensorcse.dialects.onnx import OnnxDialect
from tensorcse.dialects.onnx.code import Code
from tensorcse.ir.program import Atom, Binding, Function
from tensorcse.ir.sample import Sample
from tensorcse.plan.runtime import Holding
from tensorcse.targets.onnxruntime.lowering import fences
from tensorcse.targets.onnxruntime.lowering.runtime import OnnxRuntime
from tensorcse.targets.onnxruntime.memory.order import file_order

_LARGE_SHARE = 0.25  # of the largest result
_MAX_ROUNDS = 4
# A fence before most other kernels could split a fusion, or blocks of channels.
_MAY_WAIT = ("Expand", "Gather", "GatherElements", "Gemm", "MatMul", "Tile")


def ordered_like(function: Function, model: Sequence[Binding]) -> Function:
    """In the order of `model`. A rewritten value has kept its name, or follows its operands."""
    by_name = {var.name: i for i, b in enumerate(model) for var in b.defines() if var.name}
    ranks: dict[Atom, int] = {}
    places: dict[Binding, int] = {}
    for binding in function.bindings:
        own = [by_name.get(var.name, -1) for var in binding.defines()]
        places[binding] = max([-1, *own, *(ranks.get(atom, -1) for atom in binding.uses())])
        ranks.update(dict.fromkeys(binding.defines(), places[binding]))
    return replace(function, bindings=sorted(function.bindings, key=places.__getitem__))


def mirrored(function: Function) -> Function:
    """Written so that the runtime's walk follows the order of the bindings, as far as it can."""
    return replace(function, bindings=file_order(function.bindings))


def enforced(function: Function, runtime: OnnxRuntime, sample: Sample) -> Function:
    """Mirrored, and with a fence before each large kernel that would still run too early.

    The order of the file is not enough: a fused kernel is walked to first, wherever it is written.
    """
    usages = runtime.usages(function, sample)
    results = [b.defines()[0] for b in function.bindings if _allocates(b, usages[b].holding)]
    least = _LARGE_SHARE * max(map(sample.nbytes, results), default=0)
    large = [var for var in results if sample.nbytes(var) >= least and fences.can_fence(var)]
    unstored: set[Atom] = {
        var
        for binding, usage in usages.items()
        if usage.holding in (Holding.FUSED, Holding.RESIDENT)
        for var in binding.defines()
    }
    waits: dict[Atom, Atom] = {}
    written = mirrored(function)
    for _ in range(_MAX_ROUNDS):
        steps = {var: i for i, b in enumerate(runtime.order(written)) for var in b.defines()}
        early = {b: a for a, b in pairwise(large) if steps[b] < steps[a] and b not in waits}
        if not early:
            break
        waits.update(early.items())
        written = mirrored(_with_fences(function, waits, unstored, runtime))
    return written


def _allocates(binding: Binding, holding: Holding) -> bool:
    return holding is Holding.OWN and bool(binding.defines())


def _with_fences(
    function: Function, waits: dict[Atom, Atom], unstored: set[Atom], runtime: OnnxRuntime
) -> Function:
    """`waits` has, for the result of a kernel, the value that it is to run after."""
    assert isinstance(runtime.module.dialect, OnnxDialect)
    code = Code({})
    for binding in function.bindings:
        late = next((waits[var] for var in binding.defines() if var in waits), None)
        if late is not None and binding.op in _MAY_WAIT and runtime.may_repeat(binding):
            stored = (x for x in binding.uses() if fences.can_fence(x) and x not in unstored)
            if (held := next(stored, None)) is not None:
                token = fences.token_after(late, code, runtime.module.dialect.opset)
                fenced = fences.fenced(held, token, code)
                operands = tuple(fenced if atom is held else atom for atom in binding.operands)
                binding = replace(binding, operands=operands)
        code.bindings.append(binding)
    return replace(function, bindings=code.bindings)
