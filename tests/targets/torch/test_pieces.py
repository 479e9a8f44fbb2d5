"""Regions with several results and sums in inference, on both backends."""

import pytest
import torch

import tensorcse
from benchmarks.yardsticks.torch_compare import peak_mib
from tests.support.torch_harness import Wrapped, compiled

pytestmark = pytest.mark.filterwarnings("error:tensorcse")
SHAPES = (16, 2048), (2048, 8), (2048, 4)


def two_heads(x, w, a, b):
    h = torch.relu(x @ w)
    return h @ a, h @ b


def a_head_and_a_sum(x, w, a, b):
    h = torch.relu(x @ w)
    return h @ a, h.sum(0) @ b


@pytest.mark.parametrize("function", [two_heads, a_head_and_a_sum])
@pytest.mark.parametrize("backend", ["tensorcse_eager", "tensorcse"])
def test_a_value_with_two_readers_is_never_whole(backend, function):
    planned, reports = compiled(function, backend, options={"memory_budget": "4MiB"})
    weights = [torch.randn(shape) / 16 for shape in SHAPES]
    for rows in (2048, 1999, 5):
        x = torch.randn(rows, 16)
        torch.testing.assert_close(
            planned(x, *weights), function(x, *weights), rtol=1e-4, atol=1e-3
        )
        assert peak_mib(lambda x=x: planned(x, *weights)) <= 4
    assert reports[0].memory.regions == 1
    assert ("round differently" in str(reports[0])) == (function is a_head_and_a_sum)


def test_an_exported_program_takes_any_length():
    inputs = torch.randn(2048, 16), *(torch.randn(shape) / 16 for shape in SHAPES)
    rows = ({0: torch.export.Dim("rows")}, None, None, None)
    program = torch.export.export(Wrapped(two_heads), inputs, dynamic_shapes=(rows,))
    result, report = tensorcse.optimize(program, memory_budget="10%")
    assert report.memory.regions == 1
    for length in (2048, 2, 77):
        given = torch.randn(length, 16), *inputs[1:]
        torch.testing.assert_close(result.module()(*given), two_heads(*given))


def test_an_exported_sum_takes_fewer_rows_than_a_plan_would_have_pieces():
    def function(x, w):
        return (x @ w).softmax(1).view(x.shape[0], -1, 4).exp().sum(0)

    x, w, rows = torch.randn(2048, 16), torch.randn(16, 512), {0: torch.export.Dim("rows", min=1)}
    program = torch.export.export(Wrapped(function), (x, w), dynamic_shapes=((rows, None),))
    with pytest.warns(UserWarning, match="cannot be met"):
        result, _ = tensorcse.optimize(program, memory_budget="5%")
    for each in (result, program.run_decompositions()):
        torch.testing.assert_close(each.module()(x[:3], w), function(x[:3], w))


@pytest.mark.parametrize("function", [two_heads, a_head_and_a_sum])
def test_a_decomposed_program_takes_a_region(function):
    inputs = torch.randn(2048, 16), *(torch.randn(shape) / 16 for shape in SHAPES)
    program = torch.export.export(Wrapped(function), inputs).run_decompositions()
    result, report = tensorcse.optimize(program, memory_budget="10%")
    assert report.memory.regions
    torch.testing.assert_close(result.module()(*inputs), function(*inputs), rtol=1e-4, atol=1e-3)
