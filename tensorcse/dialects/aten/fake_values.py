"""The fake tensors and symbolic numbers that describe the nodes of an FX graph."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from tensorcse.support import torch_private

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
Symbolic = torch.SymInt | torch.SymFloat | torch.SymBool


def leaves(value: object) -> list[Any]:
    found: list[Any] = torch_private.tree_leaves(value)
    return found


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    return torch_private.tree_map_only(Tensor, function, value)


def is_strided(value: Tensor) -> bool:
    """Whether sizes, strides and an offset say all about where its elements lie."""
    plain = type(value) in (torch_private.FakeTensor, Tensor, torch.nn.Parameter)
    return plain and value.layout is torch.strided and not (value.is_nested or value.is_quantized)


def is_dense(tensor: Tensor) -> bool:
    """Unlike `is_contiguous`, this adds no guard."""
    return is_strided(tensor) and all(
        statically_known_true(size == 1)
        or statically_known_true(tensor.stride(axis) == math.prod(tensor.shape[axis + 1 :]))
        for axis, size in enumerate(tensor.shape)
    )


def share_storage(a: object, b: object) -> bool:
    if not (isinstance(a, Tensor) and isinstance(b, Tensor) and is_strided(a) and is_strided(b)):
        return False
    return torch_private.storage_address(a) == torch_private.storage_address(b)


def expression(number: Symbolic) -> Any:
    """Its SymPy form. What is known of data-dependent symbols holds only after an assertion."""
    written = torch_private.as_written(number)
    return written if data_dependent(written) else number.node.expr


def hint(number: object) -> int | None:
    """The value of a size in the example, unless it depends on data."""
    value = number.node.hint if isinstance(number, torch.SymInt) else number
    return value if isinstance(value, int) else None


def guard(condition: bool | torch.SymBool) -> bool:
    """Asking makes the compiled code depend on the answer."""
    return bool(condition)


def data_dependent(expression: Any) -> list[Any]:
    return list(free_unbacked_symbols(expression))


def lower_bound(symbol: Any, number: Symbolic) -> float:
    """The least value that was assumed for a symbol of `number` before the graph runs."""
    node: Any = number.node
    bounds = node.shape_env.var_to_range.get(symbol)
    if bounds is None or data_dependent(symbol) or not bounds.lower.is_Integer:
        return float("-inf")
    return int(bounds.lower)


def symbols(value: object) -> Iterator[Any]:
    for leaf in leaves(value):
        numbers = [leaf]
        if isinstance(leaf, Tensor) and is_strided(leaf):
            numbers = [*leaf.shape, *leaf.stride(), leaf.storage_offset()]
        for number in numbers:
            if isinstance(number, SYMBOLIC):
                yield from sorted(expression(number).free_symbols, key=str)


def find_mode(graph: fx.Graph) -> torch_private.FakeTensorMode:
    values = (leaf for node in graph.nodes for leaf in leaves(node.meta.get("val")))
    found = next(
        (value.fake_mode for value in values if isinstance(value, torch_private.FakeTensor)), None
    )
    return found or torch_private.FakeTensorMode()


def evaluate(node: fx.Node, mode: torch_private.FakeTensorMode) -> Any:
    """Run a call on the fake values of its inputs, without narrowing the sizes that it accepts."""

    def value(source: fx.Node) -> Any:
        if source.op == "get_attr" and "val" not in source.meta:
            found = getattr(source.graph.owning_module, str(source.target))
            return mode.from_tensor(found, static_shapes=True) if torch.is_tensor(found) else found
        return source.meta["val"]

    assert callable(node.target)
    with tracing(mode):
        return node.target(*fx.map_arg(node.args, value), **fx.map_arg(node.kwargs, value))


@contextmanager
def tracing(mode: torch_private.FakeTensorMode) -> Iterator[None]:
    """Operators give fake values, and add no guard."""
    with ExitStack() as stack:
        for context in (
            mode,
            torch_private.enable_python_dispatcher(),
            torch_private.DisableAutocast(),
        ):
            stack.enter_context(context)
        if mode.shape_env is not None:
            stack.enter_context(mode.shape_env.suppress_guards())
        stack.enter_context(torch.no_grad())
        yield


def set_value(node: fx.Node, value: object) -> None:
    node.meta["val"] = value
    node.meta.pop("tensor_meta", None)
    if isinstance(value, Tensor) and is_strided(value):
        node.meta["tensor_meta"] = torch_private.extract_tensor_metadata(
            value, include_contiguity=False
        )
