"""Each rule for data movement, and the nearest case in which it must not fire."""

import pytest
from onnx import TensorProto

from tests.support.programs import END, check_body, check_kept, ints

PARAMS = "%x: float32[n, 4, 6], %y: float32[n, 2, 6], %row: float32[1, 6], %none: float32[n, 0, 6]"


def cut(source, start, stop, axis=1):
    return f"Slice({source}, {ints(start)}, {ints(stop)}, {ints(axis)})"


JOINED = "%a = Concat(%x, %y, axis=1)"
REWRITTEN = {
    "same shape": (f"%r = Reshape(%x, {ints(0, 4, -1)})", "%x"),
    "same expansion": (f"%r = Expand(%x, {ints(1, 6)})", "%x"),
    "reshape of reshape": (
        f"%a = Flatten(%x) %r = Reshape(%a, {ints(0, 3, 8)})",
        f"Reshape(%x, {ints(0, 3, 8)})",
    ),
    "squeeze of unsqueeze": (f"%a = Unsqueeze(%x, {ints(1)}) %r = Squeeze(%a, {ints(1)})", "%x"),
    "expand of expand": (
        f"%a = Expand(%row, {ints(3, 6)}) %r = Expand(%a, {ints(2, 1, 1)})",
        f"Expand(%row, {ints(2, 3, 6)})",
    ),
    "identity permutation": ("%r = Transpose(%x, perm=(0, 1, 2))", "%x"),
    "transpose of transpose": (
        "%a = Transpose(%x, perm=(1, 0, 2)) %r = Transpose(%a, perm=(0, 2, 1))",
        "Transpose(%x, perm=(1, 2, 0))",
    ),
    "inverse transposes": ("%a = Transpose(%x) %r = Transpose(%a)", "%x"),
    "only unit axes move": ("%r = Transpose(%row)", f"Reshape(%row, {ints(6, 1)})"),
    "same dtype": ("%r = Cast(%x, to=1)", "%x"),
    "whole slice": (f"%r = {cut('%x', 0, END, axis=0)}", "%x"),
    "slice of slice": (f"%a = {cut('%x', 1, 9)} %r = {cut('%a', 1, -1)}", cut("%x", 2, 3)),
    "slice that is one part": (f"{JOINED} %r = {cut('%a', 4, END)}", "%y"),
    "slice within one part": (f"{JOINED} %r = {cut('%a', 4, 5)}", cut("%y", 0, 1)),
    "single part": ("%r = Concat(%x, axis=0)", "%x"),
    "empty part": ("%r = Concat(%x, %none, %y, axis=1)", "Concat(%x, %y, axis=1)"),
    "adjacent slices": (
        f"%a = {cut('%x', 0, 1)} %b = {cut('%x', 1, 3)} %r = Concat(%a, %b, axis=1)",
        cut("%x", 0, 3),
    ),
    "slices that make the whole": (
        f"%a = {cut('%x', 0, 2, 0)} %b = {cut('%x', 2, END, 0)} %r = Concat(%a, %b, axis=0)",
        "%x",
    ),
}
KEPT = {
    "other shape": f"%r = Reshape(%x, {ints(0, 6, 4)})",
    "expansion that adds an axis": f"%r = Expand(%x, {ints(1, 1, 1, 1)})",
    "transpose of equal sizes": "%a = Concat(%x, %y, axis=1) %r = Transpose(%a, perm=(0, 2, 1))",
    "slice that may be short": f"%r = {cut('%x', 0, 512, axis=0)}",
    "reversal": f"%r = Slice(%x, {ints(-1)}, {ints(-END)}, {ints(1)}, {ints(-1)})",
    "slices on two axes": f"%a = {cut('%x', 1, 3)} %r = {cut('%a', 1, 3, axis=2)}",
    "slice over the seam": f"{JOINED} %r = {cut('%a', 3, 5)}",
    "slice across the parts": f"{JOINED} %r = {cut('%a', 0, 4, axis=2)}",
    "slices with a gap": (
        f"%a = {cut('%x', 0, 1)} %b = {cut('%x', 2, 4)} %r = Concat(%a, %b, axis=1)"
    ),
    "slices exchanged": (
        f"%a = {cut('%x', 0, 2)} %b = {cut('%x', 2, 3)} %r = Concat(%b, %a, axis=1)"
    ),
    "slices of two tensors": (
        f"%a = {cut('%y', 0, 1)} %b = {cut('%x', 1, 4)} %r = Concat(%a, %b, axis=1)"
    ),
    "adding zero": "%r = Add(%x, float32[]{0})",
    "multiplying by zero": "%r = Mul(%x, float32[]{0})",
    "subtracting from itself": "%r = Sub(%x, %x)",
    "reassociation": "%a = Add(%x, float32[]{1}) %r = Add(%a, float32[]{2})",
}


@pytest.mark.parametrize("rule", REWRITTEN)
def test_rewritten(rule):
    before, value = REWRITTEN[rule]
    after = f"return {value}" if value.startswith("%") else f"%r = {value} return %r"
    check_body(PARAMS, f"{before} return %r", after)


@pytest.mark.parametrize("case", KEPT)
def test_kept(case):
    check_kept(PARAMS, f"{KEPT[case]} return %r")


def casts(source, *targets):
    steps = (f"%{i + 1} = Cast(%{i}, to={getattr(TensorProto, t)})" for i, t in enumerate(targets))
    return f"%0: {source}[n]", f"{' '.join(steps)} return %{len(targets)}"


@pytest.mark.parametrize(
    ("source", "chain", "left"),
    [
        ("float32", ["DOUBLE", "FLOAT"], []),
        ("bfloat16", ["FLOAT", "BFLOAT16"], []),
        ("int32", ["DOUBLE", "INT32"], []),
        ("int8", ["INT64", "FLOAT"], ["FLOAT"]),
        ("bool", ["INT64", "FLOAT"], ["FLOAT"]),
    ],
)
def test_a_lossless_cast_is_skipped(source, chain, left):
    check_body(*casts(source, *chain), casts(source, *left)[1])


@pytest.mark.parametrize(
    ("source", "chain"),
    [
        ("float32", ["FLOAT16", "FLOAT"]),
        ("float16", ["BFLOAT16", "FLOAT16"]),
        ("float32", ["INT64", "FLOAT"]),
        ("int64", ["DOUBLE", "INT64"]),
        ("int32", ["FLOAT", "INT32"]),
        ("int8", ["UINT64", "FLOAT"]),
        ("int16", ["FLOAT", "INT8"]),
        ("int64", ["BOOL", "INT64"]),
        ("float32", ["DOUBLE", "STRING"]),
    ],
)
def test_a_lossy_cast_stays(source, chain):
    check_kept(*casts(source, *chain))
