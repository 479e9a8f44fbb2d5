"""The `value_info` of an exported model: always true, and no more telling than saves memory."""

from collections import Counter
from collections.abc import Callable, Mapping

from onnx import FunctionProto, GraphProto, TypeProto, ValueInfoProto

from tensorcse.dialects.onnx import protos
from tensorcse.exporters.onnx_messages import copy_except
from tensorcse.ir import sizes
from tensorcse.ir.program import Atom, Function, Var
from tensorcse.ir.sizes import Size

_LONGEST_SIZE_NAME = 24


class Annotator:
    """Names the sizes of one graph. A value shares names only with its leader."""

    def __init__(
        self, function: Function, new_name: Callable[[str], str], leaders: Mapping[Atom, Atom]
    ) -> None:
        self._leaders, self._new_name = leaders, new_name
        declared = {
            (param, size): dim.dim_param
            for param in function.params
            if isinstance(param.origin, ValueInfoProto)
            for size, dim in zip(
                param.type.shape or (), param.origin.type.tensor_type.shape.dim, strict=False
            )
        }
        # A name on two input axes promises an equality that nothing makes a caller honour.
        axes = Counter(declared.values())
        self._names: dict[tuple[Atom, Size], str] = {
            key: name for key, name in declared.items() if name and axes[name] == 1
        }

    def annotate(self, graph: GraphProto | FunctionProto, var: Var, name: str, known: bool) -> None:
        """`known` says whether the dialect knows the operator that gives `var`."""
        if var.type.dtype is not None and var.type.shape is not None:
            value = graph.value_info.add(name=name)
            self.write_type(var, value.type)
            copy_except(var.origin, value, ("name", "type"))
        elif var.origin is not None and not known:
            # Only the file knows the types that a custom operator gives. No rule relied on them.
            copy_except(var.origin, graph.value_info.add(name=name), ("name",))

    def write_type(self, atom: Atom, proto: TypeProto) -> None:
        leader = self._leaders.get(atom, atom)
        protos.write_type(atom.type, proto, lambda size: self._size_name(leader, size))

    def _size_name(self, leader: Atom, size: Size) -> str:
        if (leader, size) not in self._names:
            factor = None if isinstance(size, int) else size.factor
            text = factor.name if isinstance(factor, sizes.Symbol) else ""
            self._names[leader, size] = self._new_name(text[:_LONGEST_SIZE_NAME] or "size")
        return self._names[leader, size]
