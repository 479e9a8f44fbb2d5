"""Writes ONNX operators on fewer rows."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from tensorcse.dialects.onnx import OnnxDialect, axes, forms
from tensorcse.dialects.onnx.code import Code, Number, scalar
from tensorcse.dialects.onnx.node import elements, known
from tensorcse.ir import sizes
from tensorcse.ir.facts import Facts
from tensorcse.ir.program import Atom, Binding, Module, Var, shape_of
from tensorcse.ir.rows import Lookup, Range
from tensorcse.ir.sample import Sample
from tensorcse.ir.sizes import Factor, Size, Symbol
from tensorcse.ir.types import Shape, Type
from tensorcse.passes.rows.writer import UnwritableError, Writer
from tensorcse.plan.row_costs import RuntimeSetting
from tensorcse.targets.onnxruntime.lowering.assumptions import input_sizes
from tensorcse.targets.onnxruntime.lowering.loops import CARRIED_DTYPES
from tensorcse.targets.onnxruntime.lowering.runtime import OnnxRuntime

_LIKELY_BATCH, _LIKELY_LENGTH = 8, 512
LIKELY_SIZES = f"a batch of {_LIKELY_BATCH}, and {_LIKELY_LENGTH} along other dynamic axes"
_ALLOWS_ZERO = 14  # the opset


def likely_sample(module: Module) -> Sample:
    """Not the user's, so that one file is simplified alike for every sample."""
    places = input_sizes(module).items()
    return Sample({size: _LIKELY_LENGTH if axis else _LIKELY_BATCH for size, (_, axis) in places})


class OnnxSetting(RuntimeSetting):
    def __init__(self, module: Module) -> None:
        self._module = module

    @cached_property
    def runtime(self) -> OnnxRuntime:
        return OnnxRuntime(self._module)

    @cached_property
    def sample(self) -> Sample:
        return likely_sample(self._module)

    def may_shrink(self, binding: Binding) -> bool:
        return self.runtime.may_repeat(binding)

    def writer(self) -> Writer:
        return _OnnxWriter(self._module)


class _Sizes(Code):
    """Reads a size off the first value that was offered with it, or else computes it from those."""

    def __init__(self) -> None:
        super().__init__({})
        self._holders: dict[Size, tuple[Atom, int, bool]] = {}

    def offer(self, atom: Atom) -> None:
        is_vector = len(shape_of(atom)) == 1 and atom.type.contents is not None
        for index, size in enumerate((atom.type.contents if is_vector else atom.type.shape) or ()):
            self._holders.setdefault(size, (atom, index, is_vector))

    def size(self, size: Size) -> Number:
        if isinstance(size, int) or size not in self._holders:
            return super().size(size)
        atom, index, is_vector = self._holders[size]
        return self.emit("Gather", atom, index) if is_vector else self.extent(atom, index)

    def _factor(self, factor: Factor) -> Number:
        if (size := sizes.of_factor(factor)) in self._holders:
            return self.size(size)
        if isinstance(factor, Symbol) or (factor.function == "floordiv" and factor.low < 0):
            raise UnwritableError
        return super()._factor(factor)

    def joined(self, numbers: Sequence[Number]) -> Atom:
        if len(constant := [n for n in numbers if isinstance(n, int)]) == len(numbers):
            return self.vector(*constant)
        return self.emit("Concat", *numbers, axis=0)


class _OnnxWriter(Writer):
    def __init__(self, module: Module) -> None:
        assert isinstance(module.dialect, OnnxDialect)
        self._opset, self._code = module.dialect.opset, _Sizes()
        for param in module.main.params:
            self.offer(param)

    def offer(self, atom: Atom) -> None:
        self._code.offer(atom)

    def written(self) -> list[Binding]:
        bindings, self._code.bindings = self._code.bindings, []
        return bindings

    def _emit(self, op: str, shape: Shape, source: Atom, *others: Number, **attrs: Any) -> Atom:
        if source.type.dtype not in CARRIED_DTYPES:
            raise UnwritableError
        result = self._code.emit(op, source, *others, type=Type(source.type.dtype, shape), **attrs)
        self.offer(result)
        return result

    def reshape(self, atom: Atom, shape: Shape) -> Atom:
        code, before = self._code, shape_of(atom)
        if before == shape:
            return atom
        if (target := forms.constant_target(before, shape, Facts())) is not None:
            return self._emit("Reshape", shape, atom, code.vector(*target))
        if self._opset < _ALLOWS_ZERO:  # a size of zero would be taken for a copied one
            raise UnwritableError
        return self._emit(
            "Reshape", shape, atom, code.joined([*map(code.size, shape)]), allowzero=1
        )

    def expand(self, atom: Atom, shape: Shape) -> Atom:
        pairs = zip(shape_of(atom), shape, strict=True)
        target = [1 if old == new else self._code.size(new) for old, new in pairs]
        return self._emit("Expand", shape, atom, self._code.joined(target))

    def tile(self, atom: Atom, axis: int, count: Size, shape: Shape) -> Atom:
        """One kernel, since a Reshape into an output is another copy."""
        if shape_of(atom)[axis] == 1:  # a reader that broadcasts then drops the Expand
            return self.expand(atom, shape)
        counts = [self._code.size(count) if each == axis else 1 for each in range(len(shape))]
        return self._emit("Tile", shape, atom, self._code.joined(counts))

    def pick(self, atom: Atom, axis: int, rows: Range | Lookup, shape: Shape) -> Atom:
        if isinstance(rows, Range):
            if rows.is_index:
                return self._emit("Gather", shape, atom, scalar(rows.start), axis=axis)
            stop = forms.END if rows.stop is None else rows.stop
            return self._emit("Slice", shape, atom, rows.start, stop, axis)
        arguments: Any = rows.arguments
        if rows.kind == "slice":
            start, stop, step = arguments
            if start.type.dtype != "int64":  # all four have one type
                raise UnwritableError
            return self._emit("Slice", shape, atom, start, stop, axis, step)
        (indices,) = arguments
        if rows.kind == "GatherND":
            if axis:
                raise UnwritableError
            return self.reshape(self._emit(rows.kind, (shape[0], *shape[2:]), atom, indices), shape)
        if rows.kind == "Gather":
            return self._emit(rows.kind, shape, atom, self.reshape(indices, rows.counts), axis=axis)
        indices = self.reshape(indices, (*[1] * axis, *rows.counts, *[1] * len(shape[axis + 2 :])))
        return self._emit(rows.kind, shape, atom, self.expand(indices, shape), axis=axis + 1)

    def rerun(
        self, binding: Binding, operands: Sequence[Atom | None], shapes: Sequence[Shape | None]
    ) -> list[Var]:
        olds, operands = binding.defines(), list(operands)
        new = {o: Var(Type(o.type.dtype, s), o.name) for o, s in zip(olds, shapes, strict=True)}
        for axis, size in enumerate(shapes[0] or ()):
            if size != shape_of(olds[0])[axis]:
                self._resize(binding, operands, axis, size)
        results = [var and new[var] for var in binding.results]
        self._code.bindings.append(replace(binding, operands=tuple(operands), results=results))
        for var in new.values():
            self.offer(var)
        return list(new.values())

    def _resize(self, binding: Binding, operands: list[Atom | None], axis: int, size: Size) -> None:
        place, code = axes.size_argument(binding, axis), self._code
        if binding.op in ("Concat", "Tile") and operands[0] is binding.operands[0]:
            size = known(sizes.exact_quotient(size, shape_of(operands[0])[axis]))
            if binding.op == "Tile":
                place = 1, axis
            elif isinstance(size, int):
                del operands[size:]
        if place is not None:
            index, entry = place
            vector = known(operands[index])
            stated = list(vector.type.contents or known(elements(vector)))
            numbers = [
                n if isinstance(n, int) else code.emit("Gather", vector, i)
                for i, n in enumerate(stated)
            ]
            numbers[entry], stated[entry] = code.size(size), size
            operands[index] = joined = code.joined(numbers)
            joined.type = Type("int64", (len(stated),), tuple(stated))

    def define(self, var: Var, atom: Atom) -> None:
        self._code.bindings.append(Binding("Identity", (atom,), [var], origin=self.origin.origin))

    def define_sizes(self, var: Var) -> None:
        code = self._code
        vector = code.joined([*map(code.size, known(var.type.contents))])
        self.define(var, vector if shape_of(var) else code.emit("Squeeze", vector))
