"""Training steps under a budget, and their comparison with eager mode."""

import copy

import torch

from tests.support.torch_harness import compiled

MIB = 2**20


def tokens(batch=8, length=128):
    return torch.randint(2000, (batch, length))


def gradients(model, function, *inputs):
    torch.manual_seed(1)
    (loss := function(*inputs)).backward()
    found = [loss.detach(), *(p.grad for p in model.parameters())]
    model.zero_grad()
    return found


def assert_like_eager(model, function, *inputs, tolerance=2e-5):
    twin = copy.deepcopy(model)
    got, want = gradients(model, function, *inputs), gradients(twin, twin, *inputs)
    floor = max(each.norm() for each in want[1:]) / 100
    for a, b in zip([*got, *model.buffers()], [*want, *twin.buffers()], strict=True):
        assert (a - b).float().norm() <= tolerance * max(b.float().norm(), floor)


def planned(model, budget, backend="tensorcse_eager", **settings):
    return compiled(model, backend, options={"memory_budget": budget}, **settings)
