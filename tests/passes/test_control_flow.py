"""Reuse within branches and loops, and what may leave them."""

import pytest

from tests.support.programs import check, check_body, check_kept, ints, simplified

PARAMS = "%c: bool[], %trips: int64[], %x: float32[n, 4], %y: float32[m, 4], %i: int64[k]"


def branch(then, otherwise, condition="%c", result="%r"):
    bodies = f"then_branch=func() {{ {then} }}, else_branch=func() {{ {otherwise} }}"
    return f"{result} = If({condition}, {bodies}) "


def loop(work, header="%trips, _"):
    """Adds %w to the carried %sum in each iteration."""
    body = f"func(%step, %go, %sum) {{ {work} %next = Add(%sum, %w) return %go, %next }}"
    return f"%r = Loop({header}, %x, body={body}) return %r"


def test_a_value_from_before_is_reused_inside():
    check_body(
        PARAMS,
        "%a = Exp(%x)"
        + branch("%b = Exp(%x) %d = Sin(%b) return %d", "return %y")
        + "return %a, %r",
        "%a = Exp(%x)" + branch("%d = Sin(%a) return %d", "return %y") + "return %a, %r",
    )


def test_a_value_from_one_branch_is_not_reused_after_it():
    check_kept(PARAMS, branch("%a = Exp(%x) return %a", "return %y") + "%b = Exp(%x) return %r, %b")


def test_branches_share_nothing_that_cannot_leave_them():
    work = "%noise = RandomNormalLike(%x) %a = Exp(%noise)"
    check_kept(PARAMS, branch(f"{work} return %a", f"{work} %b = Sin(%a) return %b") + "return %r")


def test_work_of_both_branches_is_done_once():
    work = "%a = Gather(%x, %i) %b = Exp(%a)"
    check_body(
        PARAMS,
        branch(f"{work} %d = Sin(%b) return %d", f"{work} %d = Cos(%b) return %d") + "return %r",
        work + branch("%d = Sin(%b) return %d", "%d = Cos(%b) return %d") + "return %r",
    )


def test_work_that_is_dead_in_one_branch_stays_in_the_other():
    work = "%a = Gather(%x, %i)"
    check_body(
        PARAMS,
        branch(f"{work} return %a", f"{work} return %y") + "return %r",
        branch(f"{work} return %a", "return %y") + "return %r",
    )


def test_equal_branchings_merge():
    arms = "%a = Exp(%x) return %a", "%a = Sin(%y) return %a"
    check_body(
        PARAMS,
        branch(*arms) + branch(*arms, result="%s") + "return %r, %s",
        branch(*arms) + "return %r, %r",
    )


def test_equal_branchings_merge_although_more_is_known_at_the_second():
    arms = "%a = Exp(%y) return %a", "return %x"
    forcing = f"%one = Squeeze(%y, {ints(0)})"
    check_body(
        PARAMS,
        branch(*arms) + forcing + branch(*arms, result="%s") + "return %r, %one, %s",
        branch(*arms) + forcing + "return %r, %one, %r",
    )


def test_equal_branchings_merge_although_more_is_available_at_the_second():
    arms = "%a = Exp(%x) return %a", "return %y"
    check_body(
        PARAMS,
        branch(*arms) + "%b = Exp(%x)" + branch(*arms, result="%s") + "return %r, %b, %s",
        branch(*arms) + "%b = Exp(%x) return %r, %b, %r",
    )


def test_equal_bodies_share_a_function_but_not_their_captures():
    check(
        "func @main(%c, %x: float32[4], %y: float32[4]) {"
        + branch("%a = Exp(%x) return %a", "%a = Exp(%y) return %a")
        + "return %r }",
        """func @exp(%p) { %a = Exp(%p) return %a }
           func @main(%c, %x, %y) {
             %r = If(%c, then_branch=@exp[%x], else_branch=@exp[%y])  return %r
           }""",
    )


@pytest.mark.parametrize(("condition", "op"), [("bool[]{true}", "Exp"), ("bool[1]{false}", "Sin")])
def test_a_branch_on_a_constant_is_inlined(condition, op):
    check_body(
        PARAMS,
        branch("%a = Exp(%x) return %a", "%a = Sin(%x) return %a", condition)
        + f"%b = {op}(%x) return %r, %b",
        f"%a = {op}(%x) return %a, %a",
    )


def test_a_branch_on_a_known_size_is_inlined():
    check_body(
        PARAMS,
        f"%s = Shape(%x, start=1) %wide = Equal(%s, {ints(4)})"
        + branch("my.Log(%x) return %x", "my.Log(%y) return %y", "%wide")
        + "return %r",
        "my.Log(%x) return %x",
    )


def test_a_size_forced_in_a_branch_is_not_known_outside():
    check_kept(
        PARAMS,
        branch(f"%a = Squeeze(%x, {ints(0)}) return %a", "return %y")
        + "%n = Shape(%x) return %r, %n",
    )


def test_a_result_has_only_the_sizes_that_both_branches_give():
    main = simplified(f"func @f({PARAMS}) {{ {branch('return %x', 'return %y')} return %r }}").main
    rows, columns = main.results[0].type.shape
    assert columns == 4
    assert all(rows not in param.type.shape for param in main.params)


def test_a_value_from_before_a_loop_is_reused_inside():
    check_body(
        PARAMS,
        "%a = Gather(%x, %i) my.Log(%a)" + loop("%w = Gather(%x, %i)"),
        "%w = Gather(%x, %i) my.Log(%w)" + loop(""),
    )


@pytest.mark.parametrize("work", ["%a = Exp(%y) %w = Mul(%a, %y)", "%w = Transpose(%y)"])
def test_invariant_work_that_cannot_fail_leaves_a_loop(work):
    check_body(PARAMS, loop(work), work + loop(""))


MAY_FAIL = [
    "%w = Gather(%x, %i)",
    "%w = Add(%x, %y)",
    "%w = MatMul(%x, %y)",
    f"%w = Reshape(%y, {ints(2, 4)})",
    "%a = Div(%trips, %trips) %w = Cast(%a, to=1)",
]


@pytest.mark.parametrize("work", MAY_FAIL)
@pytest.mark.parametrize("header", ["%trips, _", "int64[]{0}, _", "int64[]{2}, %c"])
def test_work_that_may_fail_stays_in_a_loop_that_may_not_run(work, header):
    check_kept(PARAMS, loop(work, header))


@pytest.mark.parametrize("work", MAY_FAIL)
def test_work_that_may_fail_leaves_a_loop_that_runs(work):
    header = "int64[]{2}, bool[]{true}"
    check_body(PARAMS, loop(work, header), work + loop("", header))


@pytest.mark.parametrize(
    "work",
    [
        "%w = Exp(%sum)",
        "%w = Cast(%step, to=1)",
        "%w = RandomNormalLike(%x)",
        "%a = my.Unknown(%x) %w = Exp(%a)",
        "%a = Shape(%sum) %w = Cast(%a, to=1)",
    ],
)
def test_varying_work_stays_in_a_loop(work):
    check_kept(PARAMS, loop(work, "int64[]{2}, _"))


def test_guarded_work_leaves_a_loop_only_with_its_guard():
    work = branch("%a = Gather(%x, %i) return %a", "return %x", result="%w")
    check_kept(PARAMS, loop(work))
    check_body(PARAMS, loop(work, "int64[]{2}, _"), work + loop("", "int64[]{2}, _"))


def test_the_body_of_an_unknown_operator_is_simplified_alone():
    check_body(
        PARAMS,
        "%a = Exp(%x) my.Run(%a, body=func() { %b = Exp(%x) %d = Exp(%x) return %b, %d }) return",
        "%a = Exp(%x) my.Run(%a, body=func() { %b = Exp(%x) return %b, %b }) return",
    )
