"""A module of the IR as an FX graph, with a fake value on every node."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import fx

from tensorcse.dialects.aten import calls, fake_values
from tensorcse.dialects.aten.layouts import SEQUENCE
from tensorcse.dialects.aten.operators import find_target
from tensorcse.exporters.fx_captures import legalize_captures
from tensorcse.importers.fx import RETURNS, Origin
from tensorcse.importers.fx_types import SEVERAL, item_keys, traced_sizes
from tensorcse.ir import sizes
from tensorcse.ir.dialect import Dialect, Permit
from tensorcse.ir.program import Atom, Binding, Body, Function, Module, Var
from tensorcse.ir.regions import CoverageError

_VALUE_META = ("val", "tensor_meta", "unbacked_bindings", "eager_input_vals")


def export_graph(module: Module) -> fx.GraphModule:
    """A new graph, which shares tensors with the one that was imported."""
    return _Writer(_Shared(module), _empty_like(module.origin)).write(module.main)


def export_in_place(module: Module) -> None:
    """Rewrite the graph that was imported. Nodes whose calls are still there are kept."""
    _Writer(_Shared(module), module.origin).write(module.main)


def _empty_like(original: fx.GraphModule | None) -> fx.GraphModule:
    empty = fx.GraphModule(torch.nn.Module(), fx.Graph())
    empty.meta.update(original.meta if original is not None else {})
    return empty


class _Shared:
    """What the writers of all graphs of a module have in common."""

    def __init__(self, module: Module) -> None:
        self.dialect: Dialect = module.dialect
        self.schemas = calls.Schemas()
        self.mode = fake_values.find_mode(module.origin.graph)
        self.sizes = traced_sizes(module.main)
        self.used: set[fx.Node] = set()
        self.origins: set[Origin] = set()
        self.subgraphs: dict[Function, fx.GraphModule] = {}


class _Writer:
    """Writes one function. Each node goes to the end, and what is left before them is erased."""

    def __init__(self, shared: _Shared, target: fx.GraphModule) -> None:
        self._shared, self._target, self._graph = shared, target, target.graph
        self._nodes: dict[Atom, fx.Node] = {}
        self._attributes: dict[str, object] = {}
        self._symbols: dict[Any, fx.Node] = {}
        self._names: dict[Atom, str] = {}
        self._read: set[Atom] = set()

    def write(
        self, function: Function, captured: Sequence[tuple[fx.Node, Sequence[Var]]] = ()
    ) -> fx.GraphModule:
        """`captured` are the outer nodes passed last, each with the parameters that it feeds."""
        legalize_captures(function, self._shared.dialect)
        before = list(self._graph.nodes)
        output = function.origin.graph.output_node() if function.origin is not None else None
        returned = [n for n in fake_values.leaves(output and output.args) if isinstance(n, fx.Node)]
        self._names = {a: node.name for a, node in zip(function.results, returned, strict=False)}
        self._read = {*function.results, *(a for b in function.bindings for a in b.uses())}
        fed = {param for _, params in captured for param in params}
        for param in function.params:
            if param not in fed:
                self._bind(param, self._placeholder(param.origin, param.name))
        for outer, params in captured:
            node = self._placeholder(None, outer.name)
            fake_values.set_value(node, outer.meta.get("val"))
            self._note_symbol(node)
            self._nodes.update(dict.fromkeys(params, node))
        for binding in function.bindings:
            self._binding(binding)
        results = calls.decode(
            function.attrs[RETURNS].value, [self._nodes[a] for a in function.results], []
        )
        self._node(output, "output", "output", "output").args = (results,)
        self._erase([node for node in before if node not in self._shared.used])
        self._target.recompile()
        return self._target

    def _node(self, original: fx.Node | None, kind: str, target: Any, name: str) -> fx.Node:
        """The original itself if it is free for this call, else a node with its metadata."""
        free = original is not None and original not in self._shared.used
        if original and free and original.graph is self._graph and original.target == target:
            node = original
            if node is not (last := next(iter(reversed(self._graph.nodes)))):
                last.append(node)
        else:
            node = self._graph.create_node(kind, target, name=name or None)
            if original is not None:
                node.meta, node.type = dict(original.meta), original.type
        self._shared.used.add(node)
        return node

    def _placeholder(self, original: fx.Node | None, name: str) -> fx.Node:
        node = self._node(original, "placeholder", original.target if original else name, name)
        if original is not None:
            node.args = original.args
        if node is not original:
            node.target = node.name
        return node

    def _bind(self, var: Var, node: fx.Node) -> None:
        self._nodes[var] = node
        self._note_symbol(node)
        if isinstance(value := node.meta.get("val"), torch.Tensor):
            self._verify_shape(var, value)

    def _verify_shape(self, var: Var, value: torch.Tensor) -> None:
        """A piece with other rows than were planned would be stored in the wrong place."""
        for size, traced in zip(var.type.shape or (), value.shape, strict=False):
            planned, found = sizes.substitute(size, self._shared.sizes), fake_values.hint(traced)
            if isinstance(planned, int) and found not in (None, planned):
                shapes = f"{list(value.shape)}, where {list(var.type.shape or ())} was planned"
                raise CoverageError(f"{var.name!r} has the shape {shapes}")

    def _note_symbol(self, node: fx.Node) -> None:
        if isinstance(value := node.meta.get("val"), torch.SymInt):
            self._symbols.setdefault(fake_values.expression(value), node)

    def _name(self, var: Var) -> str:
        return self._names.get(var, var.name)

    def _binding(self, binding: Binding) -> None:
        origin: Origin | None = binding.origin
        original = origin.node if origin else None
        operands = [self._nodes[atom] for atom in binding.operands if atom is not None]
        captures = self._unified_captures(binding) if calls.has_captures(binding) else None
        bodies = [self._body(body, captures, operands) for body in binding.bodies]
        kind, target = self._target_of(binding)
        first = binding.results[0] if len(binding.results) == 1 else None
        unpacked = first is None or (origin is not None and _is_unpacked(first, origin.value))
        name = self._name(first) if first and not unpacked else original.name if original else ""
        node = self._node(original, kind, target, name)
        self._set_arguments(node, binding, operands, bodies, captures)
        self._set_value(node, binding, operands)
        if first is not None and not _is_unpacked(first, node.meta.get("val")):
            self._bind(first, node)
            return
        for index, result in enumerate(binding.results):
            if result is not None and result in self._read:
                item = self._node(
                    result.origin, "call_function", operator.getitem, self._name(result)
                )
                key = item_keys(node.meta["val"])[index]
                item.args = node, key
                if item.meta.get("val") is not node.meta["val"][key]:
                    fake_values.set_value(item, node.meta["val"][key])
                self._bind(result, item)

    def _target_of(self, binding: Binding) -> tuple[str, Any]:
        if calls.TARGET not in binding.attrs:
            return "call_function", find_target(binding.op)
        target = calls.decode(binding.attrs[calls.TARGET], [], [])
        if binding.op in ("get_attr", "call_module"):
            return binding.op, self._attribute(binding.origin.node.target, target)
        return binding.op, target

    def _attribute(self, name: str, value: object) -> str:
        """Put `value` on the module, under `name` unless that is taken by something else."""
        while self._attributes.setdefault(name, value) is not value:
            name += "_"
        *path, last = name.split(".")
        owner: torch.nn.Module = self._target
        for part in path:
            if not hasattr(owner, part):
                setattr(owner, part, torch.nn.Module())
            owner = getattr(owner, part)
        if getattr(owner, last, None) is not value:
            setattr(owner, last, value)
        return name

    def _set_arguments(
        self,
        node: fx.Node,
        binding: Binding,
        operands: list[fx.Node],
        bodies: list[fx.Node],
        captures: list[fx.Node] | None,
    ) -> None:
        schema = self._shared.schemas[binding.op]
        named = {
            name: calls.decode(value, operands, bodies, sequence=list if schema else tuple)
            for name, value in calls.given_arguments(binding, schema).items()
        }
        # Inductor's patterns tell keyword arguments from positional ones.
        keywords = (
            {each.name for each in schema.parameters if each.keyword_only} if schema else set()
        )
        if binding.origin and binding.origin.op == binding.op:
            keywords.update(binding.origin.node.kwargs)
        args: list[Any] = []
        while named and (name := calls.argument_name(schema, len(args))) in named.keys() - keywords:
            args.append(named.pop(name))
        node.args = tuple(args) if captures is None else (*args, tuple(captures))
        node.kwargs = named

    def _set_value(self, node: fx.Node, binding: Binding, operands: list[fx.Node]) -> None:
        origin: Origin | None = binding.origin
        types = tuple(atom.type for atom in binding.operands if atom is not None)
        same_call = origin is not None and (origin.op, origin.operand_types) == (binding.op, types)
        if origin is None or not same_call or origin.attrs is not binding.attrs:
            for key in _VALUE_META:
                node.meta.pop(key, None)
            fake_values.set_value(node, fake_values.evaluate(node, self._shared.mode))
            return
        if node.meta.get("val") is not origin.value:  # a rule's binding has had the node before
            fake_values.set_value(node, origin.value)
        # Inductor reads aliasing from fake values, so they must not share storage by accident.
        dialect, repeated = self._shared.dialect, origin in self._shared.origins
        self._shared.origins.add(origin)
        given = zip(operands, origin.operand_values, strict=True)
        moved = any(operand.meta.get("val") is not value for operand, value in given)
        stale = repeated or (moved and dialect.aliases(binding))
        if stale and not binding.bodies and Permit.DUPLICATE in dialect.permits(binding):
            # Inductor's earlier passes may have left strides that no longer allow a view.
            with suppress(RuntimeError, ValueError, KeyError):
                fake_values.set_value(node, fake_values.evaluate(node, self._shared.mode))

    def _unified_captures(self, binding: Binding) -> list[fx.Node]:
        """Both bodies take the same arguments, and Inductor needs their symbols among them."""
        nodes = [self._nodes[atom] for body in binding.bodies for atom in body.captures or ()]
        values = [node.meta.get("val") for node in nodes]
        values += _values_within(binding.bodies)
        nodes += [self._symbols[s] for s in fake_values.symbols(values) if s in self._symbols]
        return list(dict.fromkeys(nodes))

    def _body(self, body: Body, captures: list[fx.Node] | None, operands: list[fx.Node]) -> fx.Node:
        function, shared = body.function, self._shared
        if captures is not None:
            own = len(function.params) - len(body.captures or ())
            pairs = list(zip(body.captures or (), function.params[own:], strict=True))
            fed = [
                (n, [param for atom, param in pairs if self._nodes[atom] is n]) for n in captures
            ]
            subgraph = _Writer(shared, _empty_like(function.origin)).write(function, fed)
        elif function in shared.subgraphs:
            subgraph = shared.subgraphs[function]
        else:
            # The parameters of a function that was never traced are like its first operands.
            passed = zip(operands, function.params, strict=True) if function.origin is None else ()
            fed = [(node, [param]) for node, param in passed]
            subgraph = _Writer(shared, _empty_like(function.origin)).write(function, fed)
            shared.subgraphs[function] = subgraph
        known = [name for name, value in self._attributes.items() if value is subgraph]
        wanted = body.origin.target if body.origin else body.role
        name = known[0] if known else self._attribute(wanted, subgraph)
        return self._node(body.origin, "get_attr", name, name)

    def _erase(self, nodes: list[fx.Node]) -> None:
        for node in nodes:
            node.args, node.kwargs = (), {}
        for node in nodes:
            unused = node.op == "get_attr" and node.target not in self._attributes
            if unused and isinstance(getattr(self._target, str(node.target), None), fx.GraphModule):
                delattr(self._target, str(node.target))
            self._graph.erase_node(node)


def _is_unpacked(result: Var, value: object) -> bool:
    """Whether a sole result is the item of a tuple of one."""
    return isinstance(value, SEVERAL) and result.type != SEQUENCE


def _values_within(bodies: Iterable[Body]) -> Iterator[object]:
    for body in bodies:
        yield from (param.origin.meta.get("val") for param in body.function.params if param.origin)
        for binding in body.function.bindings:
            yield binding.origin and binding.origin.value
            yield from _values_within(binding.bodies)
