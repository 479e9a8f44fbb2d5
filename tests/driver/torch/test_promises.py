"""A budget holds for every call, or the user is told; and it never does harm."""

import random
import subprocess
import sys
import warnings
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional

from benchmarks.yardsticks.torch_compare import peak_mib
from models.language_model import LanguageModel
from tensorcse.targets.torch.allocations import Profiler
from tests.support.torch_harness import compiled

pytestmark = pytest.mark.filterwarnings("error:tensorcse")
BACKENDS = ["tensorcse_eager", "tensorcse"]


def block(inner=512):
    return nn.Sequential(nn.Linear(16, inner), nn.GELU(), nn.Linear(inner, 16))


def budgeted(function, budget, backend="tensorcse_eager", **settings):
    return compiled(function, backend, options={"memory_budget": budget}, **settings)


def step(function, *inputs):
    if (output := function(*inputs)).requires_grad:
        output.sum().backward()
    return output.detach()


def peak(function, *inputs):
    return peak_mib(lambda: step(function, *inputs))


@pytest.mark.parametrize(
    ("backend", "training", "dynamic"),
    [
        ("tensorcse_eager", False, None),
        ("tensorcse_eager", True, None),
        ("tensorcse_eager", True, True),
        ("tensorcse", False, None),
    ],
)
def test_a_small_call_does_not_turn_the_budget_off(backend, training, dynamic):
    model = block()
    function, _ = budgeted(model, "4MiB", backend, dynamic=dynamic)
    with torch.set_grad_enabled(training):
        for rows in (2048, 7, 2048, 2100, 300, 4000):
            x = torch.randn(rows, 16)
            torch.testing.assert_close(step(function, x), model(x))
            assert peak(function, x) <= 4


@pytest.mark.parametrize("order", ["random", "rising"])
@pytest.mark.parametrize("training", [False, True])
def test_a_hundred_shapes_compile_at_most_four_times(order, training):
    model, rng = block(256), random.Random(0)
    shapes = [(rng.randint(1, 8), rng.randint(8, 256)) for _ in range(100)]
    if order == "rising":
        shapes = [(4, length) for _, length in sorted(shapes, key=lambda shape: shape[1])]
    function, reports = budgeted(model, "1.5MiB")
    with torch.set_grad_enabled(training):
        for shape in shapes:
            step(function, x := torch.randn(*shape, 16))
            assert x.numel() < 16 * 900 or peak(function, x) <= 1.5
    assert len(reports) <= 4


def test_a_small_call_between_large_ones_costs_no_compilation():
    function, reports = budgeted(LanguageModel(1), "24MiB")
    for shape in ((7, 210), (7, 26), (5, 146), (8, 119), (8, 256)):
        step(function, torch.randint(2000, shape))
    assert len(reports) == 3


def test_the_pieces_for_a_range_of_batches_repeat_little_work():
    function, _ = budgeted(model := LanguageModel(1), "16MiB")
    work = []
    with torch.no_grad():
        for batch in (7, 5, 2):
            function(x := torch.randint(2000, (batch, 256)))
        for each in (model, function):
            with torch.profiler.profile(with_flops=True) as trace:
                each(x)
            work.append(sum(event.flops for event in trace.events()))
    assert work[1] <= 1.1 * work[0]


def test_a_percentage_refers_to_the_largest_call_so_far():
    model = block()
    function, _ = budgeted(model, "40%")
    with torch.no_grad():
        most = 0
        for rows in (500, 3, 400, 1500, 20000):
            step(function, x := torch.randn(rows, 16))
            most = max(most, peak(model, x))
            assert peak(function, x) <= 0.4 * most


def test_sizes_past_reach_warn():
    function, _ = budgeted(block(), "1MiB", dynamic=True)
    with torch.no_grad():
        function(torch.randn(100, 16))
        with pytest.warns(UserWarning, match="cannot be met"):
            function(torch.randn(20000, 16))


def test_the_last_compilation_that_dynamo_allows_warns():
    function, _ = budgeted(block(), "1GiB", dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=2):
        step(function, torch.randn(3, 16))
        with pytest.warns(UserWarning, match="recompile_limit"), torch.no_grad():
            function(torch.randn(3, 16))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_kernels_own_choice_of_algorithm_is_measured(backend):
    model = nn.Sequential(nn.Conv3d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv3d(16, 1, 3, padding=1))
    function, reports = budgeted(model, "1MiB", backend)
    x, state = torch.randn(1, 1, 16, 32, 32), torch.get_rng_state()
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        function(x)
        assert peak(function, x) <= 1.1 * reports[0].memory.optimized / 2**20
    assert torch.equal(state, torch.get_rng_state())


def test_the_copy_of_a_slice_is_counted():
    function, reports = budgeted(lambda x: x[:, :-1].log_softmax(-1), "1GiB")
    function(x := torch.randn(2, 64, 1000))
    assert reports[0].memory.optimized / 2**20 == pytest.approx(peak(function, x), rel=0.02)


CALLS = []


@torch.library.custom_op("tensorcse_tests::hungry", mutates_args=())
def hungry(x: torch.Tensor, mib: int) -> torch.Tensor:
    CALLS.append(mib)
    return x + torch.zeros(mib << 18).sum()


hungry.register_fake(lambda x, mib: torch.empty_like(x))
hungry.register_autograd(lambda _, gradient: (gradient, None))


@pytest.mark.parametrize("profiled", [False, True])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_call_that_is_measured_over_gets_a_tighter_plan(backend, profiled):
    layers = nn.Sequential(*(block() for _ in range(2)))
    function, reports = budgeted(lambda x: hungry(layers(x), 6), "10MiB", backend)
    x = torch.randn(1024, 16)
    CALLS.clear()
    with pytest.warns(UserWarning, match=r"took .* \(measured\).* a tighter plan") as caught:
        first = peak(function, x) if profiled else step(function, x) is None
    with warnings.catch_warnings(action="ignore"):
        step(function, x)
        step(function, x)
    assert (len(caught), len(CALLS)) == (1, 3)
    assert not profiled or first > 10  # the user's profiler saw all of it
    assert peak(function, x) <= 10
    assert reports[-1].memory.optimized < reports[0].memory.optimized


class Hungry(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return hungry(gradient, 8)


@pytest.mark.parametrize("profiled", [False, True])
def test_an_overrun_that_no_plan_mends_is_told_and_then_left(profiled):
    model = block()
    function, reports = budgeted(lambda x: Hungry.apply(model(x)), "4MiB")
    with pytest.warns(UserWarning) as caught:
        for _ in range(6):
            (peak if profiled else step)(function, torch.randn(64, 16))
    assert "cannot be met" in str(caught[-1].message)
    assert len(caught) == len(reports) <= 3


def test_a_cached_plan_is_measured_too(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    x = torch.randn(64, 16)
    for _ in range(2):
        torch.compiler.reset()
        options = {"memory_budget": "200%"}
        function = torch.compile(lambda x: hungry(x, 1), backend="tensorcse", options=options)
        with pytest.warns(UserWarning, match="measured"):
            function(x)


def test_what_lies_outside_the_function_raises_no_alarm():
    model, other = block(8), block(9)
    function, reports = budgeted(model, "1MiB")
    kept = budgeted(lambda x: other(x), "1MiB")[0](torch.randn(4, 16))
    wide = torch.randn(1 << 16, 16)
    for _ in range(2):
        torch.cat([function(other(torch.randn(32, 16))), wide]).square().sum().backward()
    assert kept.requires_grad
    assert len(reports) == 1


def test_a_rising_length_is_measured_now_and_then(monkeypatch):
    started, start = [], Profiler.start
    function, _ = budgeted(lambda x: x.sin(), "1MiB", dynamic=True)
    function(torch.randn(100))
    monkeypatch.setattr(Profiler, "start", lambda *given: started.append(1) or start(*given))
    for length in range(100, 400):
        function(torch.randn(length))
    assert 5 < len(started) < 20


def in_a_loop(layers, x):
    for layer in layers:
        x = x + layer(x)
        print(end="")
    return x


def inline_in_a_loop(layers, x):
    for _ in layers:
        x = torch.tanh(x)
        print(end="")
    return x


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("loop", [in_a_loop, inline_in_a_loop])
def test_a_break_in_a_loop_warns(loop, training):
    function, _ = budgeted(loop, "1GiB")
    with (
        pytest.warns(UserWarning, match="leaves the memory budget unenforced"),
        torch.set_grad_enabled(training),
    ):
        function([block(8), block(9)], torch.randn(4, 16))


@pytest.mark.parametrize("training", [False, True])
def test_layers_that_are_compiled_one_by_one_warn_once(training):
    options = {"memory_budget": "1GiB"}
    layers = [torch.compile(block(), backend="tensorcse_eager", options=options) for _ in range(4)]
    with pytest.warns(UserWarning, match="unenforced") as caught, torch.set_grad_enabled(training):
        for _ in range(2):
            step(in_a_loop, layers, torch.randn(4, 16))
    assert len(caught) == 1


def test_two_calls_before_one_backward_pass_warn_only_if_they_overrun():
    for rows, expectation in ((8, nullcontext()), (900, pytest.warns(match="unenforced"))):
        torch.compiler.reset()
        function, _ = budgeted(block(), "6MiB")
        with expectation:
            sum(function(torch.randn(rows, 16)).sum() for _ in range(3)).backward()


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_loose_budget_needs_no_more_than_none(backend):
    head, labels = nn.Linear(16, 4000).requires_grad_(False), torch.randint(4000, (512,))
    x = torch.randn(512, 16, requires_grad=True)

    def loss(x):
        return functional.cross_entropy(head(x), labels)

    stock = torch.compile(loss) if backend == "tensorcse" else loss
    step(stock, x)
    for budget in ("1GiB", "110%"):
        step(function := budgeted(loss, budget, backend)[0], x)
        assert peak(function, x) <= 1.05 * peak(stock, x)


@pytest.mark.parametrize("budget", [None, "1GiB", "90%", "min"])
def test_writes_in_place_need_no_more_than_in_eager_mode(budget):
    def function(x):
        return (x @ x.mT).relu_().cumsum_(0).cumsum_(1).amax()

    x = torch.randn(3200, 2)
    with warnings.catch_warnings(action="ignore"):
        torch.testing.assert_close((planned := budgeted(function, budget)[0])(x), function(x))
    assert peak(planned, x) <= 1.05 * peak(function, x)


@pytest.mark.parametrize("training", [False, True])
def test_a_tighter_budget_never_needs_more(training):
    model, x, needs = nn.Sequential(block(), block(200), block(900)), torch.randn(600, 16), []
    for budget in ("100%", "80%", "70%", "55%", "45%", "30%", "20%", "12%", "1%", "min"):
        torch.compiler.reset()
        function, reports = budgeted(model, budget)
        with warnings.catch_warnings(action="ignore"), torch.set_grad_enabled(training):
            function(x)
        needs.append(reports[0].memory.optimized)
    assert needs == sorted(needs, reverse=True)
    assert needs[-1] == needs[-2] < 0.3 * needs[0]


def test_sharing_in_training_does_no_harm():
    weight = torch.randn(2048, 2, requires_grad=True)

    def function(x):
        total = x.new_zeros(x.shape[1:])
        for _ in range(2):
            for row in x:
                with torch.no_grad():
                    total = torch.addmm(total, functional.linear(row, weight), weight)
        return (total @ weight[:2]).sum()

    x = torch.randn(5, 2048, 2)
    step(shared := compiled(function)[0], x)
    assert peak(shared, x) <= peak(function, x) + 32


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_second_derivative_raises(backend):
    head, labels = nn.Linear(16, 2000), torch.randint(2000, (1024,))
    x = torch.randn(1024, 16, requires_grad=True)
    function, _ = budgeted(
        lambda x: functional.cross_entropy(head(x), labels)[None], "40%", backend
    )
    with pytest.raises(RuntimeError, match="double backward"):
        torch.autograd.grad(function(x), x, create_graph=True)


def test_measuring_prints_nothing():
    script = """
import torch
model = torch.nn.Sequential(torch.nn.Linear(16, 512), torch.nn.GELU(), torch.nn.Linear(512, 16))
model = torch.compile(model, backend="tensorcse_eager", options={"memory_budget": "50%"})
for rows in (900, 1000, 1100):
    model(torch.randn(rows, 16)).square().mean().backward()
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).stderr == b""
