"""What is merged and what is kept. `operators_left` also compares with eager mode."""

import pytest
import torch
from torch.nn import functional

import tensorcse
from tensorcse.dialects.aten import AtenDialect, tables
from tensorcse.dialects.aten.operators import find_target, read_schema
from tensorcse.driver.pipeline import count_operators
from tensorcse.importers.fx import import_graph
from tensorcse.ir.parser import parse
from tensorcse.ir.printer import to_text
from tensorcse.ir.verify import verify
from tensorcse.passes.simplify import simplify
from tests.support.torch_harness import Wrapped, count, operators_left, simplified, traced


@torch.library.custom_op("dialect_tests::plain", mutates_args=())
def plain(x: torch.Tensor) -> torch.Tensor:
    return x + 1


plain.register_fake(torch.empty_like)
LIBRARY = torch.library.Library("dialect_tests", "FRAGMENT")
LIBRARY.define(
    "tagged(Tensor x) -> Tensor", tags=(torch.Tag.pointwise, torch.Tag.pt2_compliant_tag)
)
LIBRARY.define("sloppy(Tensor x) -> Tensor")
for key in ("CPU", "Meta"):
    LIBRARY.impl("tagged", lambda x: x + 1, key)
    LIBRARY.impl("sloppy", lambda x: x.add_(1).clone(), key)
custom = torch.ops.dialect_tests

PAIRS = {
    "commutative": (lambda x, y: x * y, lambda x, y: y * x, "mul", 1),
    "mirrored": (lambda x, y: x <= y, lambda x, y: y >= x, "ge", 0),
    "scaled sum": (lambda x, y: x.add(y, alpha=2), lambda x, y: y.add(x, alpha=2), "add", 2),
    "other layouts": (lambda x, y: x + y.t(), lambda x, y: y.t() + x, "add", 2),
    "zeros of a maximum": (lambda x, y: x.maximum(y), lambda x, y: y.maximum(x), "maximum", 2),
    "negative axis": (lambda x, y: x.cumsum(-1), lambda x, y: x.cumsum(1), "cumsum", 1),
    "other axis": (lambda x, y: x.cumsum(-1), lambda x, y: x.cumsum(0), "cumsum", 2),
    "new axis": (lambda x, y: torch.stack([x], -1), lambda x, y: torch.stack([x], 1), "stack", 2),
    "default": (lambda x, y: x.topk(2)[0], lambda x, y: x.topk(2, 1)[1], "topk", 1),
    "transposes": (lambda x, y: x.t().exp(), lambda x, y: x.permute(-1, 0).exp(), "exp", 1),
    "two transposes": (lambda x, y: x.t().t().exp(), lambda x, y: x.exp(), "exp", 1),
    "views": (lambda x, y: x.view(2, 8).view(8, 2), lambda x, y: x.view(8, -1), "view", 1),
    "slices": (lambda x, y: x[1:][:2].exp(), lambda x, y: x[-3:3].exp(), "exp", 1),
    "strided slice": (lambda x, y: x[::2].exp(), lambda x, y: x[:2].exp(), "exp", 2),
    "slice of cat": (lambda x, y: torch.cat([x, y])[:4].exp(), lambda x, y: x.exp(), "cat", 0),
    "rejoined": (lambda x, y: torch.cat([x[:1], x[1:]]).exp(), lambda x, y: x.exp(), "cat", 0),
    "expands": (
        lambda x, y: x.expand(2, 4, 4).expand(3, 2, 4, 4),
        lambda x, y: x.expand(3, 2, 4, 4),
        "expand",
        1,
    ),
    "lossless cast": (lambda x, y: x.double().float().exp(), lambda x, y: x.exp(), "exp", 1),
    "lossy cast": (lambda x, y: x.half().float().exp(), lambda x, y: x.exp(), "exp", 2),
    "cast chain": (lambda x, y: (x > y).float().double(), lambda x, y: x, "_to_copy", 1),
    "clone": (lambda x, y: x.clone().exp(), lambda x, y: x.exp(), "clone", 0),
    "storage beyond a slice": (
        lambda x, y: torch.cat([x, y])[:4].as_strided((32,), (1,)),
        lambda x, y: x,
        "cat",
        1,
    ),
    "copy of the storage beyond a slice": (
        lambda x, y: torch.ops.aten._reshape_alias_copy(torch.cat([x, y])[:4], (32,), (1,)),
        lambda x, y: x,
        "cat",
        1,
    ),
    "custom": (lambda x, y: plain(x), lambda x, y: plain(x), "plain", 2),
    "tagged custom": (lambda x, y: custom.tagged(x), lambda x, y: custom.tagged(x), "tagged", 1),
    "undeclared write": (
        lambda x, y: x.exp() + custom.sloppy(x),
        lambda x, y: x.exp(),
        "exp",
        2,
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_pairs(name):
    first, second, op, left = PAIRS[name]

    def function(x, y):
        return first(x, y) / 3, second(x, y) / 5

    assert count(operators_left(function, torch.randn(4, 4), torch.randn(4, 4)), op) == left


def test_equal_sizes_merge():
    def function(x, y):
        joined = torch.cat([x, y])
        return torch.ones(joined.shape[0]).sum() + torch.ones(y.shape[0] + x.shape[0]).sum()

    left = operators_left(function, torch.randn(3), torch.randn(5), mode="symbolic")
    assert count(left, "ones") == 1


def test_dynamic_view_chain_is_rebuilt():
    def function(x):
        return x.view(-1).view(x.shape[0], 1, x.shape[1]).exp()

    assert count(operators_left(function, torch.randn(6, 4), mode="symbolic"), "view") == 1


def test_write_to_one_input_leaves_later_repeats_mergeable():
    def function(x, weight, cache):
        result = x @ weight.t() + x @ weight.t()
        cache.copy_(result)
        return result

    assert count(operators_left(function, *torch.randn(3, 4, 4)), "mm") == 1


def test_view_whose_shape_is_changed_stays_apart():
    def function(x):
        base = x.exp()
        first, second = base.view(2, 8), base.view(2, 8)
        first.t_()
        return first * 2, second * 3

    assert count(operators_left(function, torch.randn(4, 4)), "view") == 2


def exported_operators(function, *inputs):
    program = torch.export.export(Wrapped(function), inputs)
    return count_operators(simplified(program.graph_module, "export"))


@pytest.mark.parametrize(("dropout", "left"), [(0.0, 1), (0.5, 2)])
def test_attention_is_random_only_with_dropout(dropout, left):
    def function(q):
        first, second = (
            functional.scaled_dot_product_attention(q, q, q, dropout_p=dropout) for _ in range(2)
        )
        return first - second

    counts = exported_operators(function, torch.randn(1, 2, 4, 8))
    assert count(counts, "scaled_dot_product_attention") == left


@pytest.mark.parametrize(("training", "left"), [(False, 1), (True, 2)])
def test_batch_norm_writes_only_in_training(training, left):
    def function(x, mean, variance):
        first, second = (
            functional.batch_norm(x, mean, variance, training=training) for _ in range(2)
        )
        return first - second

    counts = exported_operators(function, torch.randn(4, 3), torch.zeros(3), torch.ones(3))
    assert count(counts, "batch_norm") == left


def test_reshapes_that_copy_stay_separate_outputs():
    def function(x):
        return x.t().reshape(-1)[:2], x.t().reshape(-1)[1:]

    assert count(exported_operators(function, torch.randn(3, 4)), "reshape") == 2


def test_exported_strides_are_not_trusted_before_a_view():
    def function(x, y):
        return (x + y).sum(), (y + x).view(-1).exp()

    assert count(exported_operators(function, torch.randn(3, 4), torch.randn(3, 4)), "add") == 2


def test_reshapes_to_a_scalar_merge():
    counts = exported_operators(lambda x: x.reshape(()) + x.reshape(()), torch.randn(1))
    assert count(counts, "reshape") == 1


def test_exported_shapes_are_not_trusted_after_a_squeeze_that_copies():
    function = Wrapped(lambda x: torch.squeeze_copy(x.exp()).view(-1, 3) * 2)
    shapes = (({0: torch.export.Dim.DYNAMIC},),)
    program = torch.export.export(function, (torch.ones(6, 3),), dynamic_shapes=shapes)
    assert tensorcse.optimize(program)[0].module()(torch.ones(1, 3)).shape == (1, 3)


def test_view_that_other_strides_would_fail_stays_in_its_loop():
    def function(count, x):
        def body(i, total):
            return i + 1, total + x.view(-1).sum()

        return torch.while_loop(lambda i, _: i < count, body, (count * 0, x.sum()))[1]

    program = torch.export.export(Wrapped(function), (torch.tensor(2), torch.ones(3, 4)))
    assert tensorcse.optimize(program)[0].module()(torch.tensor(0), torch.ones(4, 3).t()) == 12


@pytest.mark.parametrize("table", [tables.READ_STORAGE, tables.NEED_STRIDES, tables.CLAMP_SIZES])
def test_hazards_hold_for_the_variants_that_copy_or_write(table):
    variants = {name + suffix for name in table for suffix in ("_", "_copy")}
    assert set(filter(find_target, variants)) <= table


def test_where_is_pointwise_only_if_it_chooses():
    assert tables.is_pointwise(read_schema("aten.where.ScalarOther"))
    assert not tables.is_pointwise(read_schema("aten.where.default"))
    assert not tables.is_pointwise(read_schema("aten.equal.default"))


def test_text_form_can_be_simplified():
    graph = traced(lambda x: x.t().t().exp() + x.exp(), torch.randn(3, 4))
    text = to_text(import_graph(graph, "eager"))
    module = parse(text, lambda _: AtenDialect)
    simplify(module, after_pass=verify)
    assert count_operators(module) == {"aten.exp.default": 1, "aten.add.Tensor": 1}


def test_views_are_merged_but_not_rewritten_for_inductor():
    def function(x):
        return x.view(2, 6).view(12).exp() + x.view(-1, 6).view(-1).exp()

    left = count_operators(simplified(traced(function, torch.randn(3, 4)), "inductor"))
    assert (count(left, "view"), count(left, "exp")) == (2, 1)
