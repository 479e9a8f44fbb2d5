"""Backward steps that run early, on a gradient of one, must give what the true gradient would."""

import pytest
import torch
from torch.nn import functional

from tests.support.torch_harness import compiled


class Inverted(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return torch.div(2.0, gradient)  # its only tensor is the divisor


def inverted(x, weight, labels):
    return Inverted.apply(functional.cross_entropy(x @ weight, labels))


def widened(x, weight, labels):
    """Later steps read the gradient as a scalar of a narrower type."""
    penalty = (x @ weight[:, :4]).sum()
    return (penalty + functional.cross_entropy(x @ weight, labels)).double()


@pytest.mark.parametrize(("loss", "early"), [(inverted, False), (widened, True)])
def test_gradients_equal_those_of_eager_mode(loss, early):
    weight = torch.randn(16, 2000, requires_grad=True)
    inputs = torch.randn(1024, 16), weight, torch.randint(2000, (1024,))
    function, reports = compiled(loss, options={"memory_budget": "50%"})
    (got,), (want,) = (torch.autograd.grad(f(*inputs) * 3, weight) for f in (function, loss))
    assert (got - want).norm() <= 2e-5 * want.norm()
    assert any("first gradients" in note for note in reports[0].notes) == early
