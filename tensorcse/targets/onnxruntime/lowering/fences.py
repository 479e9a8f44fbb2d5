"""Fences: dependences that carry no data. They make a runtime run one thing before another.

A token is an empty int64 vector that exists only once something else has run.

    b = f(a); m = Expand(x, s)    ->    b = f(a); m = Expand(x, Concat(s, token of b))
"""

from collections.abc import Sequence

import onnx

from tensorcse.dialects.onnx.code import Code, Number
from tensorcse.dialects.onnx.node import known
from tensorcse.ir.constants import Const
from tensorcse.ir.program import Atom, Binding, Function, Var
from tensorcse.ir.types import Type
from tensorcse.targets.onnxruntime.lowering.loops import (
    CARRIED_DTYPES,
    carried_tensor,
    loop,
    with_local_weights,
)

FENCE_MARK = "tensorcse: delays work, to save memory"


def token_after(late: Atom, code: Code, opset: int) -> Atom:
    if opset >= 15 and late.type.static_shape is None:
        return code.emit("Shape", late, start=0, end=0)
    # A static shape would be folded, so the dependence has to be on the data.
    flat = code.emit("Reshape", late, -1)
    if opset < 10:
        none = code.emit("Slice", flat, starts=(0,), ends=(0,))
    else:
        none = code.emit("Slice", flat, 0, 0)
    return code.emit("Cast", none, to=onnx.TensorProto.INT64)


def token_after_allocating(nbytes: int, wanted: Number, code: Code) -> Atom:
    """Allocate and free that many bytes, if `wanted` is 1.

    In a loop, the allocation is neither folded nor made part of the main graph's memory pattern.
    """
    body = Code({})
    index, result = Var(name="once"), Var(Type("int64"), "reserved")
    block = body.emit(
        "ConstantOfShape", body.emit("Add", index, nbytes), value=Const.of([0], "uint8")
    )
    token = body.emit("Cast", body.emit("Slice", block, 0, 0), to=onnx.TensorProto.INT64)
    function = Function([index, Var()], body.bindings, [token])
    loop(code, code.atom(wanted), function, [carried_tensor(code, result)])
    return result


def enclosed(
    inside: Sequence[Binding], needed: Sequence[Var], token: Atom | None, code: Code
) -> list[Var]:
    """Run bindings once in a loop, after the token, and return the `needed` results outside it.

    A body with an input of unknown shape gets no memory pattern, which would double its need.
    """
    body = Code({})
    for binding in inside:
        body.bindings.append(with_local_weights(binding, body))
    results = [Var(var.type, var.name) for var in needed]
    once = code.vector(1) if token is None else code.emit("Concat", 1, token, axis=0)
    function = Function([Var(name="once"), *(Var() for _ in needed)], body.bindings, list(needed))
    loop(code, once, function, [carried_tensor(code, result) for result in results])
    return results


def can_fence(value: Atom) -> bool:
    type = value.type
    return isinstance(value, Var) and type.dtype in CARRIED_DTYPES and type.shape is not None


def fenced(value: Atom, token: Atom, code: Code) -> Atom:
    """The same value, which a runtime cannot have before the token nor take for the original."""
    type = Type(value.type.dtype, value.type.shape)
    rank = len(known(type.shape))
    if type.dtype == "int64" and rank == 1:
        result = code.emit("Concat", value, token, axis=0, type=type)
    else:
        target = code.emit("Concat", code.vector(*[0] * rank), token, axis=0)
        result = code.emit("Reshape", value, target, type=type)
    code.bindings[-1].origin = onnx.NodeProto(doc_string=FENCE_MARK)
    return result
