"""Where a model holds nodes and tensors, and how large a tensor is."""

import math
import re
from collections.abc import Iterable, Iterator

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto

LARGE_BYTES = 1024
"""Smaller tensors always live in the protobuf, where shape inference can read them."""

MAX_NODES = 1_000_000
"""In all graphs together, where a local function counts at each call, as runtimes expand it."""
TOO_MANY_NODES = f"has more than {MAX_NODES:,} nodes, with each call of a function counted in full"

_BITS = {TensorProto.FLOAT: 32, TensorProto.DOUBLE: 64, TensorProto.BOOL: 8} | {
    number: int(digits[0])
    for name, number in TensorProto.DataType.items()
    if (digits := re.search(r"\d+", name))
}
_PLAIN_ATTRIBUTES = frozenset(
    AttributeProto.AttributeType.Value(kind + plural)
    for kind in ("FLOAT", "INT", "STRING")
    for plural in ("", "S")
)

Stored = TensorProto | SparseTensorProto


def raw_size(tensor: TensorProto) -> int | None:
    """The bytes that type and shape call for, or None if the type has no fixed width."""
    bits = _BITS.get(tensor.data_type)
    return None if bits is None else (math.prod(tensor.dims) * bits + 7) // 8


def stored_tensors(model: ModelProto) -> Iterator[Stored]:
    """Every dense and sparse tensor, at any depth."""
    yield from _in_graph(model.graph)
    for function in model.functions:
        yield from _in_attributes(function.attribute_proto)
        for node in function.node:
            yield from _in_attributes(node.attribute)
    for training in model.training_info:
        yield from _in_graph(training.initialization)
        yield from _in_graph(training.algorithm)


def dense_parts(stored: Stored) -> tuple[TensorProto, ...]:
    return (stored,) if isinstance(stored, TensorProto) else (stored.values, stored.indices)


def all_tensors(model: ModelProto) -> Iterator[TensorProto]:
    """Every TensorProto, the values and indices of sparse tensors among them."""
    for stored in stored_tensors(model):
        yield from dense_parts(stored)


def all_nodes(model: ModelProto) -> Iterator[NodeProto]:
    """The nodes of the main graph, then those of subgraphs and functions."""
    scopes = [model.graph.node, *(function.node for function in model.functions)]
    for nodes in scopes:  # grows while it is walked
        for node in nodes:
            yield node
            for attribute in node.attribute:
                if attribute.type not in _PLAIN_ATTRIBUTES:
                    scopes += [graph.node for graph in (attribute.g, *attribute.graphs)]


def _in_graph(graph: GraphProto) -> Iterator[Stored]:
    yield from graph.initializer
    yield from graph.sparse_initializer
    yield from _in_attributes(attribute for node in graph.node for attribute in node.attribute)


def _in_attributes(attributes: Iterable[AttributeProto]) -> Iterator[Stored]:
    for attribute in attributes:
        if attribute.type in _PLAIN_ATTRIBUTES:
            continue
        for field, value in attribute.ListFields():
            if field.name in ("t", "sparse_tensor"):
                yield value
            elif field.name in ("tensors", "sparse_tensors"):
                yield from value
            elif field.name in ("g", "graphs"):
                for graph in [value] if field.name == "g" else value:
                    yield from _in_graph(graph)
