"""Guides PyTorch's split of a joint graph into a forward and a backward pass."""

from __future__ import annotations

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from tensorcse.runtimes.fake_values import leaves, share_storage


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
