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
