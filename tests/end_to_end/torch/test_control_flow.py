import pytest
import torch
from torch._higher_order_ops.scan import scan
from torch.nn.attention.flex_attention import flex_attention

from tensorcse.driver.torch.ahead_of_time import optimize_exported
from tests.support.torch_harness import Wrapped, compare, compiled, count


def branches(flag, x, w):
    outer = x @ w.t()

    def then(x):
        return (x @ w.t()).sin() + x.cos() * (1 / x.shape[0])

    def otherwise(x):
        return x.cos() - x @ w.t() + x @ w

    return outer * (1 / x.shape[0]) + torch.cond(flag, then, otherwise, (x,))


def loop(trips, x, w):
    def body(i, first, second):
        return i + 1, (first @ w.t() + (x @ w).tanh()).sin(), second + first @ w

    start = torch.tensor(0), torch.zeros_like(x), torch.zeros_like(x)
    _, first, second = torch.while_loop(lambda i, *_: i < trips, body, start)
    return first - second


@pytest.mark.parametrize("backend", ["tensorcse_eager", "tensorcse"])
def test_branches_reuse_outer_values_and_share_work(backend):
    function, reports = compiled(branches, backend, dynamic=True, fullgraph=True)
    for flag, rows in ((True, 3), (False, 5)):
        compare(function, branches, torch.tensor(flag), torch.randn(rows, 4), torch.randn(4, 4))
    (report,) = reports
    assert (count(report.before, "mm"), count(report.after, "mm")) == (4, 2)
    assert count(report.after, "cos") == 1


def test_branches_in_training():
    function, _ = compiled(branches, fullgraph=True)
    x, w = torch.randn(3, 4, requires_grad=True), torch.randn(4, 4, requires_grad=True)
    for flag in (True, False):
        compare(function, branches, torch.tensor(flag), x, w)


@pytest.mark.parametrize("backend", ["tensorcse_eager", "tensorcse"])
def test_invariant_work_leaves_a_loop(backend):
    function, reports = compiled(loop, backend, dynamic=True, fullgraph=True)
    for trips, rows in ((3, 3), (0, 5)):
        compare(function, loop, torch.tensor(trips), torch.randn(rows, 4), torch.randn(4, 4))
    assert count(reports[0].hoisted, "mm") == 1


@pytest.mark.parametrize(("function", "first"), [(branches, True), (loop, 2)])
def test_exported_control_flow_can_be_traced_again(function, first):
    inputs = torch.tensor(first), torch.randn(3, 4), torch.randn(4, 4)
    shapes = ((None, {0: torch.export.Dim("rows")}, None),)
    program = torch.export.export(Wrapped(function), inputs, dynamic_shapes=shapes)
    optimized, report = optimize_exported(program)
    assert report.hoisted
    for each in (optimized, optimized.run_decompositions()):
        compare(each.module(), function, inputs[0], torch.randn(6, 4), inputs[2])


def test_what_can_fail_stays_in_a_loop_that_may_not_run():
    def function(trips, x, index):
        body = lambda i, total: (i + 1, total + x[index] // index)  # noqa: E731
        return torch.while_loop(lambda i, _: i < trips, body, (torch.tensor(0), x * 2))[1]

    optimized, reports = compiled(function, fullgraph=True)
    compare(optimized, function, torch.tensor(0), torch.tensor([1, 2]), torch.tensor([0, 9]))
    assert not reports[0].hoisted


def test_bodies_with_different_constants_stay_apart():
    def function(flag, x):
        first = torch.cond(flag, lambda: x + torch.tensor([1.0, 2.0]), lambda: x.sin())
        return first * torch.cond(flag, lambda: x + torch.tensor([3.0, 4.0]), lambda: x.sin())

    compare(compiled(function, fullgraph=True)[0], function, torch.tensor(True), torch.randn(2))


def test_equal_scans_merge_and_their_bodies_are_simplified():
    def step(carry, x):
        return carry + x.exp() + x.exp(), carry * 2

    def function(start, xs):
        return scan(step, start, xs)[1] + scan(step, start, xs)[0]

    optimized, reports = compiled(function, fullgraph=True)
    compare(optimized, function, torch.randn(3), torch.randn(4, 3))
    assert count(reports[0].after, "scan") == count(reports[0].after, "exp") == 1


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_with_a_mask_graph():
    def function(q, bias):
        def attend():
            return flex_attention(q, q, q, score_mod=lambda s, b, h, i, j: s + bias[j])

        return attend() + attend()

    inputs = torch.randn(1, 2, 8, 16), torch.randn(8)
    optimized, reports = compiled(function, fullgraph=True)
    torch.testing.assert_close(optimized(*inputs), function(*inputs))
    assert count(reports[0].after, "flex_attention") == 1


@pytest.mark.parametrize("training", [False, True])
def test_nested_compile_regions(training):
    @torch.compiler.nested_compile_region
    def layer(x):
        return x.sin() * x.sin()

    def function(x):
        return layer(layer(x)) + layer(x)

    compare(compiled(function, fullgraph=True)[0], function, torch.randn(4, requires_grad=training))
