"""`tensorcse.optimize` on every kind of model."""

import subprocess
import sys

import onnx
import pytest
import torch

import tensorcse
from tests.support.small_models import repeating, save, weight


class Twice(torch.nn.Module):
    def forward(self, x):
        return (x @ x).relu() + (x @ x).tanh()


def test_a_proto_is_left_alone():
    original = repeating()
    optimized, report = tensorcse.optimize(original, check=True)
    assert original == repeating()
    onnx.checker.check_model(optimized, full_check=True)
    assert isinstance(report, tensorcse.Report)
    assert (report.nodes_before, report.nodes_after) == (4, len(optimized.graph.node))
    assert "Check passed" in str(report)


@pytest.mark.parametrize("kind", [str, lambda path: path], ids=["str", "Path"])
def test_a_path_gives_a_proto_that_holds_its_weights(tmp_path, kind):
    source = save(repeating(), tmp_path / "in.onnx", "w.bin")
    optimized, _ = tensorcse.optimize(kind(source))
    assert optimized == tensorcse.optimize(repeating())[0]


def test_output_is_written_and_returned(tmp_path):
    path, report = tensorcse.optimize(repeating(), output=str(tmp_path / "out.onnx"))
    assert path == tmp_path / "out.onnx"
    assert report.bytes_after == path.stat().st_size


def test_inputs_and_shapes():
    _, report = tensorcse.optimize(
        repeating(), inputs={"x": weight(5, 32)}, input_shapes={"x": [9, 32]}
    )
    assert [run.input_shapes["x"] for run in report.checked] == [(5, 32), (9, 32)]


def test_an_exported_program():
    x = torch.randn(4, 4)
    optimized, report = tensorcse.optimize(torch.export.export(Twice(), (x,)))
    assert sum(report.merged.values()) == 1
    torch.testing.assert_close(optimized.module()(x), Twice()(x))


def test_a_graph_module():
    x = torch.randn(4, 4)
    optimized, report = tensorcse.optimize(torch.fx.symbolic_trace(Twice()), (x,))
    assert sum(report.merged.values()) == 1
    torch.testing.assert_close(optimized(x), Twice()(x))


@pytest.mark.parametrize(
    ("model", "arguments", "cause"),
    [
        (Twice(), {}, "cannot optimize a Twice"),
        (torch.fx.symbolic_trace(Twice()), {}, "needs example inputs"),
        (torch.fx.symbolic_trace(Twice()), {"check": True}, "ONNX models only"),
        (repeating(), {"example_inputs": "out.onnx"}, "output="),
        (repeating(), {"input_shapes": {"x": "1,32"}}, "not a sequence of sizes"),
        (onnx.ModelProto(), {}, "has no graph"),
    ],
)
def test_bad_arguments(model, arguments, cause):
    with pytest.raises(tensorcse.InputError, match=cause):
        tensorcse.optimize(model, **arguments)


def test_the_package_is_light_and_the_onnx_path_needs_no_torch(tmp_path):
    script = """
import sys, tensorcse
assert not {"numpy", "onnx"} & set(sys.modules)
tensorcse.optimize(sys.argv[1], check=True)
assert "torch" not in sys.modules
"""
    source = save(repeating(), tmp_path / "in.onnx")
    subprocess.run([sys.executable, "-c", script, source], check=True)
