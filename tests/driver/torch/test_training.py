"""Memory budgets for a forward and a backward pass, measured and compared with eager mode."""

import copy
import random
import warnings

import pytest
import torch
from torch import nn

from benchmarks.yardsticks.torch_compare import peak_mib
from models.language_model import LanguageModel
from tests.support.torch_cases import CASES, STRICT_CASES
from tests.support.torch_harness import compiled
from tests.support.training_steps import MIB, assert_like_eager, gradients, planned, tokens

pytestmark = pytest.mark.filterwarnings("error:tensorcse")


def measured(model, function, *inputs):
    return MIB * peak_mib(lambda: gradients(model, function, *inputs))


@pytest.mark.parametrize(("backend", "layers"), [("tensorcse_eager", 2), ("tensorcse", 1)])
def test_logits_and_their_gradient_never_exist_whole(backend, layers):
    model, x = LanguageModel(layers), tokens()
    logits = 4 * x.numel() * 2000
    function, reports = planned(model, int(0.7 * logits), backend)
    assert_like_eager(model, function, x)
    assert measured(model, function, x) <= 0.7 * logits
    assert 0.5 < measured(model, function, x) / reports[0].memory.optimized < 1.05
    assert "piece by piece" in reports[0].notes[-1]


def test_fifty_steps_follow_the_loss_curve():
    model = LanguageModel(1, dropout=0.1)
    curves = []
    for function in (copy.deepcopy(model), planned(model, "25%")[0]):
        torch.manual_seed(0)
        optimizer, x = torch.optim.SGD(function.parameters(), 0.5), tokens(4, 64)
        curves.append([])
        for _ in range(50):
            for half in (x, x.flip(0)):  # gradients accumulate
                (loss := function(half)).backward()
            optimizer.step()
            optimizer.zero_grad()
            curves[-1].append(loss.item())
    assert curves[1] == pytest.approx(curves[0], rel=1e-4)
    assert curves[0][-1] < 0.97 * curves[0][0]


@pytest.mark.parametrize("checkpointed", [False, True])
def test_dropout_masks_are_kept(checkpointed):
    model = LanguageModel(dropout=0.5, checkpointed=checkpointed)
    assert_like_eager(model, planned(model, "25%")[0], tokens())


def test_a_users_checkpoints_hold_under_a_loose_budget():
    peaks, x = [], tokens()
    for checkpointed in (False, True):
        model = LanguageModel(4, checkpointed=checkpointed, words=8)
        gradients(model, function := planned(model, "1GiB")[0], x % 8)
        peaks.append(measured(model, function, x % 8))
    assert peaks[1] < 0.6 * peaks[0]


def test_batch_norm_statistics_update_once():
    blocks = (
        m for _ in range(6) for m in (nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.SiLU())
    )
    model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(0), nn.Linear(32, 1))
    (function, reports), x = planned(model, "75%"), torch.randn(4, 8, 64, 64)
    assert_like_eager(model, function, x, tolerance=1e-3)
    assert reports[0].memory.recomputed
    assert measured(model, function, x) <= reports[0].memory.budget


def test_autocast():
    model = LanguageModel()
    (function, reports), x = planned(model, "30%"), tokens()
    mixed = torch.autocast("cpu", torch.bfloat16)
    want = gradients(model, mixed(model), x)
    for got, expected in zip(gradients(model, mixed(function), x), want, strict=True):
        assert (got - expected).norm() <= 0.03 * expected.norm()
    assert reports[0].memory.regions


def test_dynamic_shapes_are_right_at_every_size():
    model = LanguageModel(1)
    function, reports = planned(model, "30%", dynamic=True)
    for shape in [(8, 128), (9, 131), (3, 50), (2, 2)]:
        with warnings.catch_warnings(
            action="ignore" if shape[0] < 8 else "error", category=UserWarning
        ):
            assert_like_eager(model, function, tokens(*shape))
    assert reports[0].memory.regions


def test_a_graph_break_is_reported():
    def broken(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos().sum()

    with pytest.warns(
        UserWarning, match="graph break leaves the memory budget unenforced"
    ) as caught:
        planned(broken, "1MiB")[0](torch.randn(8, requires_grad=True)).backward()
    assert len(caught) == 1


@pytest.mark.filterwarnings("ignore:tensorcse")
@pytest.mark.parametrize("name", [*CASES, *(n for n in STRICT_CASES if "unused" not in n)])
def test_stress_cases_under_the_least_budget(name):
    (CASES | STRICT_CASES)[name](lambda f, **more: planned(f, "min", fullgraph=True, **more)[0])


class RandomLayers(nn.Module):
    """Wide in the middle, with operators that mix rows among those that do not."""

    def __init__(self, rng):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(8, 96), nn.Linear(96, 8), nn.LayerNorm(96)
        self.mix, self.scale = nn.Conv1d(12, 12, 3, padding=1), nn.Parameter(torch.rand(12, 1))
        self.picks = [[rng.randrange(14) for _ in range(3)] for _ in range(2)]

    def forward(self, x):
        steps = [
            torch.tanh,
            self.norm,
            self.mix,
            lambda h: h * self.scale,
            lambda h: h.softmax(-1) * 9,
            lambda h: h.log_softmax(1),
            lambda h: h - h.mean(0),
            lambda h: h + h.sum((0, 1)) / 99,
            lambda h: h * h.roll(1, 0).sigmoid(),
            lambda h: (h @ h.mT / 96).tanh() @ h,
            lambda h: torch.cat([h[..., 48:], -h[..., :48]], -1),
            lambda h: h + h[:, 3, None],
            lambda h: h.gather(2, h.detach().argsort(dim=2)),
            lambda h: h.transpose(0, 1).reshape(h.shape).sin(),
        ]
        for picks in self.picks:
            h = self.up(x)
            for pick in picks:
                h = steps[pick](h)
            x = x + self.down(h)
        unused = sum(p.sum() for p in self.parameters()) / 100
        return x.square().mean() + unused


@pytest.mark.parametrize("seed", range(10))
def test_random_layers_give_eager_gradients(seed):
    model = RandomLayers(rng := random.Random(seed)).double()
    with warnings.catch_warnings(action="ignore"):
        options = {
            "memory_budget": rng.choice(["min", "30%"]),
            "policy": rng.choice(["random", None]),
        }
        function, _ = compiled(model, options=options)
        assert_like_eager(model, function, torch.randn(23, 12, 8).double(), tolerance=1e-10)


EARLY = "The first gradients are made in the forward pass, and scaled later."


@pytest.mark.parametrize("backend", ["tensorcse_eager", "tensorcse"])
def test_the_logits_are_differentiated_at_once_and_scaled_later(backend):
    model, x = LanguageModel(1), tokens()
    function, reports = planned(model, "50%", backend)
    want = gradients(model, lambda x: model(x) * -0.37, x)
    for got, expected in zip(gradients(model, lambda x: function(x) * -0.37, x), want, strict=True):
        assert (got - expected).norm() <= 2e-5 * expected.norm()
    assert EARLY in reports[0].notes


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-1e-5, 1e-5)


class Shifted(Clipped):
    @staticmethod
    def backward(ctx, gradient):
        return gradient + 1e-4


@pytest.mark.parametrize(
    "change", [Clipped.apply, Shifted.apply, lambda logits: logits.half().float()]
)
def test_gradients_that_do_not_scale_wait_for_the_backward_pass(change):
    head, x, labels = nn.Linear(16, 2000), torch.randn(1024, 16), torch.randint(2000, (1024,))

    def loss(x):
        return nn.functional.cross_entropy(change(head(x)), labels)

    function, reports = planned(loss, "50%")
    want = gradients(head, lambda x: loss(x) * 300, x)
    for got, expected in zip(gradients(head, lambda x: function(x) * 300, x), want, strict=True):
        assert (got - expected).norm() <= 2e-5 * expected.norm()
    assert EARLY not in reports[0].notes


def test_inductors_copy_of_the_image_is_predicted():
    layers = [nn.Conv2d(8, 8, 3, padding=1) for _ in range(2)]
    model = nn.Sequential(
        *layers, nn.SiLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(0), nn.Linear(32, 1)
    )
    (function, reports), x = planned(model, "1GiB", "tensorcse"), torch.randn(4, 8, 128, 128)
    assert_like_eager(model, function, x, tolerance=1e-3)
    assert measured(model, function, x) <= 1.03 * reports[0].memory.optimized
