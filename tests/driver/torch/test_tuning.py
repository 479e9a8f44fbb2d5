"""`tensorcse.tune`, and the backend's report as a page."""

import copy

import pytest
import torch
from torch import nn

import tensorcse
from benchmarks.yardsticks.torch_compare import peak_mib
from models.language_model import LanguageModel
from tests.support.training_steps import gradients, tokens


def wide():
    return nn.Sequential(nn.BatchNorm1d(16), nn.Linear(16, 1024), nn.GELU(), nn.Linear(1024, 16))


def test_the_options_meet_the_budget_in_inference(tmp_path):
    model, x = wide().eval(), torch.randn(1024, 16)
    tuned = tensorcse.tune(
        model, (x,), memory_budget="30%", backend="tensorcse_eager", report=tmp_path / "r.html"
    )
    function = torch.compile(model, backend="tensorcse_eager", options=tuned.options)
    with torch.no_grad():
        torch.testing.assert_close(function(x), model(x))
        assert peak_mib(lambda: function(x)) <= 0.3 * peak_mib(lambda: model(x))
    assert len(tuned.points) > 3
    assert "(chosen)" in str(tuned)
    assert "Computed in pieces" in (tmp_path / "r.html").read_text()


def test_the_options_meet_the_budget_of_a_training_step():
    model, x = LanguageModel(1), tokens()
    settings = {"backend": "tensorcse_eager", "time_limit": 0}
    tuned = tensorcse.tune(model, {"tokens": x}, memory_budget="8MiB", loss=lambda y: y, **settings)
    gradients(
        model, function := torch.compile(model, backend="tensorcse_eager", options=tuned.options), x
    )
    assert peak_mib(lambda: gradients(model, function, x)) <= 8


def test_tuning_leaves_no_trace():
    model, x = wide().append(nn.Dropout()), torch.randn(64, 16)
    model(x).sum().backward()
    state, gradient, generator = (
        copy.deepcopy(model.state_dict()),
        model[1].bias.grad.clone(),
        torch.get_rng_state(),
    )
    with pytest.raises(tensorcse.BudgetError, match=r"the least is .* \(measured\)"):
        tensorcse.tune(model, (x,), memory_budget="4KiB", loss=torch.sum, backend="tensorcse_eager")
    torch.testing.assert_close(
        (model.state_dict(), model[1].bias.grad), (state, gradient), rtol=0, atol=0
    )
    assert torch.equal(torch.get_rng_state(), generator)


def test_the_backend_writes_a_page_with_module_names(tmp_path):
    model = nn.Sequential(nn.ModuleDict({"block": wide()})["block"]).eval()
    options = {"memory_budget": "50%", "report": tmp_path / "r.html"}
    with torch.no_grad():
        torch.compile(model, backend="tensorcse_eager", options=options)(torch.randn(256, 16))
    assert "0.2: gelu" in (tmp_path / "r.html").read_text()
