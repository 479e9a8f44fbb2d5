"""From the IR back to an ONNX model. Closed functions are nested again by naming their captures."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, MutableMapping, Sequence
from typing import Any, TypeVar

import onnx
from google.protobuf.message import Message
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TensorProto

from tensorcse.dialects.onnx import OnnxDialect, operators, protos
from tensorcse.errors import InputError
from tensorcse.importers.onnx import NOT_UTF8, OnnxOrigin, has_kernel, operator_name
from tensorcse.ir import sizes
from tensorcse.ir.constants import Const
from tensorcse.ir.program import CALLEE, Atom, Binding, Body, Function, Module, Var
from tensorcse.ir.sizes import Size
from tensorcse.onnx_files.model import OnnxModel

_INLINE_BYTES = 1024
_LONGEST_SIZE_NAME = 40
_Names = MutableMapping[Atom, str]
_SizeNames = MutableMapping[Size, str]
M = TypeVar("M", bound=Message)


def export_onnx(module: Module) -> OnnxModel:
    """The module's functions must be closed, as `simplify` leaves them."""
    try:
        return _Exporter(module).model()
    except UnicodeDecodeError as error:
        raise InputError(NOT_UTF8) from error


def _copy_except(source: M | None, target: M, skipped: Iterable[str]) -> M:
    for field, value in source.ListFields() if source is not None else ():
        if field.name in skipped:
            continue
        if isinstance(value, int | float | str | bytes):
            setattr(target, field.name, value)
        elif isinstance(value, Message):
            getattr(target, field.name).CopyFrom(value)
        else:
            getattr(target, field.name).extend(value)
    return target


_GRAPH_CONTENTS = ("node", "initializer", "sparse_initializer", "value_info", "input", "output")
_NODE_NOTES = ("doc_string", "metadata_props", "device_configurations")


class _Namer:
    """Gives each name out once."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = dict.fromkeys(taken, 0)

    def __call__(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._taken[wanted] += 1
            name = f"{wanted}_{self._taken[wanted]}"
        self._taken[name] = 0
        return name


class _Exporter:
    def __init__(self, module: Module) -> None:
        assert isinstance(module.dialect, OnnxDialect)
        self._module, self._dialect = module, module.dialect
        self._origin: OnnxOrigin = module.origin
        self._source = self._origin.model.proto
        proto = _copy_except(self._source, onnx.ModelProto(), ("graph", "functions"))
        self._out = OnnxModel(proto, [], self._origin.model.external)
        graph = self._source.graph
        self._interface = [*(v.name for v in graph.output), *self._origin.pinned]
        self._new_name = _Namer([*(p.name for p in module.main.params), *self._interface])
        self._new_node_name = _Namer()
        declared = (*graph.input, *graph.output)
        self._new_size_name = _Namer(
            d.dim_param for v in declared for d in v.type.tensor_type.shape.dim
        )
        self._constants: dict[Const, str] = {}
        self._functions: dict[Function, FunctionProto] = {}
        self._open_function: FunctionProto | None = None

    def model(self) -> OnnxModel:
        main, source, proto = self._module.main, self._source.graph, self._out.proto
        graph = _copy_except(source, proto.graph, _GRAPH_CONTENTS)
        graph.input.extend(param.origin for param in main.params if param.origin is not None)
        graph.output.extend(source.output)
        for param, default in self._origin.defaults.items():
            self._initializer(default, param.name)
        for name, atom in zip(self._interface, main.results, strict=True):
            if isinstance(atom, Const) and name in self._origin.pinned:
                self._initializer(atom, name)
        proto.functions.extend(filter(has_kernel, self._source.functions))
        stored = {tensor.name for tensor in graph.initializer}
        results = [
            (n, a) for n, a in zip(self._interface, main.results, strict=True) if n not in stored
        ]
        names: _Names = {param: param.name for param in main.params}
        self._fill(graph, main.bindings, results, names, {})
        return self._out

    def _fill(
        self,
        graph: GraphProto | FunctionProto,
        bindings: Sequence[Binding],
        results: Sequence[tuple[str, Atom]],
        names: _Names,
        size_names: _SizeNames,
    ) -> None:
        """Write bindings so that each result has the name that goes with it."""
        wanted: dict[Atom, str] = {atom: name for name, atom in reversed(results)}
        for binding in bindings:
            inputs = [self._name(atom, names) if atom else "" for atom in binding.operands]
            for result in binding.defines():
                names[result] = wanted.get(result) or self._new_name(result.name or "t")
            node = graph.node.add(input=inputs)
            self._node(binding, node, names, size_names)
            for result in binding.defines():
                if result not in wanted:
                    self._annotate(graph, binding, result, names[result], size_names)
        for name, atom in dict(results).items():
            if (actual := self._name(atom, names)) != name:
                graph.node.add(op_type="Identity", input=[actual], output=[name])

    def _node(
        self, binding: Binding, node: NodeProto, names: _Names, size_names: _SizeNames
    ) -> None:
        origin: NodeProto | None = binding.origin
        outputs = [names[result] if result else "" for result in binding.results]
        while (
            outputs and not outputs[-1] and self._dialect.optional_result(binding, len(outputs) - 1)
        ):
            outputs.pop()
        node.output.extend(outputs)
        if binding.op == operators.CALL:
            callee = self._function(binding.bodies[0].function)
            node.op_type, node.domain = callee.name, callee.domain
            if callee.overload:
                node.overload = callee.overload
        elif origin is not None and origin.domain and binding.op.startswith(operator_name(origin)):
            _copy_except(origin, node, ("input", "output", "name", "attribute", *_NODE_NOTES))
        else:
            domain, _, node.op_type = binding.op.rpartition(".")
            if domain:
                node.domain = domain
        for name, value in binding.attrs.items():
            protos.write_attribute(name, value, node.attribute.add(), self._tensor)
        for body in binding.bodies:
            if body.role != CALLEE:
                self._subgraph(body, _graph_slot(node, body), names, size_names)
        if origin is not None:
            if origin.name:
                node.name = self._new_node_name(origin.name)
            if origin.doc_string:
                node.doc_string = origin.doc_string
            node.metadata_props.extend(origin.metadata_props)
            if origin.device_configurations and node.op_type == origin.op_type:
                node.device_configurations.extend(origin.device_configurations)

    def _subgraph(
        self, body: Body, graph: GraphProto, outer: _Names, size_names: _SizeNames
    ) -> None:
        function, captures = body.function, body.captures or ()
        source: GraphProto | None = body.origin and body.origin[1]
        _copy_except(source, graph, _GRAPH_CONTENTS)
        graph.name = graph.name or body.role
        own = len(function.params) - len(captures)
        names: _Names = {
            param: self._name(atom, outer)
            for param, atom in zip(function.params[own:], captures, strict=True)
        }
        inner_sizes = ChainMap({}, size_names)  # a body's own sizes differ from place to place

        def declare(
            values: Any, atoms: Sequence[Atom], declared: Sequence[Any] | None
        ) -> list[str]:
            for index, atom in enumerate(atoms):
                value = values.add()
                if declared is not None:
                    value.CopyFrom(declared[index])
                elif atom.type.dtype is not None:
                    protos.write_type(
                        atom.type, value.type, lambda s: self._size_name(s, inner_sizes)
                    )
                value.name = self._new_name(value.name or atom.name or "t")
            return [value.name for value in values]

        stored = {tensor.name for tensor in source.initializer} if source else set()
        inputs = [value for value in source.input if value.name not in stored] if source else None
        names.update(
            zip(function.params, declare(graph.input, function.params[:own], inputs), strict=False)
        )
        outputs = declare(graph.output, function.results, source.output if source else None)
        results = list(zip(outputs, function.results, strict=True))
        self._fill(graph, function.bindings, results, names, inner_sizes)

    def _function(self, function: Function) -> FunctionProto:
        if function in self._functions:
            return self._functions[function]
        source: FunctionProto = function.origin
        skipped = ("node", "value_info", "input", "output", "attribute_proto", "opset_import")
        proto = _copy_except(source, FunctionProto(), skipped)
        for default in source.attribute_proto:
            value = function.attrs[f"@{default.name}"]
            protos.write_attribute(default.name, value, proto.attribute_proto.add())
        outer = self._new_name, self._constants, self._open_function
        self._new_name, self._constants, self._open_function = _Namer(), {}, FunctionProto()
        names: _Names = {param: self._new_name(param.name) for param in function.params}
        proto.input.extend(names.values())
        proto.output.extend(map(self._new_name, source.output))
        body = FunctionProto()
        self._fill(
            body,
            function.bindings,
            list(zip(proto.output, function.results, strict=True)),
            names,
            {},
        )
        proto.node.extend([*self._open_function.node, *body.node])
        self._new_name, self._constants, self._open_function = outer
        # Rules spoke at the model's opsets, and a call may have moved to another domain.
        proto.opset_import.extend(
            onnx.helper.make_opsetid(*opset) for opset in self._dialect.opsets
        )
        self._functions[function] = proto
        self._out.proto.functions.append(proto)
        imported = {opset.domain for opset in self._out.proto.opset_import}
        if proto.domain not in imported:
            self._out.proto.opset_import.add(
                domain=proto.domain, version=dict(self._dialect.opsets).get(proto.domain, 1)
            )
        return proto

    def _name(self, atom: Atom, names: _Names) -> str:
        if isinstance(atom, Var):
            return names[atom]
        if atom not in self._constants:
            name = self._constants[atom] = self._new_name(atom.name or "c")
            if self._open_function is None:
                self._initializer(atom, name)
            else:
                node = self._open_function.node.add(op_type="Constant", output=[name])
                protos.write_attribute("value", atom, node.attribute.add(), self._tensor)
        return self._constants[atom]

    def _initializer(self, const: Const, name: str) -> None:
        graph = self._out.proto.graph
        if isinstance(const.origin, onnx.SparseTensorProto):
            graph.sparse_initializer.append(const.origin)
            sparse = graph.sparse_initializer[-1]
            sparse.values.name = name
            for part in (sparse.values, sparse.indices):
                if (data := self._origin.model.payload(part)) is not None:
                    self._out.attach(part, data)
            return
        tensor = graph.initializer.add()
        self._tensor(const, tensor)
        tensor.name = name
        if self._source.ir_version < 4:
            protos.write_type(const.type, graph.input.add(name=name).type, str)

    def _tensor(self, const: Const, tensor: TensorProto) -> None:
        origin = const.origin
        held = origin is not None and origin.data_location != TensorProto.EXTERNAL
        if held or const.data is None or const.nbytes <= _INLINE_BYTES:
            protos.write_constant(const, tensor)
            return
        if origin is None:
            protos.describe_constant(const, tensor)
        else:
            tensor.CopyFrom(origin)
        self._out.attach(tensor, const.data)

    def _annotate(
        self,
        graph: GraphProto | FunctionProto,
        binding: Binding,
        var: Var,
        name: str,
        size_names: _SizeNames,
    ) -> None:
        if self._open_function is not None:
            return  # its types depend on the caller
        if var.type.dtype is not None and var.type.shape is not None:
            value = graph.value_info.add(name=name)
            protos.write_type(var.type, value.type, lambda size: self._size_name(size, size_names))
            _copy_except(var.origin, value, ("name", "type"))
        elif var.origin is not None and not self._dialect.knows(binding.op):
            # Only the file knows the types that a custom operator gives. No rule relied on them.
            _copy_except(var.origin, graph.value_info.add(name=name), ("name",))

    def _size_name(self, size: Size, size_names: _SizeNames) -> str:
        if size not in size_names:
            factor = None if isinstance(size, int) else size.factor
            text = factor.name if isinstance(factor, sizes.Symbol) else ""
            size_names[size] = self._new_size_name(text[:_LONGEST_SIZE_NAME] or "size")
        return size_names[size]


def _graph_slot(node: NodeProto, body: Body) -> GraphProto:
    if body.origin is None or body.origin[0] == AttributeProto.GRAPH:
        return node.attribute.add(name=body.role, type=AttributeProto.GRAPH).g
    if not node.attribute or node.attribute[-1].name != body.role:
        node.attribute.add(name=body.role, type=AttributeProto.GRAPHS)
    return node.attribute[-1].graphs.add()
