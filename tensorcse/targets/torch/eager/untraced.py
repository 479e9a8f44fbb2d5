"""What Dynamo's graph needs as it is. Tracing it to ATen gives each in-place operator a result."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import torch
from torch import fx

from tensorcse.dialects.aten import fake_values
from tensorcse.support.torch_private import FakeTensorMode, write_count
from tensorcse.targets.torch.allocations import Counter


def need(graph: fx.GraphModule, inputs: Sequence[Any]) -> int | None:
    """Without workspaces. None if it writes nothing in place, or depends on data."""
    if not any(map(_was_written, graph.graph.nodes)):
        return None
    has_grad = torch.is_grad_enabled()
    casts = {
        d: torch.get_autocast_dtype(d) for d in ("cpu", "cuda") if torch.is_autocast_enabled(d)
    }

    def step() -> int:
        with ExitStack() as stack:
            mode = stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
            given = [
                mode.from_tensor(x) if torch.is_tensor(x) else fake_values.hint(x) for x in inputs
            ]
            torch.set_grad_enabled(has_grad)
            for device, dtype in casts.items():
                stack.enter_context(torch.autocast(device, dtype))
            (counter := Counter("meta")).start(given)
            try:
                outputs = _trained(graph(*given))
                if outputs:
                    ones = list(map(torch.ones_like, outputs))
                    torch.autograd.grad(outputs, _trained(given), ones, allow_unused=True)
            finally:
                rise = counter.stop()
            return rise.peak

    with ThreadPoolExecutor(1) as thread:  # the graph may switch modes, which belong to a thread
        done = thread.submit(step)
    return None if done.exception() else done.result()


def _trained(values: Sequence[Any]) -> list[torch.Tensor]:
    return [each for each in values if torch.is_tensor(each) and each.requires_grad]


def _was_written(node: fx.Node) -> bool:
    """Dynamo has run the graph on its example values, and each write has counted there."""
    value = node.meta.get("example_value")
    if node.op == "placeholder" or not isinstance(value, torch.Tensor):
        return False
    return value.is_inference() or write_count(value) > 0
