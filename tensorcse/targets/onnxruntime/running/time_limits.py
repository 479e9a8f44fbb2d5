"""How many seconds one run of an ONNX model may take.

A limit is there to end an endless loop, so it is short only where a loop can be one.
"""

import math
import os
from collections.abc import Mapping
from typing import Any

from onnx import ModelProto, TensorProto

from tensorcse.errors import InputError
from tensorcse.onnx_files.tensors import all_nodes, all_tensors

VARIABLE = "TENSORCSE_RUN_SECONDS"

_INVENTED_LOOP, _REAL_LOOP, _FINITE = 60, 300, 3600
_LEAST_FOR_RESULT, _SLOWDOWN = 60, 100
_COUNTLESS = 2**31 - 1  # exporters write a while loop as this many trips, or more


class InventedFeeds(dict[str, Any]):
    """Inputs that no user gave. A loop that ends on real values may never end on these."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A child gets a plain dict, and is spared importing onnx for this class."""
        return dict, (dict(self),)


def for_original(model: ModelProto, feeds: Mapping[str, Any]) -> float:
    if not _has_while_loop(model):
        return _chosen() or _FINITE
    return _chosen() or (_INVENTED_LOOP if isinstance(feeds, InventedFeeds) else _REAL_LOOP)


def for_result(original_seconds: float) -> float:
    return max(_chosen() or _LEAST_FOR_RESULT, round(_SLOWDOWN * original_seconds))


def for_finite_work() -> float:
    """Such as loading a model."""
    return max(_chosen() or 0, _FINITE)


def _chosen() -> float | None:
    if not (text := os.environ.get(VARIABLE)):
        return None
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise InputError(f"{VARIABLE} is {text!r}, but must be a number of seconds, such as 600")
    return seconds


def _has_while_loop(model: ModelProto) -> bool:
    trips = {node.input[0] for node in all_nodes(model) if node.op_type == "Loop" and node.input}
    if not trips:
        return False
    countless = {"", *(tensor.name for tensor in all_tensors(model) if _is_countless(tensor))}
    for node in all_nodes(model):
        if node.op_type == "Constant" and any(
            max([value.i, *value.ints]) >= _COUNTLESS or _is_countless(value.t)
            for value in node.attribute
        ):
            countless.update(node.output)
    return not trips.isdisjoint(countless)


def _is_countless(tensor: TensorProto) -> bool:
    if tensor.data_type != TensorProto.INT64 or math.prod(tensor.dims) != 1:
        return False
    return max([int.from_bytes(tensor.raw_data, "little"), *tensor.int64_data]) >= _COUNTLESS
