"""Policies as a backend option, and graphs that are captured to train them."""

import pytest
import torch

from tensorcse.learn import corpus
from tensorcse.plan.planner import Planner
from tensorcse.plan.policies import find_policy
from tests.support.torch_harness import compiled, count


def layers(x, up, down):
    for _ in range(2):
        x = x + torch.nn.functional.gelu(x.transpose(0, 1) @ up).transpose(0, 1) @ down
    return x


def inputs():
    return torch.randn(2, 512, 32), torch.randn(32, 1024) / 32, torch.randn(1024, 32) / 32


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_captured_graph_plans_as_the_traced_one_does(tmp_path, dynamic, encoding):
    options = {"capture": tmp_path / "new", "memory_budget": "30%", "policy": "heuristic"}
    function, reports = compiled(layers, options=options, dynamic=dynamic)
    torch.testing.assert_close(function(*(given := inputs())), layers(*given), rtol=1e-4, atol=1e-4)
    (path,) = (tmp_path / "new").iterdir()
    path.write_text(path.read_text(), encoding, newline="\r\n")
    (graph,) = corpus.load([tmp_path], {})
    planner, memory = Planner(graph.problem(), find_policy("heuristic")), reports[0].memory
    assert memory.policy == "heuristic"
    assert planner.unplanned.predicted == pytest.approx(memory.original, rel=0.01)
    assert planner.within(memory.budget).predicted <= memory.budget


@pytest.mark.parametrize(("policy", "products"), [("never-merge", 2), ("always-merge", 1)])
def test_rules_for_merging(policy, products):
    function, reports = compiled(lambda x: (x @ x).sin() + x @ x, options={"policy": policy})
    function(torch.randn(4, 4))
    assert count(reports[0].after, "mm") == products
