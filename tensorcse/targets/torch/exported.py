"""Making an ExportedProgram from a module, and one with a new graph from another."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import Dim, ExportedProgram, ShapesCollection

from tensorcse.dialects.aten.fake_values import leaves, map_tensors
from tensorcse.support import torch_private

_IN_PLACE = (torch.ops.aten.add_.Tensor, torch.ops.aten.copy_.default)


def trace(module: fx.GraphModule, inputs: Sequence[Any]) -> ExportedProgram:
    """Every size stays dynamic that can."""
    shapes: Any = ShapesCollection()

    def example(tensor: Tensor) -> Tensor:
        # Tracing would take one tensor that is passed twice for one input.
        separate = tensor.detach().clone().requires_grad_(tensor.requires_grad)
        shapes[separate] = dict.fromkeys(range(tensor.ndim), Dim.AUTO)
        return separate

    examples = map_tensors(example, tuple(inputs))
    return torch.export.export(module, examples, dynamic_shapes=shapes, strict=False)


def with_graph(program: ExportedProgram, module: fx.GraphModule) -> ExportedProgram:
    """A program with the same weights and interface, whose graph is that of `module`."""
    old, new = (leaves(each.graph.output_node().args) for each in (program, module))
    names = {a.name: b.name for a, b in zip(old, new, strict=True) if isinstance(a, fx.Node)}
    signature = copy.deepcopy(program.graph_signature)
    for spec, name in [(spec, spec.arg.name) for spec in signature.output_specs]:
        spec.arg.name = names.get(name, name)
    calls = copy.deepcopy(program.module_call_graph)
    if [node.name for node in module.graph.nodes] != [node.name for node in program.graph.nodes]:
        for entry in calls:
            if entry.fqn:  # a submodule may now read values that its signature does not pass
                entry.signature = None
    # A region stores its pieces in place, which a decomposed program's verifier refuses.
    writes = any(node.target in _IN_PLACE for node in module.graph.nodes)
    updated = ExportedProgram(
        module,
        module.graph,
        signature,
        dict(program.state_dict),
        dict(program.range_constraints),
        calls,
        program.example_inputs,
        dict(program.constants),
        verifiers=[torch_private.TrainingVerifier] if writes else program.verifiers,
    )
    torch_private.copy_guards(program, updated)
    return updated
