"""Writes ATen operators on fewer rows. Each is traced, so that its strides are PyTorch's own."""

from collections.abc import Sequence, Set
from typing import Any

import torch

from tensorcse.dialects.aten import calls, layouts, tables
from tensorcse.dialects.aten.building import Builder, Number
from tensorcse.importers.fx import Runtime
from tensorcse.ir import sizes
from tensorcse.ir.program import Atom, Binding, Body, Slot, Var, shape_of
from tensorcse.ir.rows import Lookup, Range
from tensorcse.ir.sample import Sample
from tensorcse.ir.sizes import Size
from tensorcse.ir.types import UNKNOWN, Shape, Type
from tensorcse.passes.rows.writer import UnwritableError, Writer
from tensorcse.targets.torch import demands
from tensorcse.targets.torch.pieces import constant
from tensorcse.targets.torch.tracer import Tracer


def strides_of(atom: Atom) -> Shape:
    return layout.strides if isinstance(layout := atom.type.layout, layouts.Strided) else ()


def overlapping_axes(atom: Atom) -> list[int]:
    strides = enumerate(strides_of(atom))
    return [axis for axis, stride in strides if stride == 0 and shape_of(atom)[axis] not in (0, 1)]


class _TracedCalls(Builder):
    """Gives each call its fake value and its types, and the place of `origin` in the model."""

    origin: Binding

    def __init__(self, tracer: Tracer, *, guarded: bool) -> None:
        super().__init__(tracer.params)
        self._tracer, self._guarded = tracer, guarded

    def call(
        self, op: str, type: Type = UNKNOWN, bodies: Sequence[Body] = (), /, **arguments: Any
    ) -> Var:
        super().call(op, **arguments)
        binding = self.bindings[-1]
        if phase := self.origin.attrs.get(calls.PHASE):
            binding.attrs = {**binding.attrs, calls.PHASE: phase}
        self._tracer.add(binding, self.origin.origin.node)
        result = binding.defines()[0]
        if not self._guarded:  # min(n, 1) is traced as 1, though n may be 0
            result.type = result.type._replace(contents=None)
        return result


class AtenWriter(Writer):
    """The values in `exact` keep their strides. Others keep the order of their axes in memory."""

    def __init__(self, tracer: Tracer, sample: Sample, kind: Runtime, exact: Set[Atom]) -> None:
        self._tracer, self._dialect, self._sample = tracer, tracer.dialect, sample
        self._kind, self._exact = kind, exact
        self._out = _TracedCalls(tracer, guarded=kind != "export")
        self._defined: dict[Var, Var] = {}

    def _call(self, op: str, /, **arguments: Any) -> Var:
        self._out.origin = self.origin
        return self._out.call(op, **arguments)

    def _numbers(self, shape: Sequence[Size]) -> list[Number]:
        if not all(map(self._out.can_compute, shape)):
            raise UnwritableError
        self._out.origin = self.origin
        return [*map(self._out.number, shape)]

    def written(self) -> list[Binding]:
        bindings, self._out.bindings = self._out.bindings, []
        return bindings

    def reshape(self, atom: Atom, shape: Shape) -> Atom:
        if shape_of(atom) == shape:
            return atom
        if self._kind == "export" and overlapping_axes(
            atom
        ):  # where a dynamic size is 1, the result would overlap too
            contiguous = constant(torch.contiguous_format)
            atom = self._call("aten.clone.default", self=atom, memory_format=contiguous)
        return self._call("aten.reshape.default", self=atom, shape=self._numbers(shape))

    def expand(self, atom: Atom, shape: Shape) -> Atom:
        return self._call("aten.expand.default", self=atom, size=self._numbers(shape))

    def pick(self, atom: Atom, axis: int, rows: Range | Lookup, shape: Shape) -> Atom:
        if isinstance(rows, Range) and rows.is_index:
            return self._call("aten.select.int", self=atom, dim=axis, index=rows.start)
        if isinstance(rows, Range) or rows.kind == "slice":
            start, end, step = (*rows[:2], 1) if isinstance(rows, Range) else rows.arguments
            return self._call(
                "aten.slice.Tensor", self=atom, dim=axis, start=start, end=end, step=step
            )
        indices = self._indices(rows, axis, shape)
        if rows.kind == "index":
            picked = self._call("aten.index.Tensor", self=atom, indices=[*[None] * axis, *indices])
            return self.reshape(picked, shape)
        if rows.kind == "gather":
            return self._call("aten.gather.default", self=atom, dim=axis + 1, index=indices[0])
        return self._call("aten.index_select.default", self=atom, dim=axis, index=indices[0])

    def _indices(self, rows: Lookup, axis: int, shape: Shape) -> list[Atom]:
        given: Any = rows.arguments
        if rows.kind != "gather":
            return [self.reshape(index, shape_of(index) or (1,)) for index in given]
        return [
            self.expand(
                self.reshape(given[0], (*rows.counts, *[1] * len(shape[axis + 2 :]))), shape
            )
        ]

    def scatter(self, atom: Atom, axis: int, rows: Range | Lookup, shape: Shape) -> Atom:
        if isinstance(rows, Range):
            lead = rows.start if rows.start >= 0 else shape[axis] + rows.start
            trail = shape[axis] - lead - shape_of(atom)[axis]
            widths = self._numbers([*[0, 0] * len(shape[axis + 1 :]), lead, trail])
            return self._call("aten.constant_pad_nd.default", self=atom, pad=widths)
        zeros = self._call(
            "aten.full.default", size=self._numbers(shape), fill_value=0, **_like(atom)
        )
        indices = self._indices(rows, axis, part := shape_of(atom))
        if rows.kind == "gather":
            return self._call(
                "aten.scatter_add.default", self=zeros, dim=axis + 1, index=indices[0], src=atom
            )
        return self._call(
            "aten.index_put.default",
            self=zeros,
            indices=[*[None] * axis, *indices],
            values=self.reshape(atom, (*part[: axis + 1], *part[axis + len(indices) :])),
            accumulate=True,
        )

    def rerun(
        self, binding: Binding, operands: Sequence[Atom | None], shapes: Sequence[Shape | None]
    ) -> list[Var]:
        operands = list(operands)
        for index in sorted(set().union(*demands.dense_and_aligned(binding))):
            if operands[index] is not binding.operands[index]:
                operands[index] = self._call("aten.clone.default", self=operands[index])

        def filled(value: Any) -> Any:
            if isinstance(value, Slot):
                return operands[value.index]
            return tuple(map(filled, value)) if isinstance(value, tuple) else value

        given = calls.given_arguments(binding, self._dialect.schemas[binding.op])
        arguments = {name: filled(value) for name, value in given.items()}
        self._call(self._resized(binding, arguments, shapes[0]), **arguments)
        results = self._out.bindings[-1].defines()
        for new, old in zip(results, binding.defines(), strict=True):
            new.name, new.origin = old.name, old.origin
        return results

    def _resized(self, binding: Binding, arguments: dict[str, Any], shape: Shape | None) -> str:
        """Changes the arguments, and returns the operator to call."""
        name, whole = calls.operator_name(binding), shape_of(binding.results[0])
        if shape is None:
            return binding.op
        if name in tables.RESHAPES:  # a slice may lack the strides that a view needs
            arguments.pop("size", None)
            arguments["shape"] = self._numbers(shape)
            return "aten.reshape.default"
        if "N" in arguments:
            (arguments["N"],) = self._numbers(shape[:1])
        elif name in tables.SIZED:
            arguments["size"] = self._numbers(shape)
        else:
            for axis, _, outer, inner, _ in self._dialect.copies(binding):
                count = sizes.exact_quotient(shape[axis], outer * inner)
                if count is not None and shape[axis] != whole[axis]:
                    self._with_copies(arguments, axis, count)
        return binding.op

    def _with_copies(self, arguments: dict[str, Any], axis: int, count: Size) -> None:
        (number,) = self._numbers([count])
        if "tensors" in arguments:
            arguments["tensors"] = arguments["tensors"][:number]
        elif isinstance(counts := arguments["repeats"], tuple):
            arguments["repeats"] = (*counts[:axis], number, *counts[axis + 1 :])
        else:
            arguments["repeats"] = number

    def define(self, var: Var, atom: Atom) -> None:
        shape, strides = shape_of(atom), strides_of(var)
        if var not in self._exact:
            strides = layouts.dense_strides(
                shape, layouts.memory_order(var.type, self._sample.size)
            )
        if strides_of(atom) != strides:
            atom = self._copy(atom, strides)
        self._defined[var] = self._call("aten.alias.default", self=atom)
        self._out.bindings[-1].results = [var]

    def _copy(self, atom: Atom, strides: Shape) -> Atom:
        """Inductor would fix dynamic strides in `copy_strided`, and autograd does not know it."""
        stride = self._numbers(strides)
        if self._kind == "eager":
            return self._call("prims.copy_strided.default", a=atom, stride=stride)
        size = self._numbers(shape_of(atom))
        if self._kind == "export":  # a slice of an empty axis has fewer rows than were traced
            size = [self._call("aten.sym_size.int", self=atom, dim=i) for i in range(len(size))]
        empty = self._call("aten.empty_strided.default", size=size, stride=stride, **_like(atom))
        op = "aten.copy.default" if self._kind == "inductor" else "aten.copy_.default"
        return self._call(op, self=empty, src=atom)

    def define_sizes(self, var: Var) -> None:
        (number,) = self._numbers(var.type.contents or ())
        self._call("operator.add", arg0=number, arg1=0)
        self._out.bindings[-1].results = [var]

    def commit(self) -> set[Var]:
        """Gives what it has defined its new layout, and returns those of which that differs."""
        changed = {var for var, new in self._defined.items() if var.type.layout != new.type.layout}
        for var, new in self._defined.items():
            self._tracer.describe(var, self._tracer.value(new))
        return changed


def _like(atom: Atom) -> dict[str, Any]:
    dtype, device = getattr(torch, str(atom.type.dtype)), torch.device(layouts.device(atom.type))
    return {"dtype": constant(dtype), "device": constant(device)}
