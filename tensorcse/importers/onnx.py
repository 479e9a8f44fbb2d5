"""From an ONNX model to the IR. What the IR has no place for stays in each object's `origin`."""

import graphlib
import math
from collections import ChainMap
from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TensorProto

from tensorcse.dialects.onnx import OnnxDialect, operators, protos
from tensorcse.errors import InputError
from tensorcse.ir import sizes
from tensorcse.ir.constants import NUMPY_DTYPES, Const
from tensorcse.ir.program import CALLEE, Atom, Binding, Body, Function, Module, Var
from tensorcse.ir.types import Type
from tensorcse.onnx_files.model import OnnxModel
from tensorcse.onnx_files.tensors import MAX_NODES, TOO_MANY_NODES

MAX_NESTING = 64
"""How deep subgraphs and calls of local functions may be nested."""

NOT_UTF8 = "the model is damaged: it holds a name that is not UTF-8"
"""Protobuf hands such a string over as bytes."""

_RUNTIME_DOMAINS = (*operators.STANDARD_DOMAINS, "ai.onnx", "com.microsoft")
_CONSTANT_DTYPES = {"value_float": "float32", "value_int": "int64"}
_Scope = MutableMapping[str, Atom]


@dataclass
class OnnxOrigin:
    """What export needs beyond the program.

    Attributes:
        defaults: Initializers that a caller or a training step may replace, and so are parameters.
        pinned: Names that other parts of the model refer to; they follow the outputs in `results`.
    """

    model: OnnxModel
    defaults: dict[Var, Const]
    pinned: list[str]


class _Callee(NamedTuple):
    """What a call adds to the nesting and to the nodes."""

    function: Function
    depth: int
    nodes: int


def import_onnx(model: OnnxModel) -> Module:
    return _Importer(model).module()


def operator_name(node: NodeProto) -> str:
    domain = node.domain
    if not (isinstance(domain, str) and isinstance(node.op_type, str)):
        raise InputError(NOT_UTF8)
    if domain in ("", "ai.onnx"):
        return node.op_type if node.op_type != operators.CALL else f".{node.op_type}"
    return f"{domain}.{node.op_type}"


class _Importer:
    def __init__(self, model: OnnxModel) -> None:
        self._model, proto = model, model.proto
        imports = [*(o for f in proto.functions for o in f.opset_import), *proto.opset_import]
        opsets = {("" if o.domain == "ai.onnx" else o.domain): o.version for o in imports}
        self._dialect = OnnxDialect(tuple(opsets.items()))
        # A runtime prefers its own kernel to a function of the same name.
        self._definitions = {
            (f.domain, f.name, f.overload): f for f in proto.functions if not has_kernel(f)
        }
        self._functions: dict[tuple[str, str, str], _Callee | None] = {}
        self._depth = self._deepest = self._nodes = 0

    def module(self) -> Module:
        proto = self._model.proto
        graph = proto.graph
        scope: _Scope = {}
        constants = self._initializers(graph)
        params, defaults = [], {}
        for value in graph.input:
            # Before IR version 4 every initializer had to be listed as an input.
            if proto.ir_version >= 4 or value.name not in constants:
                params.append(Var(_input_type(value), value.name, value))
        trained = {
            b.key
            for t in proto.training_info
            for b in (*t.update_binding, *t.initialization_binding)
        }
        inputs = {param.name for param in params}
        params += [
            Var(c.type._replace(contents=None), n)
            for n, c in constants.items()
            if n in trained - inputs
        ]
        for param in params:
            _define(scope, param.name, param)
            if param.name in constants:
                defaults[param] = constants.pop(param.name)
        scope.update(constants)
        bindings = self._bindings(graph.node, graph.value_info, scope)
        outputs = [value.name for value in graph.output]
        pinned = [name for name in dict.fromkeys(_mentioned(proto)) if name in scope]
        results = [_find(scope, name) for name in outputs + pinned]
        main = Function(params, bindings, results, name="main", origin=graph)
        return Module(self._dialect, main, OnnxOrigin(self._model, defaults, pinned))

    def _constant(self, tensor: TensorProto) -> Const:
        try:
            data = self._model.payload(tensor)
            dtype = protos.DTYPES.get(tensor.data_type)
            if dtype in NUMPY_DTYPES and (data or tensor.HasField("raw_data")):
                nbytes = data.nbytes if data else len(tensor.raw_data)
                if nbytes != math.prod(tensor.dims) * np.dtype(dtype).itemsize:
                    raise ValueError(f"{nbytes} bytes do not fill the shape {list(tensor.dims)}")
            return protos.constant(tensor, data)
        except (ValueError, TypeError, KeyError) as error:
            raise InputError(f"tensor {tensor.name!r} is damaged: {error}") from error

    def _initializers(self, graph: GraphProto) -> dict[str, Const]:
        constants = {tensor.name: self._constant(tensor) for tensor in graph.initializer}
        for sparse in graph.sparse_initializer:
            type = Type(protos.DTYPES.get(sparse.values.data_type), tuple(sparse.dims))
            constants[sparse.values.name] = Const(type, None, sparse.values.name, sparse)
        return constants

    def _bindings(
        self, nodes: Sequence[NodeProto], annotations: Iterable[onnx.ValueInfoProto], scope: _Scope
    ) -> list[Binding]:
        self._count(len(nodes))
        notes = {value.name: value for value in annotations}
        bindings = []
        for node in _in_order(nodes):
            op = operator_name(node)
            if op == "Constant" and (const := self._constant_node(node)) is not None:
                _define(scope, node.output[0], const)
                continue
            operands = [_find(scope, name) if name else None for name in node.input]
            while operands and operands[-1] is None:
                operands.pop()
            attrs = {}
            bodies: list[Body] = []
            for attribute in node.attribute:
                if (
                    attribute.type in (AttributeProto.GRAPH, AttributeProto.GRAPHS)
                    and not attribute.ref_attr_name
                ):
                    bodies += self._subgraphs(attribute, scope)
                else:
                    attrs[attribute.name] = protos.attribute_value(attribute, self._constant)
            if bodies:
                bodies.sort(key=lambda body: body.role != "then_branch")
            key = (node.domain, node.op_type, node.overload) if self._definitions else None
            if key is not None and key in self._definitions:
                op, bodies = operators.CALL, [Body(CALLEE, self._function(key), ()), *bodies]
            elif node.overload:
                op = f"{op}:{node.overload}"
            results = [
                Var(name=name, origin=notes.get(name)) if name else None for name in node.output
            ]
            for result in results:
                if result is not None:
                    _define(scope, result.name, result)
            bindings.append(Binding(op, tuple(operands), results, attrs, bodies, node))
        return bindings

    def _constant_node(self, node: NodeProto) -> Const | None:
        if len(node.attribute) != 1 or len(node.output) != 1 or node.attribute[0].ref_attr_name:
            return None
        attribute, name = node.attribute[0], node.output[0]
        if attribute.name == "value" and self._dialect.knows("Constant"):
            const = self._constant(attribute.t)
            const.name = name
            return const
        if (dtype := _CONSTANT_DTYPES.get(attribute.name.removesuffix("s"))) is None:
            return None
        return Const.of(onnx.helper.get_attribute_value(attribute), dtype, name)

    def _subgraphs(self, attribute: AttributeProto, outer: _Scope) -> Iterator[Body]:
        self._enter(1)
        for graph in attribute.graphs if attribute.type == AttributeProto.GRAPHS else [attribute.g]:
            stored: dict[str, Atom] = {**self._initializers(graph)}
            params = [Var(name=value.name) for value in graph.input if value.name not in stored]
            scope = ChainMap(stored, outer)
            scope.update({param.name: param for param in params})
            bindings = self._bindings(graph.node, graph.value_info, scope)
            results = [_find(scope, value.name) for value in graph.output]
            yield Body(
                attribute.name, Function(params, bindings, results), None, (attribute.type, graph)
            )
        self._depth -= 1

    def _function(self, key: tuple[str, str, str]) -> Function:
        if key not in self._functions:
            self._functions[key] = None
            outer_deepest, self._deepest = self._deepest, self._depth
            outer_nodes = self._nodes
            self._enter(1)
            function = self._read_function(self._definitions[key])
            self._depth -= 1
            depth, nodes = self._deepest - self._depth, self._nodes - outer_nodes
            self._functions[key] = _Callee(function, depth, nodes)
            self._deepest, self._nodes = max(self._deepest, outer_deepest), outer_nodes
        if (callee := self._functions[key]) is None:
            raise InputError(f"function {key[1]!r} calls itself")
        self._enter(callee.depth)
        self._depth -= callee.depth
        self._count(callee.nodes)
        return callee.function

    def _count(self, nodes: int) -> None:
        self._nodes += nodes
        if self._nodes > MAX_NODES:
            raise InputError(f"the model {TOO_MANY_NODES}")

    def _read_function(self, proto: FunctionProto) -> Function:
        params = [Var(name=name) for name in proto.input]
        scope: _Scope = {param.name: param for param in params}
        bindings = self._bindings(proto.node, proto.value_info, scope)
        attrs: dict[str, Any] = {f"@{name}": None for name in proto.attribute}
        attrs |= {
            f"@{a.name}": protos.attribute_value(a, self._constant) for a in proto.attribute_proto
        }
        results = [_find(scope, name) for name in proto.output]
        return Function(params, bindings, results, attrs, proto.name, proto)

    def _enter(self, levels: int) -> None:
        self._depth += levels
        self._deepest = max(self._deepest, self._depth)
        if self._depth > MAX_NESTING:
            raise InputError(f"subgraphs and functions are nested more than {MAX_NESTING} deep")


def has_kernel(function: FunctionProto) -> bool:
    return function.domain in _RUNTIME_DOMAINS and (
        function.domain == "com.microsoft" or onnx.defs.has(function.name, function.domain)
    )


def _input_type(value: onnx.ValueInfoProto) -> Type:
    """Each dynamic axis is its own symbol: nothing makes a caller honour a shared name."""
    return protos.read_type(value.type, lambda axis, _: sizes.symbol(f"{value.name}.{axis}"))


def _mentioned(model: onnx.ModelProto) -> Iterator[str]:
    for annotation in model.graph.quantization_annotation:
        yield annotation.tensor_name
        yield from (entry.value for entry in annotation.quant_parameter_tensor_names)
    for training in model.training_info:
        for node in training.algorithm.node:
            yield from _reads(node)
    for node in model.graph.node if model.configuration else ():
        yield from (s.tensor_name for c in node.device_configurations for s in c.sharding_spec)


def _find(scope: _Scope, name: str) -> Atom:
    try:
        return scope[name]
    except KeyError:
        raise InputError(f"value {name!r} is used but never defined") from None


def _define(scope: _Scope, name: str, atom: Atom) -> None:
    if name in (scope.maps[0] if isinstance(scope, ChainMap) else scope):
        raise InputError(f"value {name!r} is defined twice")
    scope[name] = atom


def _reads(node: NodeProto) -> Iterator[str]:
    """The names that a node reads, those that its subgraphs capture included."""
    yield from node.input
    for attribute in node.attribute:
        if attribute.type in (AttributeProto.GRAPH, AttributeProto.GRAPHS):
            for graph in (attribute.g, *attribute.graphs):
                local = {v.name for v in graph.input} | {t.name for t in graph.initializer}
                local.update(name for inner in graph.node for name in inner.output)
                yield from (n for inner in graph.node for n in _reads(inner) if n not in local)
                yield from (value.name for value in graph.output if value.name not in local)


def _in_order(protos: Sequence[NodeProto]) -> list[NodeProto]:
    """The standard asks for a topological order, but runtimes accept any."""
    nodes = list(protos)
    maker = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    sources = {i: [maker[n] for n in _reads(node) if n in maker] for i, node in enumerate(nodes)}
    if all(source < index for index, found in sources.items() for source in found):
        return nodes
    try:
        return [nodes[index] for index in graphlib.TopologicalSorter(sources).static_order()]
    except graphlib.CycleError as error:
        name = next(filter(None, nodes[error.args[1][0]].output))
        raise InputError(f"the graph has a cycle through {name!r}") from None
