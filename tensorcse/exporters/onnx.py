"""From the IR back to an ONNX model. Closed functions are nested again by naming their captures."""

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TensorProto

from tensorcse.dialects.onnx import OnnxDialect, operators, protos
from tensorcse.errors import InputError
from tensorcse.exporters.onnx_annotations import Annotator
from tensorcse.exporters.onnx_messages import copy_except
from tensorcse.importers.onnx import NOT_UTF8, OnnxOrigin, has_kernel, operator_name
from tensorcse.ir.constants import Const
from tensorcse.ir.program import CALLEE, Atom, Binding, Body, Function, Module, Var
from tensorcse.onnx_files.model import OnnxModel

_INLINE_BYTES = 1024
_Names = MutableMapping[Atom, str]


Order = Callable[[Sequence[Binding]], Sequence[Binding]]
Leaders = Callable[[Function], Mapping[Atom, Atom]]


def to_onnx(module: Module, order: Order, leaders: Leaders) -> OnnxModel:
    """The module's functions must be closed, as `simplify` leaves them.

    Args:
        order: In which a function's bindings are written.
        leaders: For each value of a function that takes its size names from another, that other.
    """
    try:
        return _Exporter(module, order, leaders).model()
    except UnicodeDecodeError as error:
        raise InputError(NOT_UTF8) from error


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
    def __init__(self, module: Module, order: Order, leaders: Leaders) -> None:
        assert isinstance(module.dialect, OnnxDialect)
        self._module, self._dialect = module, module.dialect
        self._order, self._leaders = order, leaders
        self._origin: OnnxOrigin = module.origin
        self._source = self._origin.model.proto
        proto = copy_except(self._source, onnx.ModelProto(), ("graph", "functions"))
        self._out = OnnxModel(proto, [], self._origin.model.external)
        graph = self._source.graph
        self._interface = [*(v.name for v in graph.output), *self._origin.pinned]
        params = [param.name for param in module.main.params]
        self._new_name = _Namer([*params, *self._interface, *_training_names(self._source)])
        self._new_node_name = _Namer()
        declared = (*graph.input, *graph.output)
        self._new_size_name = _Namer(
            d.dim_param for v in declared for d in v.type.tensor_type.shape.dim
        )
        self._constants: dict[Const, str] = {}
        self._homes: dict[str, GraphProto] = {}
        self._functions: dict[Function, FunctionProto] = {}
        self._open_function: FunctionProto | None = None

    def model(self) -> OnnxModel:
        main, source, proto = self._module.main, self._source.graph, self._out.proto
        graph = copy_except(source, proto.graph, _GRAPH_CONTENTS)
        graph.input.extend(param.origin for param in main.params if param.origin is not None)
        graph.output.extend(source.output)
        for param, default in self._origin.defaults.items():
            self._initializer(default, param.name, graph)
        interface = dict(zip(self._interface, main.results, strict=True))
        for name in self._origin.pinned:
            if isinstance(atom := interface[name], Const):
                del interface[name]
                if self._constants.setdefault(atom, name) == name:
                    self._homes[name] = graph
                else:
                    self._initializer(atom, name, graph)
        proto.functions.extend(filter(has_kernel, self._source.functions))
        results = list(interface.items())
        names: _Names = {param: param.name for param in main.params}
        self._fill(graph, main, results, names, self._annotator(main))
        self._store_constants()
        return self._out

    def _annotator(self, function: Function) -> Annotator:
        return Annotator(function, self._new_size_name, self._leaders(function))

    def _store_constants(self) -> None:
        """A session keeps two more copies of a subgraph's initializers, so no weight moves in."""
        on_top = {tensor.name for tensor in self._source.graph.initializer}
        nodes = self._source.graph.node
        on_top.update(name for n in nodes if n.op_type == "Constant" for name in n.output)
        for const, name in self._constants.items():
            if (home := self._homes.get(name)) is not None:
                was_nested = const.origin is not None and const.name not in on_top
                stays = was_nested or const.nbytes <= _INLINE_BYTES
                self._initializer(const, name, home if stays else self._out.proto.graph)

    def _fill(
        self,
        graph: GraphProto | FunctionProto,
        function: Function,
        results: Sequence[tuple[str, Atom]],
        names: _Names,
        annotator: Annotator | None,
    ) -> None:
        """Write bindings so that each result has the name that goes with it."""
        wanted: dict[Atom, str] = {atom: name for name, atom in reversed(results)}
        for binding in self._order(function.bindings):
            inputs = [self._name(atom, names) if atom else "" for atom in binding.operands]
            for result in binding.defines():
                names[result] = wanted.get(result) or self._new_name(result.name or "t")
            self._note_reads(graph, inputs)
            self._node(binding, graph.node.add(input=inputs), names)
            for result in binding.defines():
                # The types within a named function depend on its caller.
                if annotator and self._open_function is None and result not in wanted:
                    annotator.annotate(
                        graph, result, names[result], self._dialect.knows(binding.op)
                    )
        for name, atom in dict(results).items():
            if (actual := self._name(atom, names)) != name:
                self._note_reads(graph, [actual])
                graph.node.add(op_type="Identity", input=[actual], output=[name])
                if self._dialect.opset:  # which the model may have left to its functions
                    self._import_domain("")

    def _note_reads(self, graph: GraphProto | FunctionProto, names: Iterable[str]) -> None:
        """A constant's home is the one graph that reads it, where fusions look, else main."""
        if isinstance(graph, GraphProto) and self._open_function is None:
            for name in names:
                if self._homes.setdefault(name, graph) is not graph:
                    self._homes[name] = self._out.proto.graph

    def _node(self, binding: Binding, node: NodeProto, names: _Names) -> None:
        origin: NodeProto | None = binding.origin
        outputs = [names[result] if result else "" for result in binding.results]
        while (
            outputs and not outputs[-1] and self._dialect.optional_result(binding, len(outputs) - 1)
        ):
            outputs.pop()
        node.output.extend(outputs)
        if operator := self._dialect.operator(binding.op):  # a Loop lists its omitted condition
            node.input.extend([""] * (operator.schema.min_input - len(node.input)))
        if binding.op == operators.CALL:
            callee = self._function(binding.bodies[0].function)
            node.op_type, node.domain = callee.name, callee.domain
            if callee.overload:
                node.overload = callee.overload
        elif origin is not None and origin.domain and binding.op.startswith(operator_name(origin)):
            copy_except(origin, node, ("input", "output", "name", "attribute", *_NODE_NOTES))
        else:
            domain, _, node.op_type = binding.op.rpartition(".")
            if domain:
                node.domain = domain
        for name, value in binding.attrs.items():
            protos.write_attribute(name, value, node.attribute.add(), self._tensor)
        for body in binding.bodies:
            if body.role != CALLEE:
                self._subgraph(body, _graph_slot(node, body), names)
        if origin is not None:
            if origin.name:
                node.name = self._new_node_name(origin.name)
            if origin.doc_string:
                node.doc_string = origin.doc_string
            node.metadata_props.extend(origin.metadata_props)
            if origin.device_configurations and node.op_type == origin.op_type:
                node.device_configurations.extend(origin.device_configurations)

    def _subgraph(self, body: Body, graph: GraphProto, outer: _Names) -> None:
        function, captures = body.function, body.captures or ()
        source: GraphProto | None = body.origin and body.origin[1]
        copy_except(source, graph, _GRAPH_CONTENTS)
        graph.name = graph.name or body.role
        own = len(function.params) - len(captures)
        names: _Names = {
            param: self._name(atom, outer)
            for param, atom in zip(function.params[own:], captures, strict=True)
        }
        annotator = self._annotator(function)

        def declare(
            values: Any, atoms: Sequence[Atom], declared: Sequence[Any] | None
        ) -> list[str]:
            for index, atom in enumerate(atoms):
                value = values.add()
                if declared is not None:
                    value.CopyFrom(declared[index])
                elif atom.type.dtype is not None:
                    annotator.write_type(atom, value.type)
                value.name = self._new_name(value.name or atom.name or "t")
            return [value.name for value in values]

        stored = {tensor.name for tensor in source.initializer} if source else set()
        inputs = [value for value in source.input if value.name not in stored] if source else None
        names.update(
            zip(function.params, declare(graph.input, function.params[:own], inputs), strict=False)
        )
        outputs = declare(graph.output, function.results, source.output if source else None)
        results = list(zip(outputs, function.results, strict=True))
        self._fill(graph, function, results, names, annotator)

    def _function(self, function: Function) -> FunctionProto:
        if function in self._functions:
            return self._functions[function]
        source: FunctionProto = function.origin
        skipped = ("node", "value_info", "input", "output", "attribute_proto", "opset_import")
        proto = copy_except(source, FunctionProto(), skipped)
        for default in source.attribute_proto:
            value = function.attrs[f"@{default.name}"]
            protos.write_attribute(default.name, value, proto.attribute_proto.add())
        outer = self._new_name, self._constants, self._open_function
        self._new_name, self._constants, self._open_function = _Namer(), {}, FunctionProto()
        names: _Names = {param: self._new_name(param.name) for param in function.params}
        proto.input.extend(names.values())
        proto.output.extend(map(self._new_name, source.output))
        body = FunctionProto()
        results = list(zip(proto.output, function.results, strict=True))
        self._fill(body, function, results, names, None)
        proto.node.extend([*self._open_function.node, *body.node])
        self._new_name, self._constants, self._open_function = outer
        # Rules spoke at the model's opsets, and a call may have moved to another domain.
        proto.opset_import.extend(
            onnx.helper.make_opsetid(*opset) for opset in self._dialect.opsets
        )
        self._functions[function] = proto
        self._out.proto.functions.append(proto)
        self._import_domain(proto.domain)
        return proto

    def _import_domain(self, domain: str) -> None:
        imports = self._out.proto.opset_import
        if all((opset.domain or "ai.onnx") != (domain or "ai.onnx") for opset in imports):
            imports.add(domain=domain, version=dict(self._dialect.opsets).get(domain, 1))

    def _name(self, atom: Atom, names: _Names) -> str:
        if isinstance(atom, Var):
            return names[atom]
        if atom not in self._constants:
            name = self._constants[atom] = self._new_name(atom.name or "c")
            if self._open_function is not None:
                node = self._open_function.node.add(op_type="Constant", output=[name])
                protos.write_attribute("value", atom, node.attribute.add(), self._tensor)
        return self._constants[atom]

    def _initializer(self, const: Const, name: str, graph: GraphProto) -> None:
        if self._source.ir_version < 4:  # it would have to be an input of its graph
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


def _training_names(model: onnx.ModelProto) -> Iterator[str]:
    """A training step runs as one graph with the model's, so the two share their names."""
    for training in model.training_info:
        step = training.algorithm
        yield from (value.name for value in step.input)
        yield from (tensor.name for tensor in step.initializer)
        yield from (name for node in step.node for name in node.output)


def _graph_slot(node: NodeProto, body: Body) -> GraphProto:
    if body.origin is None or body.origin[0] == AttributeProto.GRAPH:
        return node.attribute.add(name=body.role, type=AttributeProto.GRAPH).g
    if not node.attribute or node.attribute[-1].name != body.role:
        node.attribute.add(name=body.role, type=AttributeProto.GRAPHS)
    return node.attribute[-1].graphs.add()
