"""A model that returns only the outputs, or the slices of them, that its user reads."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np
from onnx import GraphProto, ValueInfoProto, helper, numpy_helper

from tensorcse.errors import InputError
from tensorcse.onnx_files.model import OnnxModel
from tensorcse.onnx_files.reading import naming
from tensorcse.support.text import listed

Index = tuple[int | slice | None, ...]
"""As in NumPy, but None stands for the ellipsis."""

_NUMBER = re.compile(r"[+-]?[0-9]{1,18}")
_END = (1 << 63) - 1
_SLICE_TAKES_OPERANDS = 10  # the opset


def keeping(model: OnnxModel, wanted: str | Sequence[str]) -> OnnxModel:
    """Each is a name such as "logits", or a slice such as "logits[:, -1:]"."""
    texts = [wanted] if isinstance(wanted, str) else wanted
    if not (isinstance(texts, Sequence) and texts and all(isinstance(t, str) for t in texts)):
        raise InputError(f"keep must name outputs, as in 'logits[:, -1:]', not {wanted!r}")
    kept = model.copy()
    graph, chosen = kept.proto.graph, dict[str, Index]()
    outputs = {value.name: value for value in graph.output}
    opset = max(
        (o.version for o in kept.proto.opset_import if o.domain in ("", "ai.onnx")), default=0
    )
    for text in texts:
        with naming(f"cannot keep {text!r}:"):
            name, index = _parse(text, list(outputs))
            if name not in chosen:
                _slice_output(graph, outputs[name], index, opset)
            if chosen.setdefault(name, index) != index:
                raise InputError(f"another slice of {name!r} is kept; give one that holds both")
    for position in reversed(range(len(graph.output))):
        if graph.output[position].name not in chosen:
            del graph.output[position]
    return kept


def _parse(text: str, names: list[str]) -> tuple[str, Index]:
    """Some shells pass quotes on, and a name may itself end in brackets."""
    bare = text.strip().strip("'\"\u2018\u2019\u201c\u201d").strip()
    if whole := next((each for each in (text, bare) if each in names), None):
        return whole, ()
    name, bracket, rest = bare.rpartition("[")
    if (name := name.rstrip() if bracket else bare) not in names:
        raise InputError(f"the model has no output {name!r}; its outputs are {listed(names)}")
    rest = unicodedata.normalize("NFKC", rest).replace("\u2212", "-").replace("\u2013", "-")
    if not rest.endswith("]"):
        raise InputError("its slice needs a closing bracket; a shell needs quotes around it")
    index = tuple(map(_item, rest[:-1].strip().removesuffix(",").split(",")))
    if index.count(None) > 1:
        raise InputError("a slice has at most one '...'")
    return name, index


def _item(text: str) -> int | slice | None:
    parts = [part.strip() for part in text.split(":")]
    if parts == ["..."]:
        return None
    if parts == [""] or len(parts) > 3 or not all(_NUMBER.fullmatch(p) for p in parts if p):
        raise InputError(f"{text.strip()!r} is no index or range, such as 0, -1: or 2:10")
    numbers = [int(part) if part else None for part in parts]
    if len(numbers) == 3 and numbers[2] is not None and numbers[2] < 1:
        raise InputError(f"the step of {text.strip()!r} must be positive")
    return numbers[0] if len(numbers) == 1 else slice(*numbers)


def _slice_output(graph: GraphProto, output: ValueInfoProto, index: Index, opset: int) -> None:
    steps = [(axis, item) for axis, item in _by_axis(output, index) if not _takes_all(item)]
    if not steps:
        return
    if not output.type.HasField("tensor_type") or not opset:
        raise InputError("only a tensor can be sliced, in a model with ONNX's standard operators")
    if any(value.name == output.name for value in graph.input):
        raise InputError("it is an input too, so a slice of it cannot have its name")
    taken = {name for each in _graphs(graph) for name in _defined(each)}
    names = (name for n in count() if (name := f"{output.name}_whole_{n}") not in taken)
    _rename(graph, output.name, value := next(names))

    def constant(number: object) -> str:
        tensor = numpy_helper.from_array(np.array(number, np.int64))
        graph.node.append(helper.make_node("Constant", [], [name := next(names)], value=tensor))
        return name

    # An index drops its axis, so those that count from the same end come after it.
    for axis, item in sorted(steps, key=lambda step: -abs(step[0])):
        source, value = value, next(names)
        if isinstance(item, int):
            node = helper.make_node("Gather", [source, constant(item)], [value], axis=axis)
        else:
            start, stop, step = item.start or 0, _END if item.stop is None else item.stop, item.step
            if opset >= _SLICE_TAKES_OPERANDS:
                operands = [constant([n]) for n in (start, stop, axis, step or 1)]
                node = helper.make_node("Slice", [source, *operands], [value])
            elif step in (None, 1):
                node = helper.make_node(
                    "Slice", [source], [value], starts=[start], ends=[stop], axes=[axis]
                )
            else:
                raise InputError(f"a step needs opset {_SLICE_TAKES_OPERANDS}; convert the model")
        graph.node.append(node)
        _declare(output, axis, item)
    graph.node[-1].output[0] = output.name


def _takes_all(item: int | slice) -> bool:
    return (
        isinstance(item, slice) and not item.start and item.stop is None and item.step in (None, 1)
    )


def _by_axis(output: ValueInfoProto, index: Index) -> Iterator[tuple[int, int | slice]]:
    """Without a declared rank, the axes after an ellipsis count from the end."""
    tensor, given = output.type.tensor_type, len(index) - index.count(None)
    rank = len(tensor.shape.dim) if tensor.HasField("shape") else None
    if rank is not None and given > rank:
        raise InputError(f"it has {given} indices, and the output has {rank} axes")
    for position, item in enumerate(index):
        if item is not None:
            is_late = None in index[:position]
            yield (position - len(index) + (rank or 0) if is_late else position), item


def _declare(output: ValueInfoProto, axis: int, item: int | slice) -> None:
    if not (dims := output.type.tensor_type.shape.dim):
        return
    size = dims[axis].dim_value
    if isinstance(item, int):
        if size > 0 and not -size <= item < size:
            raise InputError(f"{item} is out of range for axis {axis}, of size {size}")
        del dims[axis]
        return
    dims[axis].ClearField("value")
    if size > 0:
        dims[axis].dim_value = len(range(size)[item])
    lengths = [size] if size > 0 else [_END, abs(item.start or 0) + 1, 1]
    if not any(range(length)[item] for length in lengths):
        raise InputError(f"it selects nothing along axis {axis}")


def _graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        for inner in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            yield from _graphs(inner)


def _named(graph: GraphProto) -> list[Any]:
    return [*graph.input, *graph.initializer, *graph.value_info]


def _defined(graph: GraphProto) -> Iterator[str]:
    yield from (each.name for each in _named(graph))
    yield from (name for node in graph.node for name in node.output)


def _rename(main: GraphProto, old: str, new: str) -> None:
    """Everywhere but among the model's outputs."""
    for graph in _graphs(main):
        outputs = () if graph is main else graph.output
        for each in (*_named(graph), *outputs):
            if each.name == old:
                each.name = new
        for names in (names for node in graph.node for names in (node.input, node.output)):
            if old in names:
                names[:] = [new if name == old else name for name in names]
