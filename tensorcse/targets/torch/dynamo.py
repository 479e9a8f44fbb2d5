"""What the backends ask of Dynamo about the frame that it is compiling."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from tensorcse.support import torch_private

Axis = tuple[str, int]
"""An input by its name, which stays the same when a frame is compiled again, and an axis of it."""


def _output() -> Any:
    """None where a backend is called by hand."""
    return getattr(getattr(torch_private.dynamo_thread, "current_tx", None), "output", None)


def frame_notes() -> dict[Any, Any]:
    """They last through all compilations of the frame, until `torch.compiler.reset`."""
    output = _output()
    notes: dict[Any, Any] = {} if output is None else output.frame_state.setdefault(__name__, {})
    return notes


def guard_flag(owner: object, flag: str) -> None:
    """The frame is compiled again once that attribute has changed."""
    if (output := _output()) is not None:
        source = torch_private.AttrSource(
            torch_private.GlobalSource(output.install_global("__tensorcse", owner)), flag
        )
        torch_private.install_guard(source.make_guard(torch_private.GuardBuilder.CONSTANT_MATCH))


def ends_at_a_break(graph: fx.GraphModule) -> bool:
    return bool(getattr(getattr(graph, "compile_subgraph_reason", None), "graph_break", False))


def is_last_compilation() -> bool:
    current = torch_private.CompileContext.current_compile_id()
    earlier = current and current.frame_compile_id
    return bool(earlier == torch_private.dynamo_config.recompile_limit - 1)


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
    while frame is not None and frame.f_code.co_name != torch_private.CALLING_FRAME:
        frame = frame.f_back
    notes: dict[str, Any] | None = frame and frame.f_locals.setdefault(__name__, {})
    return notes


def on_giving_up(listener: Callable[[Any, Mapping[str, Any]], None]) -> None:
    """It gets the backend and its options whenever Dynamo leaves a whole frame uncompiled.

    The backend is never called then. Dynamo's own list of callbacks is emptied by each reset.
    """
    stock = torch_private.callback_handler.run_end_callbacks

    def run_end_callbacks(*args: Any) -> None:
        stock(*args)
        frame = (
            inspect.currentframe()
            if isinstance(sys.exception(), torch_private.dynamo_errors.Unsupported)
            else None
        )
        while frame is not None and frame.f_code.co_name != torch_private.COMPILING_FRAME:
            frame = frame.f_back
        if frame is not None and not frame.f_locals.get("one_graph"):
            backend = torch_private.unwrapped_backend(frame.f_locals.get("compiler_fn"))
            if isinstance(backend, torch_private.BackendWrapper):
                listener(backend.compiler_fn, backend.kwargs.get("options", {}))

    torch_private.callback_handler.run_end_callbacks = run_end_callbacks


def backward_nodes(results: Sequence[object], since: int) -> list[Any]:
    """The autograd nodes of the compiled graphs that made these. A view is made outside of them."""
    return [node for node in _history(results, since) if node.name() == "CompiledFunctionBackward"]


def follows_from(values: Sequence[object], node: Any) -> bool:
    return node in _history(values, torch_private.sequence_number(node))


def _history(values: Sequence[object], since: int) -> Iterator[Any]:
    """The autograd nodes that lead to these, from that sequence number on."""
    pending, seen = [each.grad_fn for each in values if isinstance(each, torch.Tensor)], set()
    while pending:
        node: Any = pending.pop()
        if node is not None and node not in seen and torch_private.sequence_number(node) >= since:
            seen.add(node)
            yield node
            if torch_private.sequence_number(node) > since:  # or a step would look at every weight
                pending += [earlier for earlier, _ in node.next_functions]


def is_intercepted() -> bool:
    """Whether a dispatch mode is on, as for fake tensors."""
    return bool(torch_private.count_dispatch_modes())
