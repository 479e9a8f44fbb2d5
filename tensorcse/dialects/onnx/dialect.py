"""The answers that passes get about ONNX operators."""

import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from tensorcse.dialects.onnx import axes, evaluation, forms, inference, operators, rows
from tensorcse.dialects.onnx.node import NO_ANSWER, Node, elements
from tensorcse.ir.axes import Follows, Sum
from tensorcse.ir.constants import Array, Const
from tensorcse.ir.dialect import Branch, Control, Dialect, Emitter, Loop, Makers, Permit
from tensorcse.ir.facts import Facts
from tensorcse.ir.forms import Form
from tensorcse.ir.program import Atom, Attrs, Binding, Body, Function, Opaque, Var
from tensorcse.ir.rows import Pick, Place
from tensorcse.ir.types import UNKNOWN, Type

_MAX_INFERRED_CALL = 5_000  # bindings, with those of nested calls; larger calls stay untyped


class OnnxDialect(Dialect):
    name = "onnx"

    def __init__(self, opsets: Sequence[Sequence[str | int]]) -> None:
        self.opsets = tuple((str(domain), int(version)) for domain, version in opsets)
        self.settings = {"opsets": self.opsets}
        self.opset = dict(self.opsets).get("", 0)
        self._operators: dict[str, operators.Operator | None] = {}
        self._call_allowance = 0

    def operator(self, op: str) -> operators.Operator | None:
        if op not in self._operators:
            self._operators[op] = operators.lookup(op, self.opsets)
        return self._operators[op]

    def node(self, binding: Binding, facts: Facts) -> Node:
        operator = self.operator(binding.op)
        return Node(binding, operator.defaults if operator else {}, self.opset, facts)

    def knows(self, op: str) -> bool:
        return self.operator(op) is not None or ("." in op and op in operators.UNARY)

    def permits(self, binding: Binding) -> Permit:
        op = binding.op
        if op == operators.CALL:
            return Permit.PURE
        if not self.knows(op):
            return Permit.NONE
        if op in operators.WITH_BODIES and len(binding.bodies) < 1 + (op == "If"):
            return Permit.NONE  # the caller of its function gives a body
        if op in operators.RANDOM or (op == "Dropout" and _may_train(binding)):
            return Permit.DELETE
        if op.endswith("DequantizeLinear"):  # runtimes fuse each consumer with its own
            return Permit.DELETE | Permit.DUPLICATE
        operator = self.operator(op)
        # Two outputs that are one value need an Identity, which takes only some other types.
        if operator and not operator.gives_tensors and (self.opset < 16 or "." in op):
            return Permit.DELETE | Permit.DUPLICATE
        if not self.knows("Identity"):
            return Permit.DELETE | Permit.DUPLICATE
        return Permit.PURE

    def label(self, binding: Binding) -> str:
        """PyTorch's newer exporter numbers its nodes, and notes their modules apart."""
        node = binding.origin
        notes = {entry.key: entry.value for entry in getattr(node, "metadata_props", ())}
        scopes = re.findall(r"'([^']*)'", notes.get("pkg.torch.onnx.name_scopes", ""))[:-1]
        name = getattr(node, "name", "") or super().label(binding)
        return f"{scopes[-1]}: {name}" if scopes and scopes[-1] else name

    def why_unmergeable(self, binding: Binding) -> str:
        if binding.op == "DequantizeLinear":
            return "each quantized kernel needs its own"
        return super().why_unmergeable(binding)

    def cannot_fail(self, binding: Binding) -> bool:
        op, types = binding.op, [atom.type for atom in binding.uses()]
        if op in operators.UNARY or op in ("Shape", "Size"):
            return True
        if any(type.shape is None or type.dtype in (None, "string") for type in types):
            return False
        shapes = [type.shape or () for type in types]
        if op in ("Div", "Mod", "Pow") and "float" not in (types[0].dtype or ""):
            return False
        if op in operators.BROADCASTING | operators.COMPARISONS | {"Where"}:
            return _surely_broadcast(shapes)
        if op == "MatMul" and min(map(len, shapes)) >= 2:
            a, b = shapes
            return a[-1] == b[-2] and _surely_broadcast([a[:-2], b[:-2]])
        result = binding.results[0]
        typed = result is not None and result.type.shape is not None
        constant = all(isinstance(atom, Const) for atom in binding.operands[1:])
        return (
            typed and constant and op in ("Cast", "Flatten", "ReduceSum", "Transpose", "Unsqueeze")
        )

    def infer(self, binding: Binding, facts: Facts) -> Sequence[Type]:
        if binding.op == operators.CALL:
            self._call_allowance = _MAX_INFERRED_CALL
            return self._call_types(binding, facts)
        if not self.knows(binding.op):
            return []
        if binding.op == "If" and len(binding.bodies) == 2:
            first, second = (body.function.results for body in binding.bodies)
            return [inference.join(a.type, b.type) for a, b in zip(first, second, strict=False)]
        if binding.op in ("Loop", "Scan") and binding.bodies:
            results = binding.bodies[0].function.results[binding.op == "Loop" :]
            return [Type(atom.type.dtype) for atom in results]
        operator = self.operator(binding.op)
        return inference.infer(self.node(binding, facts), operator.schema if operator else None)

    def _call_types(self, call: Binding, facts: Facts) -> list[Type]:
        """Run inference through a scratch copy of the function, with this call's arguments."""
        function = call.bodies[0].function
        self._call_allowance -= len(function.bindings) + 1
        if self._call_allowance < 0:
            return []
        values: dict[Atom | None, Atom | None] = dict.fromkeys(function.params)
        values.update(zip(function.params, call.operands, strict=False))
        for binding in function.bindings:
            operands = tuple(values.get(atom, atom) for atom in binding.operands)
            results = [result and Var() for result in binding.results]
            values.update(zip(binding.results, results, strict=True))
            attrs = _resolve_references(binding.attrs, call, function)
            scratch = replace(binding, operands=operands, results=results, attrs=attrs)
            if binding.op == operators.CALL:
                types: Sequence[Type] = self._call_types(scratch, facts)
            else:  # types within a body belong to no particular call
                types = [] if binding.bodies else self.infer(scratch, facts)
            for result, type in zip(results, types, strict=False):
                if result is not None:
                    result.type = type
        returned = (values.get(atom, atom) for atom in function.results)
        return [UNKNOWN if atom is None else atom.type for atom in returned]

    def canonical_attrs(self, binding: Binding) -> Attrs:
        operator = self.operator(binding.op)
        if operator is None or not (binding.attrs or operator.defaults):
            return binding.attrs
        attrs = {**operator.defaults, **binding.attrs}
        if binding.op in operators.AXIS_OF_FIRST_OPERAND and (rank := _rank(binding)):
            if isinstance(attrs.get("axis"), int):
                attrs["axis"] = _nonnegative(attrs["axis"], rank)
            if isinstance(attrs.get("axes"), tuple):
                attrs["axes"] = tuple(sorted(_nonnegative(axis, rank) for axis in attrs["axes"]))
        return attrs

    def canonical_operands(self, binding: Binding) -> tuple[Hashable, ...]:
        if binding.op in operators.REDUCTIONS and (rank := _rank(binding)):
            match binding.operands:
                case (source, Const() as listed) if listed.type.contents is not None:
                    return source, frozenset(
                        _nonnegative(a, rank) for a in listed.array().ravel().tolist()
                    )
        return binding.operands

    def swapped(self, binding: Binding) -> str | None:
        if len(binding.operands) != 2 or binding.operands[0] is None:
            return None
        if binding.op in ("Max", "Min"):  # on floats, the order decides between 0.0 and -0.0
            return binding.op if "int" in (binding.operands[0].type.dtype or "") else None
        return operators.SWAPPED.get(binding.op)

    def optional_result(self, binding: Binding, index: int) -> bool:
        first = operators.FIRST_OPTIONAL_RESULT.get(binding.op)
        return first is not None and index >= first

    def form(self, binding: Binding, facts: Facts) -> Form | None:
        try:
            return forms.form(self.node(binding, facts)) if binding.op in forms.WITH_FORM else None
        except NO_ANSWER:
            return None

    def build(self, form: Form, out: Emitter) -> Atom | None:
        return forms.build(form, out, self.opset)

    def follows(self, binding: Binding, axis: int) -> Follows | None:
        rule = axes.RULES.get(binding.op)
        if rule is None or self.opset < axes.OLDEST_OPSET or binding.results[0] is None:
            return None
        try:
            return rule(self.node(binding, Facts()), axis)
        except NO_ANSWER:
            return None

    def sums(self, binding: Binding) -> Sequence[Sum]:
        try:
            is_known = self.opset >= axes.OLDEST_OPSET and binding.op in axes.SUMMING
            return axes.sums(self.node(binding, Facts())) if is_known else ()
        except NO_ANSWER:
            return ()

    def picks(self, binding: Binding, maker: Makers) -> Pick | None:
        try:
            is_known = binding.op in rows.PICKING and self.opset >= axes.OLDEST_OPSET
            return rows.picks(self.node(binding, Facts()), maker) if is_known else None
        except NO_ANSWER:
            return None

    def copies(self, binding: Binding) -> Sequence[Place]:
        try:
            is_known = binding.op in rows.COPYING and self.opset >= axes.OLDEST_OPSET
            return rows.copies(self.node(binding, Facts())) if is_known else ()
        except NO_ANSWER:
            return ()

    def reads_sizes(self, binding: Binding) -> bool:
        is_reader = binding.op in ("Shape", "Size")
        return is_reader and all(var.type.contents is not None for var in binding.defines())

    def flops(self, binding: Binding, shape: Callable[[Atom], tuple[int, ...]]) -> float:
        return axes.flops(binding, shape)

    def evaluator(self, binding: Binding) -> Callable[[Sequence[Array | None]], Array] | None:
        return evaluation.evaluator(self.node(binding, Facts()))

    def control(self, binding: Binding) -> Control | None:
        if not self.knows(binding.op):
            return None
        operands = (*binding.operands, None, None)
        if binding.op == "If" and operands[0] is not None and len(binding.bodies) == 2:
            return Branch(operands[0])
        if binding.op == "Loop":
            return Loop(all(atom is None or _is_positive(atom) for atom in operands[:2]))
        return Loop(entered=False) if binding.op == "Scan" else None

    def type_params(self, binding: Binding, body: Body, params: Sequence[Var]) -> None:
        """Carried values may change shape from one iteration to the next."""
        operands = binding.operands[binding.op == "Scan" and self.opset < 9 :]
        for index, param in enumerate(params):
            operand = operands[index] if index < len(operands) else None
            param.type = UNKNOWN if operand is None else Type(operand.type.dtype)
        if binding.op == "Loop" and len(params) >= 2:
            params[0].type, params[1].type = Type("int64"), Type("bool")


def _may_train(binding: Binding) -> bool:
    mode = binding.operands[2] if len(binding.operands) > 2 else None
    return mode is not None and elements(mode) != (0,)


def _is_positive(atom: Atom) -> bool:
    values = elements(atom) or (0,)
    return Facts().positive(values[0])


def _rank(binding: Binding) -> int:
    first = binding.operands[0] if binding.operands else None
    return len(first.type.shape or ()) if first else 0


def _nonnegative(axis: int, rank: int) -> int:
    return axis + rank if axis < 0 else axis


def _surely_broadcast(shapes: Sequence[Sequence[object]]) -> bool:
    rank = max(map(len, shapes))
    columns = ({s[-i] for s in shapes if len(s) >= i} - {1} for i in range(1, rank + 1))
    return all(len(column) <= 1 for column in columns)


def _resolve_references(attrs: Attrs, call: Binding, function: Function) -> Attrs:
    resolved = {}
    for name, value in attrs.items():
        if isinstance(value, Opaque) and (text := str(value.text)).startswith("@"):
            value = call.attrs.get(text[1:], function.attrs.get(text))
        if value is not None:
            resolved[name] = value
    return resolved
