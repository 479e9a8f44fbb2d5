"""Making an ExportedProgram from a module, and one with a new graph from another."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import Dim, ExportedProgram, ShapesCollection

from tensorcse.runtimes.fake_values import leaves, map_tensors


def trace(module: fx.GraphModule, inputs: Sequence[Any]) -> ExportedProgram:
    """Every size stays dynamic that can."""
    shapes = ShapesCollection()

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
    _rename([spec.arg for spec in signature.output_specs], names)
    updated = program._update(
        module, signature, state_dict=dict(program.state_dict), constants=dict(program.constants)
    )
    updated._guards_code = list(program._guards_code)
    present = {node.name for node in module.graph.nodes}
    for entry in updated.module_call_graph:
        if entry.signature is not None:
            arguments = [*entry.signature.inputs, *entry.signature.outputs]
            if entry.fqn and any(each.name and each.name not in present for each in arguments):
                entry.signature = None  # the submodule's values were merged with another's
    return updated


def _rename(arguments: Sequence[Any], names: Mapping[str, str]) -> None:
    for argument, name in [(each, each.name) for each in arguments]:
        argument.name = names.get(name, name)
