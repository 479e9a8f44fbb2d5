"""An error of ours must not stop the user's program, and nothing of theirs may be dropped."""

import subprocess
import sys

import pytest
import torch
from torch._inductor import compile_fx, config

from tensorcse.targets.torch.inductor import compiler
from tensorcse.targets.torch.training import partitioning
from tests.support.torch_harness import compiled

BACKENDS = ["tensorcse_eager", "tensorcse"]
pytestmark = pytest.mark.filterwarnings("error:tensorcse")


@pytest.fixture(autouse=True)
def no_fallback():
    """In place of the suite's own, which turns the fallback off."""


def loss(x):
    return ((x @ x.mT).tanh() @ x).sum()


def fail(*_, **__):
    raise ZeroDivisionError("a slip\nand more")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "place", ["tensorcse.driver.pipeline.simplify", f"{partitioning.__name__}.split"]
)
def test_the_graph_is_compiled_without_us(backend, place, monkeypatch):
    monkeypatch.setattr(place, fail)
    function, reports = compiled(loss, backend, options={"memory_budget": "90%"})
    x = torch.randn(256, 4, requires_grad=True)
    with pytest.warns(UserWarning, match="without tensorcse.*ZeroDivisionError: a slip$") as caught:
        got = [torch.autograd.grad(function(x), x) for _ in range(2)]
    torch.testing.assert_close(got[1], torch.autograd.grad(loss(x), x), rtol=1e-3, atol=1e-3)
    assert (len(caught), reports) == (1, [])


def test_an_error_of_the_users_own_is_raised():
    function, _ = compiled(loss, "tensorcse", options={"joint_custom_post_pass": fail})
    with pytest.raises(Exception, match="a slip"):
        function(torch.randn(4, 4))


def test_the_eager_backend_needs_none_of_our_code_for_inductor():
    script = """
import sys, torch
options = {"memory_budget": "50%"}
x = torch.randn(256, 4, requires_grad=True)
function = lambda x: (x @ x.mT).tanh().sum()
torch.compile(function, backend="tensorcse_eager", options=options)(x).backward()
print([name for name in sys.modules if name.startswith("tensorcse") and "inductor" in name])
"""
    command = [sys.executable, "-W", "error:tensorcse", "-c", script]
    assert subprocess.check_output(command, text=True) == "[]\n"


@pytest.mark.parametrize("as_option", [False, True])
def test_a_users_scheduler_pass_runs_beside_ours(as_option):
    seen = []
    hook = {"_pre_fusion_custom_pass": lambda nodes: seen.append(len(nodes)) or nodes}
    for _ in range(2):  # it has no key, so no cache may skip it
        torch.compiler.reset()
        seen.clear()
        options = {"memory_budget": "50%"} | (hook if as_option else {})
        function, reports = compiled(loss, "tensorcse", options=options)
        with config.patch({} if as_option else hook):
            function(torch.randn(256, 4))
        assert seen
        assert reports[0].memory.regions


def test_a_rewrite_that_is_never_called_is_reported(monkeypatch):
    monkeypatch.setattr(compile_fx, "_recursive_joint_graph_passes", lambda graph, **_: graph)
    with pytest.warns(UserWarning, match="did not call the hook 'joint_custom_post_pass'"):
        compiled(loss, "tensorcse")[0](torch.randn(4, 4))


def test_a_scheduler_pass_that_is_never_called_is_reported(monkeypatch):
    monkeypatch.setattr(compiler._Scheduling, "__call__", lambda self, nodes: nodes)
    options = {"memory_budget": "50%", "fx_graph_cache": False}
    with pytest.warns(UserWarning, match="did not call the hook '_pre_fusion_custom_pass'"):
        compiled(loss, "tensorcse", options=options)[0](torch.randn(256, 4))
