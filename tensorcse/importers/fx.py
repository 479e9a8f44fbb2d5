"""An FX graph of ATen operators as a module of the IR. The graph is only read."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, fx

from tensorcse.dialects.aten import AtenDialect, calls, fake_values, tables
from tensorcse.dialects.aten.effects import effects
from tensorcse.dialects.aten.operators import target_name
from tensorcse.importers.fx_types import SEVERAL, TypeReader, item_keys
from tensorcse.ir.program import Atom, Attrs, Binding, Body, Function, Module, Opaque, Slot, Var
from tensorcse.ir.types import Type

Runtime = Literal["inductor", "eager", "export"]

RETURNS = "returns"
"""The attribute of a function that says how its results are arranged."""

_NAMED_CONSTANTS = (torch.dtype, torch.device, torch.layout, torch.memory_format, complex)


@dataclass(frozen=True, eq=False, slots=True)
class Origin:
    """The node behind a binding, and the call that its fake value is right for."""

    node: fx.Node
    op: str
    attrs: Attrs
    operand_types: tuple[Type, ...]
    operand_values: tuple[object, ...]
    value: object


def import_graph(module: fx.GraphModule, runtime: Runtime) -> Module:
    # Under torch.compile a graph runs only on the sizes and strides that it was traced for.
    # An exported program checks no strides, and few sizes.
    guarded = runtime != "export"
    importer = _Importer(guarded)
    main = importer.function(module, "")
    seen = {name for op in importer.ops for name in (op, op.rpartition(".")[0])}
    custom = any(not op.startswith(tables.BUILT_IN) for op in importer.ops if importer.schemas[op])
    any_strides_do = not custom and seen.isdisjoint(tables.NEED_STRIDES)
    any_sizes_do = not importer.types.saw_dynamic_sizes or seen.isdisjoint(tables.CLAMP_SIZES)
    dialect = AtenDialect(
        exact_strides=seen.isdisjoint(tables.READ_STORAGE) and (guarded or any_strides_do),
        exact_sizes=guarded or any_sizes_do,
        differentiated=_is_differentiated(module.graph, guarded),
        inductor=runtime == "inductor",
    )
    return Module(dialect, main, module)


def _is_differentiated(graph: fx.Graph, guarded: bool) -> bool:
    if guarded:
        # Writes to inputs carry other tags, in inference too.
        tags = {node.meta.get("partitioner_tag") for node in graph.nodes}
        return not tags.isdisjoint({"is_forward", "is_backward"})
    values = (node.meta.get("val") for node in graph.find_nodes(op="placeholder"))
    return any(isinstance(value, Tensor) and value.requires_grad for value in values)


class _Importer:
    def __init__(self, guarded: bool) -> None:
        self.types = TypeReader(guarded=guarded)
        self.schemas = calls.Schemas()
        self.ops: set[str] = set()
        self._functions: dict[fx.GraphModule, Function] = {}
        self._vars: dict[fx.Node, Var] = {}
        self._subgraphs: dict[fx.Node, Function] = {}
        self._symbols: set[object] = set()

    def function(self, module: fx.GraphModule, path: str) -> Function:
        if module in self._functions:
            return self._functions[module]
        function = Function([], [], [], name=path.rpartition(".")[2] or "main", origin=module)
        attributes: dict[object, Var] = {}
        for node in module.graph.nodes:
            if node in self._vars:  # an item of a tuple
                continue
            if node.op == "placeholder":
                function.params.append(self._define(node))
                self._symbols.update(fake_values.symbols(node.meta.get("val")))
            elif node.op == "output":
                arranged = self._encode(node.args[0], function.results, [])
                function.attrs = {RETURNS: Opaque(repr(arranged), arranged)}
            elif node.op != "get_attr":
                function.bindings.append(self._call(node, module, path))
            elif node.target in attributes:
                self._vars[node] = attributes[node.target]
            elif _is_subgraph(node, module):
                inner = _attribute(node, module)
                self._subgraphs[node] = self.function(inner, f"{path}.{node.target}")
            else:
                function.bindings.append(self._call(node, module, path))
                attributes[node.target] = self._vars[node]
        self._functions[module] = function
        return function

    def _define(self, node: fx.Node) -> Var:
        self._vars[node] = Var(self.types.type(node.meta.get("val")), node.name, node)
        return self._vars[node]

    def _call(self, node: fx.Node, module: fx.GraphModule, path: str) -> Binding:
        op = (node.op == "call_function" and target_name(node.target)) or node.op
        self.ops.add(op)
        captures = self._captures(node, op)
        operands: list[Atom] = []
        bodies: list[Body] = []
        attrs = self._arguments(node, op, captures is not None, operands, bodies)
        if captures is not None:
            for body, role in zip(bodies, calls.CONTROL_ROLES[op], strict=True):
                body.role, body.captures = role, captures
        if op in ("get_attr", "call_module"):
            attrs[calls.TARGET] = Opaque(f"{path}.{node.target}", _attribute(node, module))
        elif op == node.op:
            attrs[calls.TARGET] = self._encode(node.target, [], [])
        if phase := _phase(node):
            attrs[calls.PHASE] = phase
        if self._defines_symbols(node) or node.meta.get("partitioner_tag", "").startswith("must"):
            attrs[calls.PINNED] = True
        value, given = node.meta.get("val"), tuple(a.origin.meta.get("val") for a in operands)
        origin = Origin(node, op, attrs, tuple(a.type for a in operands), given, value)
        binding = Binding(op, tuple(operands), self._results(node), attrs, bodies, origin)
        pairs = ((a, b) for a in fake_values.leaves(value) for b in given)
        shares = any(fake_values.share_storage(a, b) for a, b in pairs)
        if shares and not effects(binding, self.schemas).aliases:
            attrs[calls.ALIASING] = True
        return binding

    def _arguments(
        self, node: fx.Node, op: str, captured: bool, operands: list[Atom], bodies: list[Body]
    ) -> dict[str, Any]:
        schema = self.schemas[op]
        positional = node.args[:-1] if captured else node.args
        given = {calls.argument_name(schema, i): arg for i, arg in enumerate(positional)}
        given |= node.kwargs
        attrs: dict[str, Any] = {}
        order = [each.name for each in schema.parameters] if schema else list(given)
        for position, name in enumerate(order):
            if name in given:
                value = self._encode(given[name], operands, bodies, keep_lists=schema is None)
                leads = value == Slot(position) and position < len(positional) and not attrs
                if not leads:
                    attrs[name] = value
        return attrs

    def _encode(
        self, value: Any, operands: list[Atom], bodies: list[Body], *, keep_lists: bool = True
    ) -> Any:
        def encode(item: Any) -> Any:
            return self._encode(item, operands, bodies, keep_lists=keep_lists)

        if isinstance(value, fx.Node) and value in self._subgraphs:
            bodies.append(Body(f"body{len(bodies)}", self._subgraphs[value], (), value))
            return calls.BODY, len(bodies) - 1
        if isinstance(value, fx.Node):
            operands.append(self._vars[value])
            return Slot(len(operands) - 1)
        if isinstance(value, tuple | list):
            marker = [calls.LIST] if keep_lists and isinstance(value, list) else []
            return *marker, *map(encode, value)
        if isinstance(value, dict):
            return calls.DICT, *map(encode, value.items())
        if isinstance(value, slice):
            return calls.SLICE, *map(encode, (value.start, value.stop, value.step))
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, _NAMED_CONSTANTS):
            return Opaque(repr(value), value)
        return Opaque(target_name(value) or f"{type(value).__name__} {id(value)}", value)

    def _captures(self, node: fx.Node, op: str) -> tuple[Atom, ...] | None:
        """What a branch or a loop passes unchanged to its bodies, if they were traced on that."""
        if op not in calls.CONTROL_ROLES or len(node.args) != 4 or node.kwargs:
            return None
        passed: Any = node.args[-1]
        functions = [self._subgraphs.get(arg) for arg in node.args if isinstance(arg, fx.Node)]
        if not all(isinstance(arg, fx.Node) for arg in passed):
            return None
        captures = tuple(self._vars[arg] for arg in passed)
        wanted = [atom.type for atom in captures]
        traced = [[p.type for p in f.params[len(f.params) - len(wanted) :]] for f in functions if f]
        return captures if traced == [wanted, wanted] else None

    def _results(self, node: fx.Node) -> list[Var | None]:
        value = node.meta.get("val")
        if not isinstance(value, SEVERAL) or not all(map(_takes_one_item, node.users)):
            return [self._define(node)]
        keys = item_keys(value)
        items = [Var(self.types.type(value[key])) for key in keys]
        for user in reversed(node.users):
            key: Any = user.args[1]
            item = self._vars[user] = items[keys.index(key) if isinstance(value, dict) else key]
            item.name, item.origin = user.name, user
        return [*items]

    def _defines_symbols(self, node: fx.Node) -> bool:
        fresh = set(fake_values.symbols(node.meta.get("val"))) - self._symbols
        self._symbols |= fresh
        return bool(node.meta.get("unbacked_bindings")) or any(
            map(fake_values.data_dependent, fresh)
        )


def _attribute(node: fx.Node, module: fx.GraphModule) -> Any:
    read: Callable[[object], Any] = operator.attrgetter(str(node.target))
    return read(module)


def _is_subgraph(node: fx.Node, module: fx.GraphModule) -> bool:
    is_graph = isinstance(_attribute(node, module), fx.GraphModule)
    return is_graph and all(user.op == "call_function" for user in node.users)


def _takes_one_item(user: fx.Node) -> bool:
    plain = not user.meta.get("unbacked_bindings")
    return user.target is operator.getitem and isinstance(user.args[1], int | str) and plain


def _phase(node: fx.Node) -> str:
    backward = ["backward"] if node.meta.get("partitioner_tag") == "is_backward" else []
    checkpoint = [str(node.meta[key]) for key in ("recompute", "ac_graph_id") if key in node.meta]
    return " ".join(backward + checkpoint)
