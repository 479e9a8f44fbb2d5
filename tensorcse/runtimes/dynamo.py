"""What the backends ask of Dynamo about the frame that it is compiling."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo import exc
from torch._dynamo.callback import callback_handler
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, GlobalSource
from torch._dynamo.symbolic_convert import tls

Axis = tuple[str, int]
"""An input by its name, which stays the same when a frame is compiled again, and an axis of it."""


def _output() -> Any:
    """None where a backend is called by hand."""
    return getattr(getattr(tls, "current_tx", None), "output", None)


def frame_notes() -> dict[Any, Any]:
    """They last through all compilations of the frame, until `torch.compiler.reset`."""
    output = _output()
    notes: dict[Any, Any] = {} if output is None else output.frame_state.setdefault(__name__, {})
    return notes


def guard_flag(owner: object, flag: str) -> None:
    """The frame is compiled again once that attribute has changed."""
    if (output := _output()) is not None:
        source = AttrSource(GlobalSource(output.install_global("__tensorcse", owner)), flag)
        install_guard(source.make_guard(GuardBuilder.CONSTANT_MATCH))


def ends_at_a_break(graph: fx.GraphModule) -> bool:
    return bool(getattr(getattr(graph, "compile_subgraph_reason", None), "graph_break", False))


def most_compilations() -> int:
    return int(torch._dynamo.config.recompile_limit)


def input_sizes(graph: fx.GraphModule, inputs: Sequence[Any]) -> dict[Axis, int | torch.SymInt]:
    """Of all but the parameters. An integer input counts as a size."""
    found: dict[Axis, int | torch.SymInt] = {}
    for node, given in zip(graph.graph.find_nodes(op="placeholder"), inputs, strict=False):
        value = node.meta.get("example_value", given)
        if isinstance(value, torch.SymInt):
            found[str(node.target), 0] = value
        elif isinstance(value, torch.Tensor) and not isinstance(given, torch.nn.Parameter):
            found.update(((str(node.target), axis), n) for axis, n in enumerate(value.shape))
    return found


def compiled_call() -> dict[str, Any] | None:
    """A place for notes that lasts as long as the running call of a `torch.compile` function."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "compile_wrapper":
        frame = frame.f_back
    notes: dict[str, Any] | None = frame and frame.f_locals.setdefault(__name__, {})
    return notes


def on_giving_up(listener: Callable[[Any, Mapping[str, Any]], None]) -> None:
    """It gets the backend and its options whenever Dynamo leaves a whole frame uncompiled.

    The backend is never called then. Dynamo's own list of callbacks is emptied by each reset.
    """
    handler: Any = callback_handler
    stock = handler.run_end_callbacks

    def run_end_callbacks(*args: Any) -> None:
        stock(*args)
        frame = inspect.currentframe() if isinstance(sys.exception(), exc.Unsupported) else None
        while frame is not None and frame.f_code.co_name != "_compile":
            frame = frame.f_back
        if frame is not None and not frame.f_locals.get("one_graph"):
            backend = frame.f_locals.get("compiler_fn")
            backend = getattr(backend, "_torchdynamo_orig_backend", backend)
            if isinstance(backend, torch._TorchCompileWrapper):
                listener(backend.compiler_fn, backend.kwargs.get("options", {}))

    handler.run_end_callbacks = run_end_callbacks


def backward_nodes(results: Sequence[object], since: int) -> list[Any]:
    """The autograd nodes of compiled graphs that were made from that sequence number on."""
    pending = [each.grad_fn for each in results if isinstance(each, torch.Tensor)]
    found, seen = [], set()
    while pending:
        node: Any = pending.pop()
        if node is None or node in seen or node._sequence_nr() < since:
            continue
        seen.add(node)
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            found.append(node)
        else:  # a view of a result is made outside the graph
            pending += [following for following, _ in node.next_functions]
    return found


def sequence_number() -> int:
    return int(torch._C._autograd._get_sequence_nr())


def follows_from(value: object, node: Any) -> bool:
    """Whether autograd recorded the making of `value` no earlier than `node`."""
    maker: Any = value.grad_fn if isinstance(value, torch.Tensor) else None
    return maker is not None and bool(maker._sequence_nr() >= node._sequence_nr())


def is_intercepted() -> bool:
    """Whether a dispatch mode is on, as for fake tensors."""
    return bool(torch._C._len_torch_dispatch_stack())
