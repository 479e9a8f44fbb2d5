"""What a PyTorch program can observe of the rows that are removed."""

import pytest
import torch
from torch.nn import functional as F

import tensorcse
from tests.support.random_rows import (  # noqa: F401
    ENDS,
    LAYERS,
    STARTS,
    WIDTH,
    any_saving_pays,
)
from tests.support.torch_harness import Wrapped, compiled

pytestmark = pytest.mark.usefixtures("any_saving_pays")
BACKENDS = pytest.mark.parametrize("backend", ["tensorcse_eager", "tensorcse"])


def inputs(width=WIDTH, *, trained=False):
    return torch.randn(3, 29, WIDTH), torch.randn(WIDTH, width, requires_grad=trained)


def removed(function, *arguments, **settings):
    """The share of the arithmetic that went, and the result, which is as in eager mode."""
    ours, reports = compiled(function, **settings)
    trained = [each for each in arguments if each.requires_grad]
    results = []
    for each in (ours, function):
        torch.manual_seed(1)
        output = each(*arguments)
        results.append((output, trained and torch.autograd.grad(output.sin().sum(), trained)))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
    return sum(rows.share for rows in reports[-1].removed_rows), results[0][0]


@pytest.mark.parametrize("end", sorted(ENDS.keys() - {"all", "all but the last", "both ends"}))
def test_each_pick_moves(end):
    assert removed(lambda x, w: ENDS[end](LAYERS["block"](x, w)), *inputs())[0] > 0.5


@pytest.mark.parametrize("layer", sorted(LAYERS.keys() - {"running sum"}))
def test_through_each_layer(layer):
    assert removed(lambda x, w: LAYERS[layer](x @ w, w)[:, -1], *inputs())[0] > 0.5


@pytest.mark.parametrize("start", sorted(STARTS.keys() - {"plain"}))
def test_each_kind_of_copy_is_made_last(start):
    share, _ = removed(lambda x, w: LAYERS["block"](STARTS[start](x), w), *inputs(), dynamic=True)
    assert share >= 0.5


def test_an_input_that_is_expanded():
    x, w = inputs()
    assert removed(lambda x, w: x.tanh() @ w, x[:1].expand(4, -1, -1), w)[0] == 0.75


@pytest.mark.parametrize("end", ["first", "tail", "listed", "each one's own", "gathered"])
def test_both_passes_shrink(end):
    def function(x, w):
        return ENDS[end](LAYERS["norm"](LAYERS["block"](x, w), w))

    assert removed(function, *inputs(trained=True))[0] > 0.75


@BACKENDS
def test_shifted_logits_become_a_slice_of_the_hidden_states(backend):
    def loss(x, w):
        logits = (x.tanh() @ w)[:, :-1].reshape(-1, 500)
        return F.cross_entropy(logits, torch.arange(len(logits)))

    x, w = inputs(500, trained=True)
    ours, reports = compiled(loss, backend)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        value = ours(x, w)
    assert not any(3 * 29 in tensor.shape for tensor in saved)
    assert [rows.kind for rows in reports[0].removed_rows] == ["zero", "unread"]
    torch.testing.assert_close(*(torch.autograd.grad(each, w) for each in (value, loss(x, w))))


@BACKENDS
def test_a_returned_slice_keeps_its_strides(backend):
    x, w = inputs(500)
    share, got = removed(lambda x, w: (x @ w)[:, -1], x, w, backend=backend)
    assert share > 0.9 and got.stride() == (29 * 500, 1)


@BACKENDS
def test_under_a_budget_it_has_no_gaps(backend):
    options = {"memory_budget": "64KiB"}
    _, got = removed(lambda x, w: (x @ w)[:, -1], *inputs(500), backend=backend, options=options)
    assert got.untyped_storage().nbytes() == got.nbytes


@BACKENDS
def test_repeated_rows_of_a_result_have_their_own_storage(backend):
    x, w = inputs(64)
    share, got = removed(lambda x, w: (x[:1].expand(4, -1, -1) @ w).mT, x, w, backend=backend)
    assert share == 0.75 and got.stride() == (29 * 64, 1, 64)
    got[0] = 0
    assert got[1].any()


def test_two_returned_views_still_overlap():
    def function(x, w):
        return (h := x @ w)[:, :2], h[:, 1]

    first, second = compiled(function)[0](*inputs())
    first.zero_()
    assert not second.any()


def test_a_reader_of_the_storage_sees_the_other_rows():
    def function(x, w):
        return (x @ w)[:, 0].as_strided((4, WIDTH), (WIDTH, 1)) * 2

    assert removed(function, *inputs())[0] == 0


def test_it_stops_at_dropout():
    share, _ = removed(lambda x, w: (F.dropout(x @ w, 0.5) @ w)[:, 0], *inputs())
    assert share == pytest.approx(0.5 * 28 / 29)


def test_an_input_that_is_overwritten_is_read_in_time():
    def function(x, w):
        h = x @ w
        x.zero_()
        return h[torch.arange(3), x[:, 0, 0].long()]

    x, w = inputs()
    torch.testing.assert_close(compiled(function)[0](x.clone(), w), function(x, w))


def test_an_index_out_of_range_still_raises():
    ours, reports = compiled(lambda x, w, last: (x @ w)[torch.arange(3), last])
    ours(*inputs(), torch.tensor([0, -1, 28]))
    assert reports[0].removed_rows
    with pytest.raises(IndexError):
        ours(*inputs(), torch.tensor([29, 0, 0]))


def test_only_the_last_query_of_causal_attention_needs_no_mask():
    def share(row):
        torch.compiler.reset()
        return removed(lambda x, w: LAYERS["causal"](x, w)[:, row], *inputs())[0]

    assert share(-1) > 0.5 > share(-2)


def test_an_index_into_a_broadcast_is_still_checked():
    ours, _ = compiled(lambda x, w, i: (x[0, :1].expand(50, WIDTH) * w[0])[i])
    with pytest.raises(IndexError):
        ours(*inputs(), torch.tensor([100]))


@pytest.mark.parametrize(
    ("start", "end"),
    [("interleaved", "all"), ("repeated", "all"), ("doubled", "all"), ("plain", "tail")],
)
def test_an_exported_program_at_sizes_that_were_not_traced(start, end):
    x, w = inputs()
    model = Wrapped(lambda x: ENDS[end](LAYERS["block"](STARTS[start](x), w)))
    axes = {0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}
    program = torch.export.export(model, (x,), dynamic_shapes=((axes,),))
    ours, report = tensorcse.optimize(program)
    assert report.removed_rows
    for part in (x[:1], x[:, :3], x[:0]):
        torch.testing.assert_close(ours.module()(part).add_(1), model(part) + 1)


@pytest.mark.parametrize("rows", [slice(-1, None), slice(1)])
def test_an_exported_slice_of_an_empty_axis(rows):
    x, w = inputs()
    model = Wrapped(lambda x: LAYERS["block"](x, w)[:, rows])
    program = torch.export.export(model, (x,), dynamic_shapes=(({1: torch.export.Dim.AUTO},),))
    ours, report = tensorcse.optimize(program)
    assert report.removed_rows and ours.module()(x[:, :0]).shape == (3, 0, WIDTH)
