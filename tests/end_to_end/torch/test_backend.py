import subprocess
import sys

import pytest
import torch
from torch import distributed as dist
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.distributed import _functional_collectives as collectives
from torch.utils.checkpoint import checkpoint

from models.repeated_work import REPEATED_WORK
from tensorcse.targets.torch.inductor import compiler
from tests.support.torch_harness import compare, compiled, count

BACKENDS = ["tensorcse_eager", "tensorcse"]


def products(x, w):
    """Needs no generated kernel, so Inductor compiles it quickly."""
    return (x @ w) @ (x @ w)


def square(size=4, **options):
    return torch.randn(size, size, **options)


class CountingPass(CustomGraphPass):
    def __init__(self, key):
        self.key, self.products = key, []

    def __call__(self, graph):
        self.products.append(sum(node.target is torch.ops.aten.mm.default for node in graph.nodes))

    def uuid(self):
        return self.key


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    counters.clear()


def test_backends_need_no_import():
    code = "import torch; print(torch.compile(torch.neg, backend='tensorcse_eager')(torch.ones(1)))"
    assert "-1." in subprocess.check_output([sys.executable, "-c", code], text=True)
    assert set(BACKENDS) <= set(torch.compiler.list_backends())


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("training", [False, True])
def test_repeats_are_merged_at_dynamic_sizes(backend, training):
    function, reports = compiled(products, backend, dynamic=True)
    for size in (3, 5):
        compare(function, products, square(size, requires_grad=training), square(size))
    (report,) = reports
    assert report.merged["aten.mm.default"] == 1


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_graph_between_breaks_has_a_report(backend):
    def broken(x, w):
        y = products(x, w)
        torch._dynamo.graph_break()
        return products(y, w)

    function, reports = compiled(broken, backend)
    compare(function, broken, square(), square())
    assert [report.merged for report in reports] == [{"aten.mm.default": 1}] * 2


@pytest.mark.parametrize("backend", BACKENDS)
def test_autocast_regions_stay_apart(backend):
    def mixed(x, w):
        with torch.autocast("cpu", torch.bfloat16):
            low = products(x, w)
        return low, products(x, w)

    function, reports = compiled(mixed, backend)
    compare(function, mixed, square(), square())
    assert count(reports[0].after, "mm") == 4


@pytest.mark.parametrize("name", REPEATED_WORK)
def test_no_more_work_is_left_than_after_sharing_by_hand(name):
    workload, left = REPEATED_WORK[name], []
    for model in (workload.build(), workload.build_shared()):
        function, reports = compiled(model, fullgraph=True)
        with torch.no_grad():
            inputs = workload.inputs("odd")
            torch.testing.assert_close(function(*inputs), model(*inputs))
        left.append(sum(count(reports[0].after, op) for op in ("mm", "addmm", "sum", "amax")))
    assert left[0] <= left[1]


def test_checkpointed_work_is_not_merged_with_saved_work():
    def function(x, w):
        return checkpoint(lambda x: (x @ w).sin(), x, use_reentrant=False) + (x @ w).cos()

    optimized, reports = compiled(function, fullgraph=True)
    compare(optimized, function, square(requires_grad=True), square())
    assert "aten.mm.default" not in reports[0].merged


def test_caller_may_overwrite_what_backward_does_not_need():
    def function(x, w):
        return (x @ w).sin() * w.clone(), x @ w

    gradients, w = [], square()
    for each in (function, compiled(function)[0]):
        x = torch.ones(4, 4, requires_grad=True)
        loss, other = each(x, w)
        other.detach().zero_()
        loss.sum().backward()
        gradients.append(x.grad)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("backend", BACKENDS)
def test_data_dependent_sizes_keep_their_assertions(backend):
    def function(x, y):
        first, second = x.nonzero(), y.nonzero()
        torch._check(first.shape[0] == second.shape[0])
        return first, second, x.nonzero()

    optimized, _ = compiled(function, backend, fullgraph=True)
    compare(optimized, function, torch.tensor([1, 0, 1]), torch.tensor([0, 1, 1]))
    with pytest.raises(RuntimeError):
        optimized(torch.tensor([1, 0, 1]), torch.tensor([0, 0, 1]))


@pytest.mark.parametrize(
    ("backend", "settings", "message"),
    [
        ("tensorcse", {"options": {"memory": 1}}, "option memory"),
        ("tensorcse", {"options": {"max_autotune": "yes"}}, "max_autotune"),
        ("tensorcse", {"options": {"mode": "fastest"}}, "fastest"),
        ("tensorcse", {"options": {"report": True}}, "must be a function"),
        ("tensorcse_eager", {"options": {"max_autotune": True}}, "no option 'max_autotune'"),
        ("tensorcse_eager", {"mode": "max-autotune"}, "no option 'mode'"),
    ],
)
def test_bad_options_are_errors(backend, settings, message):
    with pytest.raises(BackendCompilerFailed, match=message):
        torch.compile(products, backend=backend, **settings)(square(), square())


@pytest.mark.parametrize("as_option", [False, True])
def test_modes_and_options_reach_inductor(as_option):
    seen = []

    def probe(_):
        seen.append((config.triton.cudagraphs, config.epilogue_fusion))

    options = {"mode": "reduce-overhead", "epilogue-fusion": False}
    settings = {"options": options} if as_option else {"mode": "reduce-overhead"}
    with config.patch(joint_custom_post_pass=probe):
        torch.compile(products, backend="tensorcse", **settings)(square(), square())
    assert seen == [(True, not as_option)]


def test_users_pass_runs_first_and_keys_the_cache(empty_cache):
    passes = [CountingPass(key) for key in ("a", "a", "b", None, None)]
    for each in passes:
        torch.compiler.reset()
        options = {"joint_custom_post_pass": each}
        torch.compile(products, backend="tensorcse", options=options)(square(), square())
    assert [each.products for each in passes] == [[3], [], [3], [3], [3]]


def test_caches_are_keyed_by_our_source(empty_cache, monkeypatch):
    def hits_after_compiling(backend):
        torch.compiler.reset()
        torch.compile(products, backend=backend)(square(), square())
        return counters["aot_autograd"]["autograd_cache_hit"]

    assert [hits_after_compiling(b) for b in ("inductor", "tensorcse", "tensorcse")] == [0, 0, 1]
    monkeypatch.setattr(compiler, "source_hash", lambda: "another version")
    assert hits_after_compiling("tensorcse") == 1


def test_reports_survive_a_cache_hit(empty_cache):
    torch.compile(products, backend="tensorcse")(square(), square())
    torch.compiler.reset()
    function, reports = compiled(products, "tensorcse")
    function(square(), square())
    assert counters["inductor"]["fxgraph_cache_hit"] == 1
    assert reports[0].merged == {"aten.mm.default": 1}


def test_collectives_are_kept(tmp_path, monkeypatch):
    def function(x):
        first, second = (collectives.all_reduce(x.exp(), "sum", dist.group.WORLD) for _ in range(2))
        return first * second

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        optimized, reports = compiled(function, fullgraph=True)
        x = square()
        torch.testing.assert_close(optimized(x), x.exp() ** 2)
    finally:
        dist.destroy_process_group()
    assert [count(reports[0].after, op) for op in ("exp", "all_reduce", "wait_tensor")] == [1, 2, 2]


def test_ordered_effects_are_kept(capfd):
    def function(x):
        for _ in range(2):
            torch.ops.aten._print("step")
            x = x + products(x, x) + products(x, x)
        return x

    optimized, reports = compiled(function, fullgraph=True)
    optimized(square())
    assert capfd.readouterr().out.count("step") == 2
    assert count(reports[0].after, "mm") == 4
