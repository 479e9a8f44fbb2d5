"""Random networks of convolutions and pools under a budget, against eager mode."""

import math
import random

import pytest
import torch
from torch import nn

from tensorcse.driver.calibration.torch_timing import Compiled
from tensorcse.ir.regions import CoverageError
from tensorcse.plan.moves import Chunk
from tensorcse.plan.state import State
from tensorcse.targets.torch.windows import Window, require_cover
from tests.support.seeds import seeds
from tests.support.torch_harness import Wrapped, compiled

pytestmark = pytest.mark.filterwarnings("ignore:tensorcse")


def window(rng, rank, channels):
    def each(*choices):
        return tuple(rng.choice(choices) for _ in range(rank))

    kernel, stride = each(1, 2, 3, 3, 4), each(1, 1, 1, 2, 3)
    padding = tuple(rng.choice([0, 0, size // 2]) for size in kernel)
    kind = rng.choice(["Conv", "Conv", "Conv", "ConvTranspose", "MaxPool", "AvgPool"])
    layer = getattr(nn, f"{kind}{rank}d")
    if kind == "AvgPool":
        return layer(kernel, stride, padding, ceil_mode=rng.random() < 0.3)
    if kind == "MaxPool":
        return layer(kernel, stride, padding, each(1, 1, 2), ceil_mode=rng.random() < 0.3)
    groups, dilation = rng.choice([1, 1, channels]), each(1, 1, 2)
    stride = each(1, 2) if kind == "ConvTranspose" else stride
    return layer(channels, channels, kernel, stride, padding, dilation=dilation, groups=groups)


class Windows(nn.Module):
    """Wide in the middle. Some layers are frozen, and some values are empty or summed."""

    def __init__(self, rng, rank):
        super().__init__()
        convolution = getattr(nn, f"Conv{rank}d")
        self.layers = nn.ModuleList([convolution(2, 12, rng.choice([1, 3]))])
        self.layers.extend(window(rng, rank, 12) for _ in range(rng.randint(1, 2)))
        self.head = convolution(12, rng.choice([1, 3]), 1)
        self.layers[: rng.choice([0, 1, 3, 3])].requires_grad_(False)
        self.extras = [rng.choice(["", "", "sum", "empty"]) for _ in self.layers]

    def forward(self, x):
        extra = 0
        for layer, kind in zip(self.layers, self.extras, strict=True):
            x = layer(x).tanh()
            if kind == "sum":
                extra = extra + x.sum() / 999
            elif kind == "empty":
                extra = extra + x[:, :, :0].flatten(1).square().sum()
        return self.head(x) + extra


def results(model, function, x):
    output = function(x)
    trained = [each for each in model.parameters() if each.requires_grad]
    if not torch.is_grad_enabled():
        return output
    return output, torch.autograd.grad(output.sin().sum(), trained)


def check(seed, backend, dynamic=False):
    rng = random.Random(seed)
    rank = rng.choice([1, 2, 2])
    model = Windows(rng, rank).double()
    options = {
        "memory_budget": rng.choice(["min", "40%", "70%"]),
        "policy": rng.choice(["random", "heuristic"]),
    }
    function, _ = compiled(model, backend, options=options, dynamic=dynamic)
    shape = [rng.choice([1, 1, 2, 5]), 2, *(rng.randint(48, 67) for _ in range(rank))]
    with torch.set_grad_enabled(seed % 5 > 0):
        for more in (0, 1, 7) if dynamic else (0,):
            x = torch.randn(*shape[:2], *(size + more for size in shape[2:]), dtype=torch.float64)
            torch.testing.assert_close(results(model, function, x), results(model, model, x))


@seeds(30)
def test_eager_backend(seed):
    check(seed, "tensorcse_eager")


@seeds(4)
def test_dynamic_sizes(seed):
    check(seed + 1000, "tensorcse_eager", dynamic=True)


@seeds(2)
def test_inductor(seed):
    check(2 * seed + 2001, "tensorcse")


def frozen_extractor():
    frozen = nn.Sequential(nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Conv2d(64, 8, 3))
    return nn.Sequential(frozen.requires_grad_(False), nn.ReLU(), nn.Conv2d(8, 1, 1))


def test_unpadded_convolutions_are_cut_with_overlap():
    model, x = frozen_extractor(), torch.randn(1, 3, 64, 64)
    function, reports = compiled(model, options={"memory_budget": "60%"})
    torch.testing.assert_close(
        results(model, function, x), results(model, model, x), rtol=1e-4, atol=1e-4
    )
    assert reports[0].memory.regions
    assert reports[0].memory.optimized <= reports[0].memory.budget


@pytest.mark.parametrize(
    "modules", [["plan.regions.finder"], ["plan.regions.finder", "ir.regions"]]
)
def test_a_plan_that_leaves_rows_out_is_not_lowered(monkeypatch, modules):
    for module in modules:
        monkeypatch.setattr(f"tensorcse.{module}.covers", lambda *_: True)
    function, _ = compiled(frozen_extractor(), options={"memory_budget": "min"})
    with pytest.raises(Exception, match="CoverageError"):
        function(torch.randn(1, 3, 64, 64))


def test_a_piece_of_another_shape_than_planned_is_not_lowered(monkeypatch):
    monkeypatch.setattr(Window, "_resized", lambda self, binding, *_: binding)
    monkeypatch.setattr("tensorcse.passes.rows._WORTH_A_ROUND", math.inf)  # the rows of ones repeat
    weight = torch.randn(512, 8)
    function, _ = compiled(
        lambda x: (torch.ones(256, 512).cumsum(1) * x) @ weight, options={"memory_budget": "min"}
    )
    with pytest.raises(Exception, match=r"CoverageError.* was planned"):
        function(torch.randn(256, 1))


@pytest.mark.parametrize(
    ("spans", "once"),
    [
        ([(0, 29), (31, 60)], False),
        ([(0, 30), (30, 59)], False),
        ([(1, 60)], False),
        ([(0, 30), (30, 61)], False),
        ([(0, 31), (30, 60)], True),
        ([(0, 60), (60, 60)], True),
    ],
)
def test_gaps_and_terms_that_count_twice_are_refused(spans, once):
    with pytest.raises(CoverageError):
        require_cover("y", spans, 60, once=once)


@pytest.mark.parametrize("channels", [1, 3])
def test_a_pointwise_convolution_under_inductor(channels):
    model = nn.Sequential(nn.Conv2d(3, 16, 1), nn.Tanh(), nn.Conv2d(16, channels, 1)).double()
    function, reports = compiled(model, "tensorcse", options={"memory_budget": "50%"})
    x = torch.randn(4, 3, 32, 32).double()
    torch.testing.assert_close(results(model, function, x), results(model, model, x))
    assert reports[0].memory.regions


@pytest.mark.parametrize(("axis", "dynamic"), [(0, True), (1, False)])
def test_a_region_reads_a_stretched_value_that_inductor_lays_out_anew(axis, dynamic):
    def function(x, w, scales):
        return (torch.conv2d(x, w, padding=1).expand(len(scales), -1, -1, -1, -1) * scales).sin()

    def without_the_expand(problem):
        labels = tuple(step.label for step in problem.steps.values())[-2:]
        return Chunk(labels, axis, 3).apply(State.initial(problem))

    inputs = torch.randn(7, 8, 9, 10), torch.randn(16, 8, 3, 3), torch.randn(6, 1, 1, 1, 1)
    compiled = Compiled(Wrapped(function), "inductor", without_the_expand, dynamic=dynamic)
    with torch.no_grad():
        torch.testing.assert_close(compiled._call(*inputs), function(*inputs), atol=1e-4, rtol=0)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_an_empty_tensor(dynamic, training):
    first, second = nn.Linear(4, 16), nn.Linear(16, 2)
    model = nn.ModuleList([first, second])

    def loss(x):
        return second(first(x)[:, 1:]).square().sum()

    function, _ = compiled(loss, options={"memory_budget": "50%"}, dynamic=dynamic)
    with torch.set_grad_enabled(training):
        for shape in ((3, 1, 4), (0, 5, 4)):
            x = torch.randn(shape)
            torch.testing.assert_close(results(model, function, x), results(model, loss, x))
