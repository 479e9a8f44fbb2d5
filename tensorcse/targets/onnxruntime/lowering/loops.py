"""A region as a Loop over pieces.

A loop, unlike unrolled copies, has the runtime pack each weight once, and takes any length.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import reduce
from typing import NamedTuple

import onnx
from onnx import TypeProto, helper

from tensorcse.dialects.onnx import axes
from tensorcse.dialects.onnx.code import Code, Number, scalar
from tensorcse.dialects.onnx.forms import END
from tensorcse.dialects.onnx.node import known
from tensorcse.dialects.onnx.protos import DTYPE_CODES
from tensorcse.ir import sizes
from tensorcse.ir.constants import Const
from tensorcse.ir.program import Atom, Binding, Body, Function, Var
from tensorcse.ir.regions import Region, cut_of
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


class _Carried(NamedTuple):
    """What a loop hands from one trip to the next."""

    first: Atom
    param: Var
    next: Atom
    last: Var
    type: TypeProto


class RegionLoop:
    """`operands` are the region's as they were written, and `proven` gives an always-true type."""

    def __init__(
        self,
        region: Region,
        outer: Code,
        operands: Sequence[Atom],
        proven: Callable[[Atom], Type],
        opset: int,
    ) -> None:
        self._region, self._outer, self._proven, self._opset = region, outer, proven, opset
        self._wholes: dict[Atom, Atom] = dict(zip(region.body.params, operands, strict=True))
        self._sliced = [(param, param.cut) for param in region.body.params if param.cut]
        self._body, self._index = Code({}), Var(name="piece")
        self._after: list[Binding] = []
        self._pieces: dict[Atom, Atom] = {}
        self._lengths: dict[tuple[Size, Fraction, Size], Size] = {}

    def write(self, results: Sequence[Var], guard: Atom | None, shape: ShapeAtSample) -> None:
        """Where `guard` is false the axis facts may not hold, and there is one piece only."""
        tiling, outer, body = self._region.tiling, self._outer, self._body
        piece: Number = tiling.piece
        if guard is not None:
            piece = outer.emit(
                "Where", outer.emit("And", guard, self._is_large(shape)), piece, _WHOLE
            )
        length = self._length(shape)
        trips = outer.at_least(
            outer.emit("Div", outer.add(length, outer.subtract(piece, 1)), piece), 1
        )
        start = body.emit("Mul", self._index, piece)
        rest = body.subtract(body.subtract(length, start), piece)
        self._lead = body.at_least(body.subtract(start, tiling.halo), 0) if tiling.halo else start
        self._trail = body.at_least(body.subtract(rest, tiling.halo), 0)
        if tiling.halo and tiling.alignment > 1:
            steps = body.emit("Div", self._trail, tiling.alignment)
            self._trail = body.multiply(steps, tiling.alignment)
        for member in self._region.body.bindings:
            self._write_member(member)
        carried = []
        for result, inner in zip(results, self._region.body.results, strict=True):
            computed, cut = self._pieces[inner], cut_of(inner)
            if cut is None:
                carried.append(self._summed(computed, result))
                continue
            if tiling.halo:
                first = body.subtract(start, self._lead)
                last = body.emit("Where", body.emit("Less", 0, rest), body.add(first, piece), END)
                computed = body.emit("Slice", computed, first, last, cut.axis)
            join = self._listed if self._opset >= LOOPS_CARRY_SEQUENCES else self._appended
            carried.append(join(computed, result, cut.axis))
        params = [self._index, *(each.param for each in carried)]
        function = Function(params, body.bindings, [each.next for each in carried])
        loop(outer, outer.atom(trips), function, [(c.first, c.last, c.type) for c in carried])
        outer.bindings += self._after

    def _summed(self, computed: Atom, result: Var) -> _Carried:
        """Half precision would lose more with each piece."""
        dtype, total = known(result.type.dtype), result
        if dtype == "float16":
            dtype, total = "float32", Var(name="total")
            computed = self._body.emit("Cast", computed, to=DTYPE_CODES[dtype])
            self._after.append(Binding("Cast", (total,), [result], {"to": DTYPE_CODES["float16"]}))
        earlier, type = Var(name="total"), helper.make_tensor_type_proto(DTYPE_CODES[dtype], None)
        added = self._body.emit("Add", earlier, computed)
        return _Carried(Const.of(0, dtype), earlier, added, total, type)

    def _listed(self, computed: Atom, result: Var, axis: int) -> _Carried:
        """In a sequence, which is concatenated once."""
        dtype = DTYPE_CODES[known(result.type.dtype)]
        earlier, pieces = Var(name="pieces"), Var(name="pieces")
        type = helper.make_sequence_type_proto(helper.make_tensor_type_proto(dtype, None))
        self._after.append(Binding("ConcatFromSequence", (pieces,), [result], {"axis": axis}))
        # One of its own for each result, since a loop may take over what it is given.
        self._outer.bindings.append(
            Binding("SequenceEmpty", (), [empty := Var()], {"dtype": dtype})
        )
        longer = self._body.emit("SequenceInsert", earlier, computed)
        return _Carried(empty, earlier, longer, pieces, type)

    def _appended(self, computed: Atom, result: Var, axis: int) -> _Carried:
        """The first piece, or all pieces so far as one tensor."""
        earlier, joined = Var(name="pieces"), Var(Type(computed.type.dtype))
        concat = Binding("Concat", (earlier, computed), [joined], {"axis": axis})
        alone = Var(joined.type)
        branches = [
            Body("then_branch", Function([], [Binding("Identity", (computed,), [alone])], [alone])),
            Body("else_branch", Function([], [concat], [joined])),
        ]
        for branch in branches:
            close(branch)
        is_first, longer = self._body.emit("Equal", self._index, scalar(0)), Var(name="pieces")
        self._body.bindings.append(Binding("If", (is_first,), [longer], {}, branches))
        first, _, type = carried_tensor(self._outer, result)
        return _Carried(first, earlier, longer, result, type)

    def _is_large(self, shape: ShapeAtSample) -> Atom:
        """Inputs that are no larger than one piece of the sample's may as well run whole."""
        outer, sliced = self._outer, [param for param, _ in self._sliced]
        one_piece = int(sum(math.prod(shape(atom)) for atom in sliced) * self._region.tiling.share)
        counts: list[Number] = [outer.emit("Size", self._wholes[atom]) for atom in sliced]
        return outer.emit("Less", one_piece, reduce(outer.add, counts))

    def _length(self, shape: ShapeAtSample) -> Number:
        """The region's rows, or with a halo a little fewer; the last piece takes what is left."""
        tiling, (anchor, cut) = self._region.tiling, self._sliced[0]
        rows = self._outer.scale(self._outer.extent(self._wholes[anchor], cut.axis), 1 / cut.scale)
        if not tiling.halo:
            return rows
        lost = math.ceil(shape(anchor)[cut.axis] / cut.scale - tiling.length)
        return self._outer.subtract(rows, lost + tiling.alignment + 1)

    def _write_member(self, member: Binding) -> None:
        body, cut = self._body, member.defines()[0].cut
        operands = [atom and self._operand(atom) for atom in member.operands]
        if cut is not None and (place := axes.size_argument(member, cut.axis)) is not None:
            index, entry = place
            (count,) = known(known(member.operands[index]).type.static_shape)
            trimmed = body.scale(body.add(self._lead, self._trail), cut.scale)
            trimmed = body.multiply(trimmed, self._outer.size(cut.outer))
            at_entry = body.multiply(trimmed, body.vector(*(int(i == entry) for i in range(count))))
            operands[index] = body.emit("Sub", known(operands[index]), at_entry)
        results = [var and Var(self._piece_type(var), var.name) for var in member.results]
        self._pieces.update((a, b) for a, b in zip(member.results, results, strict=True) if a and b)
        piece = replace(member, operands=tuple(operands), results=results)
        body.bindings.append(with_local_weights(piece, body))

    def _operand(self, atom: Atom) -> Atom:
        if atom in self._pieces:
            return self._pieces[atom]
        whole, body = self._wholes.get(atom, atom), self._body
        if (cut := cut_of(atom)) is None:
            return whole
        stop = body.subtract(
            self._outer.extent(whole, cut.axis), body.scale(self._trail, cut.scale)
        )
        first = body.scale(self._lead, cut.scale)
        return body.emit("Slice", whole, first, stop, cut.axis, type=self._piece_type(atom))

    def _piece_type(self, atom: Atom) -> Type:
        """Equal sizes that are trimmed alike stay equal, whether or not the guard holds."""
        type, cut = self._proven(atom), cut_of(atom)
        if type.shape is None or cut is None:
            return Type(type.dtype, type.shape)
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
