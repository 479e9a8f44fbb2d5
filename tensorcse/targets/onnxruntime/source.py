"""An original model as ONNX Runtime runs it, which is what a result is compared with."""

from dataclasses import replace

from tensorcse.ir.constants import Const
from tensorcse.ir.dialect import Branch
from tensorcse.ir.facts import Facts
from tensorcse.ir.program import Atom, Binding, Function
from tensorcse.passes.cse import truth
from tensorcse.passes.lifting import close, nest, rewire
from tensorcse.plan.no_harm import as_run
from tensorcse.plan.runtime import Runtime
from tensorcse.targets.onnxruntime.memory.kernels import folded_bindings


def as_loaded(original: Function, runtime: Runtime) -> Function:
    """With duplicates merged and constant branches taken, and with types in its subgraphs.

    Simplifying has typed the main function, but only copies of the others.
    """
    function = as_run(original, runtime)
    if not any(binding.bodies for binding in function.bindings):
        return function
    dialect = runtime.module.dialect
    constants = {var for b in folded_bindings(function.bindings) for var in b.defines()}
    bindings: list[Binding] = []
    values: dict[Atom, Atom] = {}
    for binding in function.bindings:
        rewire(binding, lambda atom: values.get(atom, atom))
        if (control := dialect.control(binding)) is None:
            bindings.append(binding)
            continue
        binding.bodies = [nest(body) for body in binding.bodies]
        for body in binding.bodies:
            dialect.type_params(binding, body, body.function.params)
            _infer_types(body.function, runtime)
            body.function = as_loaded(body.function, runtime)
        condition = control.condition if isinstance(control, Branch) else None
        is_constant = isinstance(condition, Const) or condition in constants
        if condition is not None and is_constant and (taken := truth(condition)) is not None:
            branch = binding.bodies[0 if taken else 1].function
            bindings += branch.bindings
            pairs = zip(binding.results, branch.results, strict=False)
            values.update((result, atom) for result, atom in pairs if result is not None)
        else:
            for body in binding.bodies:
                close(body)
            bindings.append(binding)
    results = [values.get(atom, atom) for atom in function.results]
    return replace(function, bindings=bindings, results=results)


def _infer_types(function: Function, runtime: Runtime) -> None:
    dialect, facts = runtime.module.dialect, Facts()
    facts.learning = False
    for binding in function.bindings:
        typed = binding
        if dialect.control(binding) is not None:  # its results follow from those of its bodies
            typed = replace(binding, bodies=[nest(body) for body in binding.bodies])
            for body in typed.bodies:
                dialect.type_params(typed, body, body.function.params)
                _infer_types(body.function, runtime)
                close(body)
        for result, type in zip(binding.results, dialect.infer(typed, facts) or (), strict=False):
            if result is not None:
                result.type = type
