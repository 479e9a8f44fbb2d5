"""What the operators that read an input say about its values and sizes."""

from collections import defaultdict
from collections.abc import Iterator

from onnx import ModelProto, NodeProto

from tensorcse.onnx_files.tensors import all_nodes

_KEEP_SHAPE = frozenset(
    {"Cast", "DequantizeLinear", "DynamicQuantizeLinear", "Identity", "QuantizeLinear"}
)
_KEEP_VALUES = frozenset(
    {"Cast", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze"}
    | {"Tile", "Transpose", "Unsqueeze"}
)
_LOOKUPS = frozenset({"Gather", "GatherBlockQuantized", "GatherElements"})


class Uses:
    """Guesses only: a trial run of the original has the last word."""

    def __init__(self, model: ModelProto) -> None:
        self._readers: dict[str, list[NodeProto]] = defaultdict(list)
        self._weights = {tensor.name: tuple(tensor.dims) for tensor in model.graph.initializer}
        self.downsamples = False
        for node in all_nodes(model):
            for name in node.input:
                self._readers[name].append(node)
            if node.op_type == "Constant" and node.attribute and node.output:
                self._weights[node.output[0]] = tuple(node.attribute[0].t.dims)
            elif node.op_type in _KEEP_SHAPE and node.input and node.input[0] in self._weights:
                self._weights[node.output[0]] = self._weights[node.input[0]]
            self.downsamples |= any(
                attribute.name == "strides" and max(attribute.ints, default=1) > 1
                for attribute in node.attribute
            )

    def table_rows(self, name: str) -> int | None:
        """The rows of the shortest table in which the input's values are looked up."""
        rows = []
        for node, value in self._reach(name, _KEEP_VALUES):
            if node.op_type in _LOOKUPS and node.input[1:2] == [value]:
                dims, axis = self._weights.get(node.input[0], ()), _integer(node, "axis", 0)
                if -len(dims) <= axis < len(dims):
                    rows.append(dims[axis])
        return min(rows, default=None)

    def forced_sizes(self, name: str, rank: int) -> dict[int, int]:
        """By axis, the sizes that a weight dictates, such as the channels of a convolution."""
        forced = {}
        for node, value in self._reach(name, _KEEP_SHAPE):
            weight = self._weights.get(node.input[1], ()) if len(node.input) > 1 else ()
            if node.input[0] != value or not weight:
                continue
            if node.op_type in ("Conv", "ConvInteger") and len(weight) > 1:
                forced[1] = weight[1] * _integer(node, "group", 1)
            elif node.op_type in ("MatMul", "MatMulInteger"):
                forced[rank - 1] = weight[-2:][0]
            elif node.op_type == "Gemm":
                forced[rank - 1 - _integer(node, "transA", 0)] = weight[
                    -_integer(node, "transB", 0)
                ]
            elif node.op_type in ("Add", "Div", "LayerNormalization", "Mul", "Sub"):
                forced |= {i: n for i, n in enumerate(weight, rank - len(weight)) if n != 1}
        return forced

    def _reach(self, name: str, through: frozenset[str]) -> Iterator[tuple[NodeProto, str]]:
        """Each node that reads the input, directly or `through` others, and the name it reads."""
        pending, seen = [name], {name}
        while pending:
            value = pending.pop()
            for node in self._readers.get(value, ()):
                yield node, value
                if node.op_type in through and node.input[0] == value:
                    outputs = node.output if node.op_type == "Split" else node.output[:1]
                    pending += [output for output in outputs if output not in seen]
                    seen.update(outputs)


def _integer(node: NodeProto, name: str, default: int) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), default)
