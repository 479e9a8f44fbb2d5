import numpy as np
import pytest

from tests.support.programs import check_body, check_kept, floats, ints, simplified

WEIGHT = floats(range(100)).replace("[100]", "[4, 25]")


@pytest.mark.parametrize(
    ("call", "value"),
    [
        ("Div(int64[2]{-7, 7}, int64[]{2})", "int64[2]{-3, 3}"),
        ("Div(int32[2]{-7, 7}, int32[]{2})", "int32[2]{-3, 3}"),
        ("Mod(int64[]{-7}, int64[]{3})", "int64[]{2}"),
        ("Mod(int64[]{-7}, int64[]{3}, fmod=1)", "int64[]{-1}"),
        ("Div(float32[]{1}, float32[]{-0.0})", "float32[]{-inf}"),
        ("Neg(float32[]{0})", "float32[]{-0.0}"),
        ("Cast(float32[2]{-1.9, 1.9}, to=7)", ints(-1, 1)),
        ("Range(int64[]{5}, int64[]{0}, int64[]{-2})", ints(5, 3, 1)),
        ("Transpose(int64[2, 2]{1, 2, 3, 4})", "int64[2, 2]{1, 3, 2, 4}"),
    ],
)
def test_folded(call, value):
    check_body("", f"%r = {call} return %r", f"return {value}")


@pytest.mark.parametrize(
    "call",
    [
        "Div(int64[]{1}, int64[]{0})",
        f"Gather({ints(1, 2)}, int64[]{{2}})",
        f"Reshape({ints(1, 2)}, {ints(3)})",
        f"Add({ints(1, 2)}, {ints(1, 2, 3)})",
        "Cast(float32[]{nan}, to=7)",
        "Cast(float32[]{300}, to=2)",
        "Exp(float32[]{1})",
    ],
)
def test_errors_and_rounding_are_left_to_the_runtime(call):
    check_kept("", f"%r = {call} return %r")


@pytest.mark.parametrize(
    "call",
    [
        f"Expand(float32[]{{1}}, {ints(1000)})",
        "Range(int64[]{0}, int64[]{1000}, int64[]{1})",
        f"Cast({WEIGHT}, to=11)",
        f"DequantizeLinear({floats(range(100), 'int8')}, float32[]{{0.5}})",
    ],
)
def test_the_file_does_not_grow(call):
    check_kept("", f"%r = {call} return %r")


def test_a_weight_with_one_reader_is_folded():
    main = simplified(f"func @f() {{ %a = Transpose({WEIGHT}) %b = Neg(%a) return %b }}").main
    assert not main.bindings
    np.testing.assert_array_equal(main.results[0].array(), -np.arange(100).reshape(4, 25).T)


def test_a_tied_weight_is_not_stored_twice():
    main = simplified(
        f"func @f(%i) {{ %a = Gather({WEIGHT}, %i) %b = Transpose({WEIGHT}) return %a, %b }}"
    ).main
    gather, transpose = main.bindings
    assert gather.operands[0] is transpose.operands[0]
