"""The answers that the passes get about PyTorch's operators."""

import re
from collections.abc import Callable, Container, Sequence
from typing import Any

from tensorcse.dialects.aten import (
    arithmetic,
    axes,
    calls,
    layouts,
    linearity,
    movement,
    rows,
    sums,
    tables,
)
from tensorcse.dialects.aten.effects import Effects, effects
from tensorcse.ir import sizes
from tensorcse.ir.axes import Follows, Sum
from tensorcse.ir.dialect import Branch, Control, Dialect, Emitter, Loop, Makers, Permit
from tensorcse.ir.facts import Facts
from tensorcse.ir.forms import Form
from tensorcse.ir.program import Atom, Attrs, Binding
from tensorcse.ir.rows import Pick, Place
from tensorcse.ir.types import UNKNOWN, Type


class AtenDialect(Dialect):
    """Types come from tracing, so they are inferred only for what `build` makes.

    Args:
        exact_strides: A copy may be dropped or made in another way if the traced layouts agree.
        exact_sizes: Traced shapes hold at every size that the program accepts.
        differentiated: See `Dialect`.
        inductor: Inductor compiles the result. Views and casts then cost nothing, and dropping one
            changes which of its patterns fire, so they are merged but not rewritten.
    """

    name = "aten"
    observable_storage = True

    def __init__(
        self,
        exact_strides: bool = True,
        exact_sizes: bool = True,
        differentiated: bool = False,
        inductor: bool = False,
    ) -> None:
        self.exact_strides, self.exact_sizes = exact_strides, exact_sizes
        self.differentiated, self._inductor = differentiated, inductor
        self.settings = {
            "exact_strides": exact_strides,
            "exact_sizes": exact_sizes,
            "differentiated": differentiated,
            "inductor": inductor,
        }
        self.schemas = calls.Schemas()
        self._asked: tuple[Binding, object, Effects] | None = None

    def _effects(self, binding: Binding) -> Effects:
        """Passes ask several questions about one binding in a row."""
        if binding.bodies:
            return effects(binding, self.schemas)
        if not self._asked or self._asked[0] is not binding or self._asked[1] != binding.operands:
            self._asked = binding, binding.operands, effects(binding, self.schemas)
        return self._asked[2]

    def permits(self, binding: Binding) -> Permit:
        return self._effects(binding).permits

    def writes(self, binding: Binding) -> Sequence[Atom]:
        return self._effects(binding).writes

    def is_barrier(self, binding: Binding) -> bool:
        return self._effects(binding).is_barrier

    def aliases(self, binding: Binding) -> Sequence[Atom]:
        return self._effects(binding).aliases

    def is_view(self, binding: Binding) -> bool:
        return self._effects(binding).is_view

    def label(self, binding: Binding) -> str:
        meta = binding.origin.node.meta if binding.origin is not None else {}
        stack = meta.get("nn_module_stack") or meta.get("fwd_nn_module_stack") or {}
        paths = (re.sub(r"^L\['\w+'\]\.?", "", str(path)) for path, _ in reversed(stack.values()))
        return ": ".join(filter(None, [next(paths, ""), super().label(binding)]))

    def cannot_fail(self, binding: Binding) -> bool:
        schema, types = self.schemas[binding.op], [atom.type for atom in binding.uses()]
        if schema is None or not schema.name.startswith(tables.BUILT_IN) or not self.exact_sizes:
            return False
        # Data-dependent sizes agree only once an assertion has said so.
        if any(t.shape is None or any(sizes.bounds(s)[0] < 0 for s in t.shape) for t in types):
            return False
        if any(type.layout == layouts.NUMBER for type in types):
            return False
        if schema.name in tables.NEED_STRIDES and not self.exact_strides:
            return False
        if schema.name in tables.FAIL_ON_INTEGERS:
            return all(_is_float(result.type) for result in binding.defines())
        return "pointwise" in schema.tags or schema.name in tables.TOTAL

    def infer(self, binding: Binding, facts: Facts) -> Sequence[Type] | None:
        if [result.type for result in binding.defines()] != [UNKNOWN]:
            return None
        built = movement.built_type(binding, self.schemas[binding.op])
        return built and [built]

    def canonical_attrs(self, binding: Binding) -> Attrs:
        schema = self.schemas[binding.op]
        if schema is None:
            return binding.attrs
        attrs = {**binding.attrs, **calls.with_defaults(binding, schema)}
        if rank := _rank_of_axes(binding, schema.name):
            for name in attrs.keys() & tables.AXIS_ARGUMENTS:
                attrs[name] = _from_start(attrs[name], rank)
        if (stated := tables.RESIZE.get(binding.op)) and self.exact_sizes:  # -1 is a known size
            attrs[stated] = binding.defines()[0].type.shape or attrs[stated]
        return attrs

    def swapped(self, binding: Binding) -> str | None:
        alpha = binding.attrs.get("alpha", 1)
        if binding.op not in tables.SWAPPED or len(binding.operands) != 2 or alpha != 1:
            return None
        a, b = (atom.type for atom in binding.uses())
        # A number, or a tensor of another dtype, is rounded differently in second place.
        if a.dtype != b.dtype or a.shape is None or b.shape is None or "complex" in str(a.dtype):
            return None
        if layouts.NUMBER in (a.layout, b.layout) or (a.shape != b.shape and "16" in str(a.dtype)):
            return None
        if binding.op in tables.ORDERED_ON_FLOATS and _is_float(a):
            return None
        # The result takes its strides from the first operand that has a say.
        alike = a == b or (layouts.is_contiguous(a) and layouts.is_contiguous(b))
        flat = max(len(a.shape), len(b.shape)) <= 1
        return tables.SWAPPED[binding.op] if flat or (alike and self.exact_strides) else None

    def form(self, binding: Binding, facts: Facts) -> Form | None:
        schema = self.schemas[binding.op]
        if schema is None or self._inductor or not self.exact_sizes:
            return None
        if calls.PHASE in binding.attrs:  # equal forms are merged whatever their attributes
            return None
        if not self.exact_strides and schema.name not in tables.VIEWS:
            return None
        return movement.form(binding, schema)

    def build(self, form: Form, out: Emitter) -> Atom | None:
        return movement.build(form, out, prims=self._inductor)

    def follows(self, binding: Binding, axis: int) -> Follows | None:
        schema = self.schemas[binding.op]
        return axes.follows(binding, schema, axis) if schema else None

    def sums(self, binding: Binding) -> Sequence[Sum]:
        schema = self.schemas[binding.op]
        return list(sums.sums(binding, schema)) if schema else ()

    def _call(self, binding: Binding, names: Container[str]) -> axes.Call | None:
        schema = self.schemas[binding.op]
        if schema is None or schema.name not in names or not binding.results:
            return None
        is_typed = all(a.type.shape is not None for a in (*binding.uses(), binding.defines()[0]))
        return axes.Call(binding, schema) if is_typed else None

    def for_last_row(self, binding: Binding, axis: int) -> Binding | None:
        call = self._call(binding, tables.ATTENTION)
        return rows.for_last_query(call, axis) if call else None

    def picks(self, binding: Binding, maker: Makers) -> Pick | None:
        call = self._call(binding, rows.PICKING)
        return rows.picks(call, maker) if call else None

    def scatters(self, binding: Binding, maker: Makers) -> Pick | None:
        call = self._call(binding, rows.SCATTERING)
        return rows.scatters(call, maker) if call else None

    def is_linear(self, binding: Binding, carries: Callable[[Atom], bool], maker: Makers) -> bool:
        schema = self.schemas[binding.op]
        return schema is not None and linearity.is_linear(binding, schema, carries, maker)

    def copies(self, binding: Binding) -> Sequence[Place]:
        call = self._call(binding, rows.COPYING)
        return rows.copies(call) if call else ()

    def reads_sizes(self, binding: Binding) -> bool:
        is_reader = binding.op in ("aten.sym_size.int", "aten.sym_numel.default")
        return is_reader and binding.defines()[0].type.contents is not None

    def flops(self, binding: Binding, shape: Callable[[Atom], tuple[int, ...]]) -> float:
        schema = self.schemas[binding.op]
        return arithmetic.flops(binding, schema, shape) if schema else 0.0

    def control(self, binding: Binding) -> Control | None:
        if not calls.has_captures(binding):
            return None
        if binding.op == calls.WHILE_LOOP:
            return Loop(entered=False)
        condition = binding.operands[0] if binding.operands else None
        return None if condition is None else Branch(condition)


def _is_float(type: Type) -> bool:
    return "float" in (type.dtype or "")


def _rank_of_axes(binding: Binding, name: str) -> int:
    """The rank that its negative axes count back from, or 0 if that is not known."""
    counted: Sequence[Atom | None] = ()
    if name in tables.AXES_OF_RESULT or name == "aten.cat":
        counted = binding.results
    elif name in tables.AXES_OF_OPERAND:
        counted = binding.operands
    return len(counted[0].type.shape or ()) if counted and counted[0] else 0


def _from_start(axis: Any, rank: int) -> Any:
    if isinstance(axis, tuple):
        return tuple(_from_start(each, rank) for each in axis)
    return axis % rank if type(axis) is int else axis
