"""Pieces and recomputed values as calls of subgraphs, which Inductor does not fuse across."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace

import torch

from tensorcse.dialects.aten import calls, layouts, tables
from tensorcse.dialects.aten.building import Builder, Number
from tensorcse.importers.fx import RETURNS
from tensorcse.ir.axes import Cut
from tensorcse.ir.program import Atom, Binding, Body, Function, Opaque, Slot, Var, shape_of
from tensorcse.ir.regions import Region
from tensorcse.ir.sample import Sample
from tensorcse.ir.sizes import Size
from tensorcse.ir.types import UNKNOWN
from tensorcse.support import torch_private
from tensorcse.targets.torch import demands
from tensorcse.targets.torch.inductor.ops import CALLED, DENSE, ROWS
from tensorcse.targets.torch.pieces import Pieces, constant
from tensorcse.targets.torch.windows import Window, reading_all

_ = torch_private.inductor_prims  # registers operators that its graphs hold

CHANNELS_LAST = (0, 2, 3, 1)
_MOST_KERNELS = 8  # a store at a known place is a little faster, but takes a second to compile


class Subgraphs(Pieces):
    """All pieces of a region share one compiled body, which `as_body` makes of its members."""

    def __init__(
        self,
        out: Builder,
        sample: Sample,
        function: Function,
        as_body: Callable[[Function], Function],
        *,
        may_relayout: bool,
    ) -> None:
        super().__init__(out, sample, exact_sizes=True)
        self._params, self._as_body = set(function.params), as_body
        self._symbols = [self._canonical(param) for param in function.params if param.type.contents]
        self._bodies: dict[Hashable, Function] = {}
        self._may_relayout = may_relayout and all(map(self._can_restore, function.results))
        self._relaid, self._trips = False, 0

    def _canonical(self, size: Var) -> Var:
        """Of two symbols found equal, shapes name only one. Arithmetic gives that one."""
        number = size.origin.meta["val"]
        if (
            not isinstance(number, torch.SymInt)
            or torch_private.as_written(number) == number.node.expr
        ):
            return size
        return self.out.call("operator.add", size.type, arg0=size, arg1=0)

    def _can_restore(self, atom: Atom) -> bool:
        layout = atom.type.layout
        if not isinstance(layout, layouts.Strided):
            return layout == layouts.NUMBER
        return 0 not in layout.strides and all(map(self.out.can_compute, layout.strides))

    def _is_channels_last(self, region: Region, atom: Atom) -> bool:
        """Inductor keeps images so around convolutions, whatever tracing says."""
        chosen = (
            self._may_relayout and convolves(region) and len(shape_of(atom)) == len(CHANNELS_LAST)
        )
        self._relaid |= chosen
        return chosen

    def source(self, region: Region, atom: Atom, cut: Cut | None) -> Var:
        """Slices are views only if the whole is in memory, with the strides that they expect."""
        source = super().source(region, atom, cut)
        if cut is None or source in self._params:
            return source
        traced = layouts.memory_order(source.type, self.sample.size)
        shape = shape_of(source)
        strides = layouts.dense_strides(shape, traced)
        layout = source.type.layout
        assert isinstance(layout, layouts.Strided)
        if any(
            a != b and size != 1 for a, b, size in zip(strides, layout.strides, shape, strict=True)
        ):
            return source
        if self._is_channels_last(region, source):
            strides = layouts.dense_strides(shape, CHANNELS_LAST)
        return self._with_strides(source, strides)

    def result_order(self, region: Region, result: Var) -> Sequence[int]:
        is_image = self._is_channels_last(region, result)
        return CHANNELS_LAST if is_image else super().result_order(region, result)

    def with_traced_strides(self, results: Sequence[Atom]) -> list[Atom]:
        restored = {
            atom: self._with_strides(atom, atom.type.layout.strides)
            for atom in dict.fromkeys(results)
            if self._relaid and atom not in self._params and len(shape_of(atom)) > 1
            if isinstance(atom.type.layout, layouts.Strided)
        }
        return [restored.get(atom, atom) for atom in results]

    def _with_strides(self, atom: Atom, strides: Sequence[Size]) -> Var:
        layout = layouts.Strided(layouts.device(atom.type), tuple(strides), 0)
        return self.out.call(
            "prims.inductor_force_stride_order.default",
            atom.type._replace(layout=layout),
            input=atom,
            stride=list(map(self.out.number, strides)),
        )

    def run(
        self, region: Region, window: Window, members: Function, totals: list[Var]
    ) -> list[Var]:
        self._trips = window.tiling.trips
        members = self._as_body(members)
        # Unread, but they make the piece wait until the last is stored.
        members.params += map(self._squeezed, totals)
        members.bindings = [
            replace(binding, op=DENSE) if demands.is_copy(binding) else binding
            for binding in members.bindings
        ]
        results = [Var(atom.type) for atom in members.results]
        self._invoke(members, (region, window.trimmed), results)
        return results

    def _squeezed(self, total: Var) -> Var:
        """Every call must pass the same strides, and those of an axis of size 1 change at will."""
        if not (ones := [axis for axis, size in enumerate(shape_of(total)) if size == 1]):
            return total
        return self.out.call("aten.squeeze.dims", self=total, dim=ones)

    def add(self, total: Var, piece: Var) -> Var:
        return self.out.call("aten.add.Tensor", total.type, self=total, other=piece)

    def store(self, result: Var, piece: Var, axis: int, start: Number) -> Var:
        """Of the functional ways to write a slice, Inductor does only this one always in place."""
        if self._trips > _MOST_KERNELS:
            rows = self.out.call(ROWS, piece=piece, axis=axis, start=start)
        else:
            rows = self.out.call(
                "prims.iota.default",
                length=self.out.extent(piece, axis),
                start=start,
                step=1,
                dtype=constant(torch.int64),
                device=constant(torch.device(layouts.device(result.type))),
                requires_grad=False,
            )
        indices = [*[None] * axis, rows]
        return self.out.call(
            "aten.index_put.default", result.type, self=result, indices=indices, values=piece
        )

    def isolate(self, binding: Binding, inlined: Mapping[Atom, Binding]) -> None:
        """Run it in a subgraph, with the `inlined` bindings that lead to it."""
        needed, pending = {binding}, [binding]
        while pending:
            found = {inlined[atom] for atom in pending.pop().uses() if atom in inlined} - needed
            needed |= found
            pending += found
        bindings = [*(b for b in self.out.bindings if b in needed), binding]
        self._invoke(reading_all(bindings, binding.defines()), binding, binding.defines())

    def _stretching_within(self, function: Function) -> Function:
        """With one row of each stretched axis passed in.

        Inductor fails on a stretched operand whose other strides are not the traced ones.
        """
        within, params = Builder(self._symbols), []
        for param in function.params:
            shape, layout, narrow = shape_of(param), param.type.layout, param
            if isinstance(layout, layouts.Strided) and all(map(within.can_compute, shape)):
                for axis, stride in enumerate(layout.strides):
                    if stride == 0 and shape[axis] not in (0, 1):
                        narrow = self.out.call(
                            "aten.slice.Tensor", self=narrow, dim=axis, start=0, end=1
                        )
            if narrow is not param:
                within.call("aten.expand.default", self=narrow, size=[*map(within.number, shape)])
                within.bindings[-1].results = [param]
            params.append(narrow)
        return replace(function, params=params, bindings=[*within.bindings, *function.bindings])

    def _invoke(self, function: Function, key: Hashable, results: Sequence[Var]) -> None:
        function = self._stretching_within(function)
        # A subgraph can use only the symbols that it is given.
        operands = list(dict.fromkeys([*self._symbols, *function.params]))
        if key not in self._bodies:
            returned = tuple(map(Slot, range(len(function.results))))
            attrs = {RETURNS: Opaque(repr(returned), returned)}
            name = f"pieces_{len(self._bodies)}"
            self._bodies[key] = replace(function, params=operands, attrs=attrs, name=name)
        body = self._bodies[key]
        arguments = [(calls.BODY, 0), body.name, *operands]
        self.out.call(
            "higher_order.invoke_subgraph",
            UNKNOWN,
            [Body(body.name, body, ())],
            **{calls.argument_name(None, i): value for i, value in enumerate(arguments)},
        )
        items = [Var(var.type) for var in results]
        self.out.bindings[-1].results = [*items]
        for item, var in zip(items, results, strict=True):
            self.out.bindings.append(Binding(CALLED, (item,), [var], {}))


def convolves(region: Region) -> bool:
    return any(
        calls.operator_name(member) in tables.CONVOLUTIONS for member in region.body.bindings
    )
