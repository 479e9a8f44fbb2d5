"""Budgets are checked against the peak that the yardstick measures."""

import io
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional

import tensorcse
from benchmarks.yardsticks.torch_compare import peak_mib
from models.language_model import LanguageModel
from tensorcse.driver.torch.planning import TorchPlanning
from tensorcse.errors import InputError
from tests.support.torch_harness import Wrapped, compiled

BACKENDS = ["tensorcse_eager", "tensorcse"]
MIB = 2**20


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", "tensorcse")
        yield


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 512), nn.Linear(512, 16)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


def image_model():
    wide = [nn.Conv2d(2, 48, 3, padding=1), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    return nn.Sequential(*wide, nn.Conv2d(48, 4, 3, padding=1)).eval()


def budgeted(model, backend, budget, **settings):
    return compiled(model, backend, options={"memory_budget": budget}, **settings)


def assert_same(got, want):
    torch.testing.assert_close(got, want, check_stride=True, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("build", "shape"), [(Block, (2, 1001, 16)), (image_model, (1, 2, 203, 96))]
)
def test_budget_is_met_as_predicted(backend, build, shape):
    model, x = build(), torch.randn(shape)
    planned, reports = budgeted(model, backend, "40%")
    assert_same(planned(x), model(x))
    memory, measured = reports[0].memory, peak_mib(lambda: planned(x)) * MIB
    assert memory.regions
    assert measured <= memory.budget == int(0.4 * memory.original)
    assert memory.optimized == pytest.approx(measured, rel=0.15)


@pytest.mark.parametrize("backend", BACKENDS)
def test_one_plan_serves_every_length(backend):
    model = Block()
    planned, reports = budgeted(model, backend, "25%", dynamic=True)
    for rows in (1000, 2, 3, 7, 1001, 2500):
        x = torch.randn(rows, 16)
        assert_same(planned(x), model(x))
    assert [report.memory.regions for report in reports] == [1]
    assert peak_mib(lambda: planned(x)) < 0.3 * peak_mib(lambda: model(x))


def test_overlapping_pieces_at_every_height():
    warnings.simplefilter("ignore")  # PyTorch 2.11 compiles small convolutions again
    model = image_model()
    planned, reports = budgeted(model, "tensorcse_eager", "40%", dynamic=True)
    for height in (203, 200, 37, 12, 5, 4):
        x = torch.randn(1, 2, height, 30)
        assert_same(planned(x), model(x))
    assert reports[0].memory.regions


@pytest.mark.parametrize("backend", BACKENDS)
def test_result_overwrites_only_what_is_spent(backend):
    first, second = Block(), Block()

    def function(x):
        spent = x.cumsum(0)
        kept = first(spent).cumsum(0)
        return second(kept).cumsum(0), kept[:, :8]

    x = torch.randn(1001, 16) / 100
    before = x.clone()
    planned, reports = budgeted(function, backend, "30%")
    torch.testing.assert_close(planned(x), function(x), rtol=1e-4, atol=1e-3)
    assert reports[0].memory.regions == 2
    assert torch.equal(x, before)


@pytest.mark.parametrize("backend", BACKENDS)
def test_mutation_and_randomness_keep_their_places(backend):
    block = Block()

    def function(x):
        wide = block.up(x)
        x.mul_(2)
        return block.down(wide.relu()) + torch.rand_like(x) + block(x) + torch.rand_like(x)

    options = {"memory_budget": "30%"} | (
        {"fallback_random": True} if backend == "tensorcse" else {}
    )
    planned, reports = compiled(function, backend, options=options)
    results = []
    for each in (planned, function):
        torch.manual_seed(1)
        x = torch.randn(1000, 16)
        results.append((each(x), x))
    assert_same(*results)
    assert reports[0].memory.regions


def test_budget_out_of_reach_warns_once_and_uses_the_leanest_plan():
    model, x = Block(), torch.randn(1000, 16)
    planned, _ = budgeted(model, "tensorcse_eager", 1000)
    with pytest.warns(
        UserWarning, match="cannot be met: the least is .* set by the tensor"
    ) as seen:
        planned(x)
        assert_same(planned(x), model(x))
    assert len(seen) == 1
    assert peak_mib(lambda: planned(x)) < 0.1 * peak_mib(lambda: model(x))


def test_malformed_budget_is_refused():
    with pytest.raises(Exception, match="needs a unit"):
        budgeted(Block(), "tensorcse_eager", "512")[0](torch.randn(4, 16))
    with pytest.raises(InputError, match="no memory budget"):
        tensorcse.optimize(
            torch.fx.symbolic_trace(Block()), (torch.randn(4, 16),), memory_budget="a"
        )


def test_exported_program_meets_a_budget_at_every_size():
    block = Block()
    model, x = Wrapped(lambda x: block(x[:, 1:])), torch.randn(2, 1000, 16)
    model.block = block
    dynamic = (({1: torch.export.Dim.DYNAMIC},),)
    program = torch.export.export(model, (x,), dynamic_shapes=dynamic)
    optimized, report = tensorcse.optimize(program, memory_budget="25%")
    assert optimized.range_constraints == program.range_constraints
    torch.export.save(optimized, file := io.BytesIO())
    file.seek(0)
    loaded = torch.export.load(file).module()
    assert peak_mib(lambda: loaded(x)) * MIB <= report.memory.budget
    for rows in (3, 4, 9, 1003):
        x = torch.randn(2, rows, 16)
        assert_same(loaded(x), model(x))


@pytest.mark.parametrize("backend", BACKENDS)
def test_sharing_does_no_harm_without_a_budget(backend):
    def function(x, weight):
        wide = [lambda i=i: functional.linear(x[i], weight) for i in range(4)]
        total = x.new_zeros(x.shape[1:])
        for each in (*wide, *wide):
            total = torch.addmm(total, each(), weight)
        return total

    inputs = torch.randn(4, 2048, 2), torch.randn(2048, 2) / 40
    planned, reports = compiled(function, backend)
    assert_same(planned(*inputs), function(*inputs))
    assert peak_mib(lambda: planned(*inputs)) <= peak_mib(lambda: function(*inputs)) + 32.1
    assert sum(reports[0].after.values()) < sum(reports[0].before.values())


def test_inductor_does_not_make_every_layers_mask_at_once():
    weights = [torch.randn(1024, 8) / 32 for _ in range(4)]

    def layers(x, keep):
        for index, weight in enumerate(weights):
            x = x + (keep[:, None] * keep + index) @ (weight + x)
        return x

    inputs = torch.randn(1024, 8), torch.rand(1024) / 9
    planned, reports = budgeted(layers, "tensorcse", "5MiB")
    torch.testing.assert_close(planned(*inputs), layers(*inputs), rtol=1e-3, atol=0.1)
    assert peak_mib(lambda: planned(*inputs)) * MIB <= 1.02 * reports[0].memory.optimized <= 5 * MIB


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Conv2d(32, 32, 3, padding=1),
        lambda: nn.Conv2d(32, 8, 3, stride=2),
        lambda: nn.Conv2d(32, 64, 1),
        lambda: nn.Conv2d(32, 32, 3, groups=32),
        lambda: nn.ConvTranspose2d(32, 16, 4, stride=2),
        lambda: Wrapped(lambda x: x.mean(-1) + x[..., 0]),
        lambda: Wrapped(lambda x: x.int() * x),
    ],
)
def test_a_kernels_workspace_is_predicted(build, dtype):
    model, x = build().to(dtype), torch.randn(4, 32, 48, 48).to(dtype)
    planned, reports = budgeted(model, "tensorcse_eager", "1GiB")
    planned(x)
    measured = peak_mib(lambda: planned(x)) * MIB
    assert 0.9 * measured <= reports[0].memory.optimized <= 1.6 * measured  # CPUs differ


@pytest.mark.parametrize("bias", [(), (512, 512)])
def test_inductors_softmax_is_predicted(bias):
    planned, reports = budgeted(lambda x, b: (x @ x.mT + b).softmax(-1).mT @ x, "tensorcse", "1GiB")
    inputs = torch.randn(4, 512, 8), torch.randn(bias)
    planned(*inputs)
    assert reports[0].memory.optimized == pytest.approx(
        peak_mib(lambda: planned(*inputs)) * MIB, 0.05
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_region_runs_through_a_group_norm(backend):
    layers = nn.Conv1d(1, 32, 3), nn.GroupNorm(8, 32), nn.Conv1d(32, 2, 3)
    model, x = nn.Sequential(*layers), torch.randn(8, 1, 4000)
    planned, reports = budgeted(model, backend, "25%")
    assert_same(planned(x), model(x))
    assert peak_mib(lambda: planned(x)) * MIB <= reports[0].memory.budget


@pytest.mark.parametrize("training", [False, True])
def test_a_cached_plan_is_not_made_again_unless_it_warns(training, monkeypatch):
    model, x, plans = Block(), torch.randn(999, 16), []
    meet = TorchPlanning._meet
    monkeypatch.setattr(TorchPlanning, "_meet", lambda *given: plans.append(1) or meet(*given))

    def step(budget):
        torch.compiler.reset()
        plans.clear()
        options = {"memory_budget": budget}
        with torch.set_grad_enabled(training):
            loss = torch.compile(
                lambda x: model(x).square().mean(), backend="tensorcse", options=options
            )(x)
            return torch.autograd.grad(loss, model.up.weight)[0] if training else loss

    assert_same(step("50%"), step("50%"))
    assert not plans
    for _ in range(2):
        with pytest.warns(UserWarning, match="cannot be met"):
            step(1000)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_loss_is_evaluated_without_the_whole_logits(backend):
    model, x = LanguageModel(1), torch.randint(2000, (8, 256))
    planned, reports = budgeted(model, backend, "30%")
    assert_same(planned(x), model(x))
    assert peak_mib(lambda: planned(x)) * MIB <= reports[0].memory.budget
