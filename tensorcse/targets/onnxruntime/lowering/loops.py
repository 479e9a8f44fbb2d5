"""A region as a Loop over pieces.

A loop, unlike unrolled copies, has the runtime pack each weight once, and takes any length.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import reduce

import onnx
from onnx import TypeProto, helper

from tensorcse.dialects.onnx import axes
from tensorcse.dialects.onnx.code import Code, Number, scalar
from tensorcse.dialects.onnx.forms import END
from tensorcse.dialects.onnx.node import known
from tensorcse.dialects.onnx.protos import DTYPE_CODES
from tensorcse.ir import sizes
from tensorcse.ir.axes import Cut, Region
from tensorcse.ir.constants import Const
from tensorcse.ir.program import Atom, Binding, Body, Function, Var
from tensorcse.ir.sizes import Size
from tensorcse.ir.types import Type
from tensorcse.passes.lifting import close

LOOP_MARK = "tensorcse: part of the plan for a memory budget"
LOOPS_CARRY_SEQUENCES = 13  # the opset
CARRIED_DTYPES = frozenset(
    {"bool", "float16", "float32", "float64", "string"}
    | {f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
)
"""Those that every opset allows in a loop, a slice and a sequence."""
_WHOLE = 1 << 40  # a piece longer than any tensor

ShapeAtSample = Callable[[Atom], tuple[int, ...]]


class RegionLoop:
    """`value` and `proven` give the written value and the always-true type of a planned one."""

    def __init__(
        self,
        region: Region,
        outer: Code,
        value: Callable[[Atom], Atom],
        proven: Callable[[Atom], Type],
        opset: int,
    ) -> None:
        self._opset = opset
        self._region, self._outer, self._value, self._proven = region, outer, value, proven
        self._body = Code({})
        self._pieces: dict[Atom, Atom] = {}
        self._lengths: dict[tuple[Size, Fraction, Size], Size] = {}

    def write(
        self,
        result: Var,
        guard: Atom | None,
        shape: ShapeAtSample,
    ) -> None:
        """Where `guard` is false the axis facts may not hold, and there is one piece only."""
        region, outer, body = self._region, self._outer, self._body
        piece: Number = region.piece
        if guard is not None:
            piece = outer.emit(
                "Where", outer.emit("And", guard, self._is_large(shape)), piece, _WHOLE
            )
        length = self._length(shape)
        trips = outer.at_least(
            outer.emit("Div", outer.add(length, outer.subtract(piece, 1)), piece), 1
        )
        index, earlier = Var(name="piece"), Var(name="pieces")
        start = body.emit("Mul", index, piece)
        rest = body.subtract(body.subtract(length, start), piece)
        self._lead = body.at_least(body.subtract(start, region.halo), 0) if region.halo else start
        self._trail = body.at_least(body.subtract(rest, region.halo), 0)
        if region.halo and region.alignment > 1:
            steps = body.emit("Div", self._trail, region.alignment)
            self._trail = body.multiply(steps, region.alignment)
        for member in region.members:
            self._write_member(member)
        computed = self._pieces[region.output]
        if region.halo:
            first = body.subtract(start, self._lead)
            last = body.emit("Where", body.emit("Less", 0, rest), body.add(first, piece), END)
            computed = body.emit("Slice", computed, first, last, region.axis)
        if self._opset < LOOPS_CARRY_SEQUENCES:
            joined = self._appended(index, earlier, computed)
            function = Function([index, earlier], body.bindings, [joined])
            loop(outer, outer.atom(trips), function, [carried_tensor(outer, result)])
            return
        dtype, pieces = DTYPE_CODES[known(result.type.dtype)], Var(name="pieces")
        type = helper.make_sequence_type_proto(helper.make_tensor_type_proto(dtype, None))
        function = Function(
            [index, earlier], body.bindings, [body.emit("SequenceInsert", earlier, computed)]
        )
        loop(
            outer,
            outer.atom(trips),
            function,
            [(outer.emit("SequenceEmpty", dtype=dtype), pieces, type)],
        )
        outer.bindings.append(
            Binding("ConcatFromSequence", (pieces,), [result], {"axis": region.axis})
        )

    def _appended(self, index: Var, earlier: Var, computed: Atom) -> Var:
        """The first piece, or all pieces so far as one tensor."""
        joined = Var(Type(computed.type.dtype))
        concat = Binding("Concat", (earlier, computed), [joined], {"axis": self._region.axis})
        alone = Var(joined.type)
        branches = [
            Body("then_branch", Function([], [Binding("Identity", (computed,), [alone])], [alone])),
            Body("else_branch", Function([], [concat], [joined])),
        ]
        for branch in branches:
            close(branch)
        is_first, result = self._body.emit("Equal", index, scalar(0)), Var(name="pieces")
        self._body.bindings.append(Binding("If", (is_first,), [result], {}, branches))
        return result

    def _is_large(self, shape: ShapeAtSample) -> Atom:
        """Inputs that are no larger than one piece of the sample's may as well run whole."""
        outer, sliced = self._outer, [atom for atom, cut in self._region.inputs() if cut]
        one_piece = int(sum(math.prod(shape(atom)) for atom in sliced) * self._region.share)
        counts: list[Number] = [outer.emit("Size", self._value(atom)) for atom in sliced]
        return outer.emit("Less", one_piece, reduce(outer.add, counts))

    def _length(self, shape: ShapeAtSample) -> Number:
        """The output's rows, or with a halo a little fewer; the last piece takes what is left."""
        region = self._region
        anchor, cut = next((atom, cut) for atom, cut in region.inputs() if cut is not None)
        rows = self._outer.scale(self._outer.extent(self._value(anchor), cut.axis), 1 / cut.scale)
        if not region.halo:
            return rows
        lost = math.ceil(shape(anchor)[cut.axis] / cut.scale - region.length)
        return self._outer.subtract(rows, lost + region.alignment + 1)

    def _write_member(self, member: Binding) -> None:
        region, body = self._region, self._body
        cut = region.cuts[member.defines()[0]]
        pairs = zip(member.operands, region.operand_cuts[member], strict=True)
        operands = [atom and self._operand(atom, operand_cut) for atom, operand_cut in pairs]
        if (place := axes.size_argument(member, cut.axis)) is not None:
            index, entry = place
            (count,) = known(known(member.operands[index]).type.static_shape)
            trimmed = body.scale(body.add(self._lead, self._trail), cut.scale)
            trimmed = body.multiply(trimmed, self._outer.size(cut.outer))
            at_entry = body.multiply(trimmed, body.vector(*(int(i == entry) for i in range(count))))
            operands[index] = body.emit("Sub", known(operands[index]), at_entry)
        results = [var and Var(self._piece_type(var, cut), var.name) for var in member.results]
        self._pieces.update((a, b) for a, b in zip(member.results, results, strict=True) if a and b)
        piece = replace(member, operands=tuple(operands), results=results)
        body.bindings.append(with_local_weights(piece, body))

    def _operand(self, atom: Atom, cut: Cut | None) -> Atom:
        if atom in self._pieces:
            return self._pieces[atom]
        whole = self._value(atom)
        if cut is None:
            return whole
        body = self._body
        stop = body.subtract(
            self._outer.extent(whole, cut.axis), body.scale(self._trail, cut.scale)
        )
        first = body.scale(self._lead, cut.scale)
        return body.emit("Slice", whole, first, stop, cut.axis, type=self._piece_type(atom, cut))

    def _piece_type(self, atom: Atom, cut: Cut) -> Type:
        """Equal sizes that are trimmed alike stay equal, whether or not the guard holds."""
        type = self._proven(atom)
        if type.shape is None:
            return Type(type.dtype)
        length = self._lengths.setdefault(
            (type.shape[cut.axis], cut.scale, cut.outer), sizes.symbol()
        )
        return Type(type.dtype, (*type.shape[: cut.axis], length, *type.shape[cut.axis + 1 :]))


def loop(
    code: Code, trips: Atom, body: Function, carried: Sequence[tuple[Atom, Var, TypeProto]]
) -> None:
    """`body` takes the trip's number and the carried values, and returns the next of those.

    Each carried value is given as its first value, the result that holds its last, and its type.
    """
    going, still = Var(name="going"), Var(name="going")
    body.params.insert(1, going)
    body.bindings.append(Binding("Identity", (going,), [still]))
    body.results.insert(0, still)
    index = helper.make_tensor_value_info("trip", onnx.TensorProto.INT64, [])
    values = [helper.make_tensor_value_info("going", onnx.TensorProto.BOOL, [])]
    values += (helper.make_value_info("carried", type) for *_, type in carried)
    signature = helper.make_graph([], "planned", [index, *values], values)
    close(nested := Body("body", body, None, (onnx.AttributeProto.GRAPH, signature)))
    operands = code.emit("Reshape", trips, code.vector()), scalar(True), *(c[0] for c in carried)
    results: list[Var | None] = [result for _, result, _ in carried]
    mark = onnx.NodeProto(doc_string=LOOP_MARK)
    code.bindings.append(Binding("Loop", operands, results, {}, [nested], mark))


def carried_tensor(code: Code, result: Var) -> tuple[Atom, Var, TypeProto]:
    """It starts out empty, and may take any shape."""
    dtype = DTYPE_CODES[known(result.type.dtype)]
    return (
        code.emit("Cast", code.vector(), to=dtype),
        result,
        helper.make_tensor_type_proto(dtype, None),
    )


def with_local_weights(binding: Binding, body: Code) -> Binding:
    """ONNX Runtime blocks a convolution only if its weights are in its own graph.

    It folds these reshapes into such weights, without the copies that an initializer would cost.
    """

    def local(atom: Atom | None) -> Atom | None:
        if not isinstance(atom, Const) or binding.op not in ("BatchNormalization", "Conv"):
            return atom
        shape = body.vector(*known(atom.type.static_shape))
        return body.emit("Reshape", atom, shape, type=atom.type._replace(contents=None))

    return replace(binding, operands=tuple(map(local, binding.operands)))
