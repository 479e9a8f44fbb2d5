import pytest

from tests.support.programs import check_body, check_kept, floats, ints, simplified

XY = "%x: float32[n, 4], %y: float32[n, 4]"


def test_repeats_cascade():
    check_body(
        XY,
        """%a = Sub(%x, %y)  %b = Sub(%x, %y)
           %c = Exp(%a)      %d = Exp(%b)
           %e = Div(%c, %d)  return %e""",
        "%a = Sub(%x, %y)  %c = Exp(%a)  %e = Div(%c, %c)  return %e",
    )


def test_reuse_across_effects():
    check_body(
        XY,
        "%a = Exp(%x)  my.Log(%a)  %b = Exp(%x)  my.Log(%b)  return %a, %b",
        "%a = Exp(%x)  my.Log(%a)  my.Log(%a)  return %a, %a",
    )


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("Add(%x, %y)", "Add(%y, %x)"),
        ("Less(%x, %y)", "Greater(%y, %x)"),
        ("GreaterOrEqual(%x, %y)", "LessOrEqual(%y, %x)"),
        ("Softmax(%x)", "Softmax(%x, axis=1)"),
        ("Concat(%x, %y, axis=-1)", "Concat(%x, %y, axis=1)"),
        ("Gemm(%x, %y, transB=1)", "Gemm(%x, %y, alpha=1.0, transB=1)"),
        (f"ReduceSum(%x, {ints(0, -1)})", f"ReduceSum(%x, {ints(1, 0)}, keepdims=1)"),
        ("Transpose(%x)", "Transpose(%x, perm=(1, 0))"),
        (f"Unsqueeze(%x, {ints(1)})", f"Reshape(%x, {ints(0, 1, 4)})"),
        ("Pow(%x, float32[]{nan})", "Pow(%x, float32[]{nan})"),
        ("Elu(%x, alpha=nan)", "Elu(%x, alpha=nan)"),
        ("Clip(%x, _, float32[]{6})", "Clip(%x, _, float32[]{6})"),
    ],
)
def test_spellings_of_one_value(first, second):
    check_body(XY, f"%a = {first} %b = {second} return %a, %b", f"%a = {first} return %a, %a")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("Sub(%x, %y)", "Sub(%y, %x)"),
        ("Less(%x, %y)", "Greater(%x, %y)"),
        ("Max(%x, %y)", "Max(%y, %x)"),
        ("Sum(%x, %y, %x)", "Sum(%x, %x, %y)"),
        ("Concat(%x, %y, axis=0)", "Concat(%y, %x, axis=0)"),
        ("Softmax(%x)", "Softmax(%x, axis=0)"),
        ("Mul(%x, float32[]{0.0})", "Mul(%x, float32[]{-0.0})"),
        ("Mul(%x, float32[]{2})", "Mul(%x, float32[1, 1, 1]{2})"),
        ("Pow(%x, float32[]{0})", "Pow(%x, int32[]{0})"),
        ("Elu(%x, alpha=0.0)", "Elu(%x, alpha=-0.0)"),
        ("Clip(%x, _, float32[]{6})", "Clip(%x, float32[]{6})"),
    ],
)
def test_near_repeats_stay(first, second):
    check_kept(XY, f"%a = {first} %b = {second} return %a, %b")


@pytest.mark.parametrize(
    "call",
    [
        "my.Unknown(%x)",
        "RandomNormalLike(%x)",
        "RandomUniform(seed=1.0, shape=(2,))",
        "Dropout(%x, float32[]{0.5}, bool[]{true})",
        "DequantizeLinear(int8[1]{3}, float32[]{0.5})",
    ],
)
def test_impure_calls_stay(call):
    check_kept(XY, f"%a = {call} %b = {call} return %a, %b")


def test_tensors_made_from_nothing_merge():
    call = f"ConstantOfShape({ints(64, 64)}, value=float32[1]{{1}})"
    check_body("", f"%a = {call} %b = {call} return %a, %b", f"%a = {call} return %a, %a")


def test_equal_weights_are_one_handle():
    same, other = floats([1] * 200), floats([1] * 199 + [2])
    first, second, third = simplified(
        f"func @f() {{ return {same}, {other}, {same} }}"
    ).main.results
    assert first is third
    assert first is not second


def test_weights_without_data_equal_only_themselves():
    module = simplified("const $a: float32[4] const $b: float32[4] func @f() { return $a, $b }")
    assert len(set(module.main.results)) == 2


def test_results_merge_by_position():
    split = "Split(%x, axis=1, num_outputs=2)"
    check_body(
        XY,
        f"%a, %b = {split}  %c, %d = {split}  return %a, %d",
        f"%a, %b = {split}  return %a, %b",
    )


def test_the_number_of_required_results_is_part_of_the_key():
    check_kept(
        XY,
        "%a, %b = Split(%x, axis=1)  %c, %d, %e, %f = Split(%x, axis=1)  return %a, %c",
        opset=13,
    )


def test_a_twin_may_ask_for_more_results():
    norm = f"LayerNormalization(%x, {floats([1, 2, 3, 4])})"
    check_body(
        XY,
        f"%a = {norm}  %b, _, %inverse = {norm}  return %a, %b, %inverse",
        f"%a, _, %inverse = {norm}  return %a, %a, %inverse",
    )


def test_alias_chains_vanish():
    check_body(
        XY,
        """%a = Identity(%x)  %b = Identity(%a)  %c = Sub(%b, %a)
           %d = Identity(%c)  %e = Identity(%c)  return %b, %d, %e""",
        "%c = Sub(%x, %x)  return %x, %c, %c",
    )


def test_an_alias_of_a_constant_is_that_constant():
    check_body("", "%a = Identity(int8[]{1})  %b = Identity(%a)  return %b", "return int8[]{1}")


def test_the_earlier_name_survives():
    module = simplified(
        "func @f(%x) { %a = Exp(%x)  %b = Exp(%x)  %c = Identity(%b)  return %c, %a }"
    )
    assert [var.name for var in module.main.results] == ["a", "a"]


def test_an_element_of_a_known_sequence():
    check_body(
        XY,
        """%s = SequenceConstruct(%x, %y)
           %a = SequenceAt(%s, int64[]{0})  %b = SequenceAt(%s, int64[]{-1})  return %b, %a""",
        "return %y, %x",
    )
    check_kept(XY, "%s = SequenceConstruct(%x)  %a = SequenceAt(%s, int64[]{1})  return %a")


def test_dead_code_goes_but_unknown_effects_stay():
    check_body(
        XY,
        """%a = Exp(%x)  %b = Exp(%a)  %noise = RandomNormalLike(%b)
           %c = Neg(%y)  %d = my.Unknown(%c)  return %x""",
        "%c = Neg(%y)  %d = my.Unknown(%c)  return %x",
    )


def test_unread_optional_results_are_not_asked_for():
    check_body(
        XY,
        "%a, %indices, %inverse = Unique(%x)  return %a, %inverse",
        "%a, _, %inverse = Unique(%x)  return %a, %inverse",
    )


def test_a_chain_longer_than_the_stack():
    steps = (f"%{c}{i + 1} = Exp(%{c}{i})" for c in "ab" for i in range(1500))
    main = simplified(
        f"func @f(%a0) {{ %b0 = Identity(%a0) {' '.join(steps)} return %a1500, %b1500 }}"
    ).main
    assert len(main.bindings) == 1500
    assert main.results[0] is main.results[1]
