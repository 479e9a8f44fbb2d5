"""Keeps batch and length merged between two matmuls, so that a region can cut along both.

    h = view(x @ w, [b, n, 256])          h = x @ w
    y = view(gelu(h), [b*n, 256]) @ v  →  y = gelu(h) @ v

A piece of the b*n rows is no block of [b, n], and with dynamic sizes cannot be aligned to one.
"""

import math
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from tensorcse.dialects.aten import calls, fake_values, tables
from tensorcse.dialects.aten.operators import target_name


def keep_rows_merged(graph: fx.Graph) -> None:
    schemas = calls.Schemas()

    def name(node: fx.Node) -> str:
        schema = schemas[target_name(node.target) or ""]
        is_pointwise = schema is not None and tables.is_pointwise(schema)
        if schema is None or "nondeterministic_seeded" in schema.tags or schema.name.endswith("_"):
            return ""
        return "pointwise" if is_pointwise else schema.name

    reshapes = {node for node in graph.nodes if name(node) in tables.RESHAPES}
    splits = {node for node in reshapes if _is_merged(_value(node.args[0]), _value(node))}
    merges = {node for node in reshapes if _is_merged(_value(node), _value(node.args[0]))}
    between = {n: None for n in graph.nodes if splits and name(n) == "pointwise" and _is_dense(n)}

    def fits(node: fx.Node) -> bool:
        shape = _value(node).shape
        wide = [each for each in node.all_input_nodes if _rank(each) > min(len(shape) - 2, 1)]
        return (
            any(_rank(each) > 2 for each in wide)
            and all(each in splits or each in between for each in wide)
            and all(_equal(_value(each).shape[:-1], shape[:-1]) for each in wide)
            and all(user in merges or user in between for user in node.users)
        )

    pending = list(between)
    while pending:
        if (node := pending.pop()) in between and not fits(node):
            del between[node]
            pending += [*node.all_input_nodes, *node.users]
    mode = fake_values.find_mode(graph)
    for node in between:
        for operand in splits.intersection(node.all_input_nodes):
            node.replace_input_with(operand, operand.all_input_nodes[0])
        fake_values.set_value(node, fake_values.evaluate(node, mode))
        for user in merges.intersection(node.users):
            fake_values.set_value(user, fake_values.evaluate(user, mode))


def _value(node: Any) -> Any:
    return node.meta.get("val")


def _rank(node: fx.Node) -> int:
    return value.dim() if isinstance(value := _value(node), torch.Tensor) else 0


def _equal(first: Any, second: Any) -> bool:
    return len(first) == len(second) and statically_known_true(sym_eq(tuple(first), tuple(second)))


def _is_dense(node: fx.Node) -> bool:
    return isinstance(value := _value(node), torch.Tensor) and fake_values.is_dense(value)


def _is_merged(matrix: Any, whole: Any) -> bool:
    """Whether `matrix` is `whole` with all axes but the last as one, of a dynamic size."""
    if not all(isinstance(each, torch.Tensor) for each in (matrix, whole)) or whole.dim() < 3:
        return False
    merged = math.prod(whole.shape[:-1]), whole.shape[-1]
    is_dynamic = isinstance(merged[0], torch.SymInt)
    return is_dynamic and _equal(matrix.shape, merged) and fake_values.is_dense(matrix)
