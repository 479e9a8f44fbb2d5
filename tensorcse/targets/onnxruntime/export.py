"""A module as a file, with the order and the annotations that save ONNX Runtime memory."""

from tensorcse.exporters.onnx import to_onnx
from tensorcse.ir.program import Atom, Function, Module
from tensorcse.onnx_files.model import OnnxModel
from tensorcse.targets.onnxruntime.memory.graph import Graph
from tensorcse.targets.onnxruntime.memory.order import file_order
from tensorcse.targets.onnxruntime.memory.shapes import Naming, name_sharing


def export_onnx(
    module: Module, *, as_run_order: bool = False, naming: Naming = Naming.APART
) -> OnnxModel:
    """Bindings are written in their order, which ONNX Runtime does not follow.

    With `as_run_order` they are written so that it does. `naming` is for the main graph.
    """

    def leaders(function: Function) -> dict[Atom, Atom]:
        graph = Graph(function.bindings, function.results)
        own = naming if function is module.main else Naming.APART
        return name_sharing(graph, function.origin, own)

    return to_onnx(module, file_order if as_run_order else list, leaders)
