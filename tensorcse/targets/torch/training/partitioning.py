"""Splitting a joint graph into a forward and a backward pass, as AOTAutograd expects them."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from tensorcse.dialects.aten.fake_values import SYMBOLIC, leaves, share_storage
from tensorcse.exporters.fx import export_in_place
from tensorcse.ir.program import BOUNDARY, Binding, Function, Module, Var
from tensorcse.support.torch_private import extract_passes, is_primal
from tensorcse.targets.torch.training.two_passes import TwoPasses

Passes = tuple[fx.GraphModule, fx.GraphModule]
Partition = Callable[[fx.GraphModule, Callable[[], Passes], int], Passes]
"""Gets the joint graph, PyTorch's own way to split it, and the number of forward outputs."""

_MARK = "tensorcse_boundary"


def save_reads_of_overwritten_inputs(joint: fx.Graph) -> None:
    """The partitioner would compute them again in the backward pass, from the new values."""
    writes = joint.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    pending = [write.args[0] for write in writes if not _is_backward(write)]
    while pending:
        source = pending.pop()
        for user in source.users:
            if user in writes or user.op != "call_function" or _is_backward(user):
                continue
            pairs = (
                (a, b) for a in leaves(user.meta.get("val")) for b in leaves(source.meta["val"])
            )
            if any(share_storage(a, b) for a, b in pairs):
                pending.append(user)
            else:
                user.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _is_backward(node: fx.Node) -> bool:
    return "backward" in node.meta.get("partitioner_tag", "")


def marked_to_save(joint: fx.Graph) -> set[fx.Node]:
    return {n for n in joint.nodes if n.meta.get("recompute") is CheckpointPolicy.MUST_SAVE}


def two_passes(
    module: Module, outputs: int, must_save: set[fx.Node], backward: fx.Graph
) -> Function:
    """It starts out saving what PyTorch's own `backward` pass takes, checkpoints considered."""
    returned = leaves(module.origin.graph.output_node().args)[:outputs]
    passes = TwoPasses(
        module,
        [p for p in module.main.params if not is_primal(p.origin) and "fwd_" not in p.name],
        sum(isinstance(each, fx.Node) for each in returned),
        lambda binding: _is_backward(binding.origin.node),
        lambda var: var.origin in must_save,
    )
    return passes.function({node.name for node in backward.find_nodes(op="placeholder")})


def split(module: Module, planned: Function, outputs: int) -> Passes:
    """Whatever the plan holds across its boundary is saved."""
    mark = Binding("operator.neg", (), [Var(name=_MARK)], {"arg0": 0})
    bindings = [mark if binding.op == BOUNDARY else binding for binding in planned.bindings]
    results = planned.results[: len(module.main.results)]
    module.main = replace(module.main, bindings=bindings, results=results)
    export_in_place(module)
    joint: fx.GraphModule = module.origin
    nodes = [node for node in joint.graph.nodes if node.op != "output"]
    place = next(index for index, node in enumerate(nodes) if node.name == _MARK)
    joint.graph.erase_node(nodes[place])
    forward, backward = nodes[:place], nodes[place + 1 :]
    read = {source for node in backward for source in node.all_input_nodes}
    read.update(
        n for n in leaves(joint.graph.output_node().args)[outputs:] if isinstance(n, fx.Node)
    )
    for tag, side in (("must_be_in_forward", forward), ("must_be_in_backward", backward)):
        for node in side:
            node.meta.pop("partitioner_tag", None)
            if node.op == "call_function" and not isinstance(node.meta.get("val"), int | float):
                node.meta["partitioner_tag"] = tag
    saved = [n for n in forward if n in read and (is_primal(n) or "partitioner_tag" in n.meta)]
    passes: Passes = extract_passes(
        joint,
        [node for node in saved if not isinstance(node.meta.get("val"), SYMBOLIC)],
        [node for node in saved if isinstance(node.meta.get("val"), SYMBOLIC)],
        num_fwd_outputs=outputs,
    )
    return passes
