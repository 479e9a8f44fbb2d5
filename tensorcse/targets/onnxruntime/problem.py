"""An ONNX model as the planner gets it: at the sizes of a sample, and typed as those suggest."""

import tempfile
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tensorcse.dialects.onnx import OnnxDialect
from tensorcse.dialects.onnx.axes import OLDEST_OPSET
from tensorcse.dialects.onnx.code import Code
from tensorcse.ir import sizes
from tensorcse.ir.program import Atom, Body, Function, Module
from tensorcse.ir.sample import Sample
from tensorcse.ir.sizes import Factor
from tensorcse.ir.types import UNKNOWN
from tensorcse.onnx_files import writing
from tensorcse.onnx_files.model import OnnxModel
from tensorcse.passes.dead_code import remove_dead_code
from tensorcse.passes.lifting import nest
from tensorcse.plan.problem import Problem
from tensorcse.plan.state import State
from tensorcse.targets.onnxruntime.export import export_onnx
from tensorcse.targets.onnxruntime.lowering.assumptions import Assumptions, input_sizes
from tensorcse.targets.onnxruntime.lowering.lightening import with_sizes_from_inputs
from tensorcse.targets.onnxruntime.lowering.runtime import OnnxRuntime
from tensorcse.targets.onnxruntime.running import time_limits
from tensorcse.targets.onnxruntime.running.child import Child, CrashError, OutOfMemoryError
from tensorcse.targets.onnxruntime.running.session import RejectedError, Session

Shapes = Mapping[str, tuple[int, ...]]

_NOMINAL_SIZES = (1, 1024)  # for the first axis of an input, and for the others
_LARGE_BYTES = 1 << 20


def sample_of(module: Module, shapes: Shapes) -> Sample:
    return Sample({f: shapes[param.name][axis] for f, (param, axis) in input_sizes(module).items()})


def default_shapes(module: Module) -> dict[str, tuple[int, ...]]:
    """Of the inputs that a caller may leave out."""
    return {p.name: const.type.static_shape or () for p, const in module.origin.defaults.items()}


def nominal_shapes(module: Module) -> dict[str, tuple[int, ...]]:
    """A guess, for inputs whose sizes nobody has given."""
    return {
        param.name: tuple(
            size if isinstance(size, int) else _NOMINAL_SIZES[min(axis, 1)]
            for axis, size in enumerate(param.type.shape or ())
        )
        for param in module.main.params
    }


def unknown_sizes(problem: Problem) -> int:
    """How many tensors have a size that the sample does not settle."""
    types = (
        var.type for binding in problem.function.bindings for var in binding.defines() if var.name
    )
    return sum(
        shape is None
        or not all(isinstance(sizes.substitute(n, problem.sample.values), int) for n in shape)
        for _, shape, *_ in types
    )


def can_chunk(module: Module) -> bool:
    assert isinstance(module.dialect, OnnxDialect)
    return module.dialect.opset >= OLDEST_OPSET


class OnnxProblem(Problem):
    """Takes the module over: its main function stays in the types that planning assumes."""

    def __init__(
        self, module: Module, shapes: Shapes, feeds: Mapping[str, Any] | None, device: str = "cpu"
    ) -> None:
        """`feeds` serve to find the sizes that depend on data."""
        assumptions = Assumptions(module, shapes)
        found = {} if feeds is None else _sizes_from_data(module, assumptions.values, feeds)
        assumptions.values.update(found)
        self.depends_on_data = bool(found)
        sample = Sample(assumptions.values)
        if can_chunk(module):
            module.main = with_sizes_from_inputs(
                module.main,
                assumptions.sources,
                assumptions.proven,
                lambda atom: sample.nbytes(atom) >= _LARGE_BYTES,
            )
        super().__init__(module.main, OnnxRuntime(module, assumptions, device), sample)

    def export(self, state: State) -> OnnxModel:
        main = self.runtime.lower(state.planned())
        return export_onnx(replace(self.runtime.module, main=main), as_run_order=True)


def _sizes_from_data(
    module: Module, known: Mapping[Factor, int], feeds: Mapping[str, Any]
) -> dict[Factor, int]:
    """Run only the part of the model that these sizes depend on."""
    main = module.main
    settled = dict(known)
    places: dict[Factor, tuple[Atom, int]] = {}
    for var in (var for binding in main.bindings for var in binding.defines()):
        for axis, size in enumerate(var.type.shape or ()):
            factor = None if isinstance(size, int) else size.factor
            if factor is not None and not isinstance(sizes.substitute(size, settled), int):
                places[factor], settled[factor] = (var, axis), 1
    if not places:
        return {}
    code = Code({})
    extents = [code.extent(*place) for place in places.values()]
    whole = Function(main.params, main.bindings + code.bindings, extents)
    probe = replace(nest(Body("", whole, tuple(main.params))).function, params=main.params)
    remove_dead_code(probe, module.dialect, {})
    for var in (var for binding in probe.bindings for var in binding.defines()):
        var.type = UNKNOWN
    source = module.origin.model.copy()
    del source.proto.graph.output[:]
    names = [source.proto.graph.output.add(name=f"tensorcse.{i}").name for i in range(len(extents))]
    origin = replace(module.origin, model=source, pinned=[])
    with tempfile.TemporaryDirectory(prefix="tensorcse-") as folder, Child() as child:
        writing.write(
            export_onnx(Module(module.dialect, probe, origin)), path := Path(folder, "probe.onnx")
        )
        try:
            child.hold(partial(Session, path, as_written=True))
            limit = time_limits.for_original(source.proto, feeds)
            found = child.call(Session.run, feeds, limit=limit)
        except RejectedError, CrashError, OutOfMemoryError:
            return {}  # measuring the model reports why
    return {factor: int(found[name][0]) for factor, name in zip(places, names, strict=True)}
