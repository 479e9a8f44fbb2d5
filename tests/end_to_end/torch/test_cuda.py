"""The same promises on a GPU. Without one, these skip."""

import json

import onnxruntime
import pytest
import torch

import tensorcse
from benchmarks.yardsticks.torch_compare import peak_mib
from models.language_model import LanguageModel
from tensorcse.targets.onnxruntime.running.gpu_memory import GpuMemory
from tests.support.training_steps import MIB, assert_like_eager, gradients, planned

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def model_and_tokens():
    model = LanguageModel(words=16000, width=128).cuda()
    return model, torch.randint(16000, (8, 512), device="cuda")


@pytest.mark.parametrize("backend", ["tensorcse", "tensorcse_eager"])
def test_a_training_budget(backend):
    model, x = model_and_tokens()
    function, reports = planned(model, "35%", backend)
    assert_like_eager(model, function, x, tolerance=1e-4)
    assert MIB * peak_mib(lambda: gradients(model, function, x), "cuda") <= reports[0].memory.budget


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_tuning_inference_with_and_without_cuda_graphs(mode):
    model, x = model_and_tokens()
    tuned = tensorcse.tune(model, (x,), memory_budget="50%", options={"mode": mode}, time_limit=0)
    function = torch.compile(model, backend="tensorcse", options=tuned.options)
    with torch.no_grad():
        for _ in range(3):  # a CUDA graph is recorded in the second call
            torch.testing.assert_close(function(x), model(x), rtol=1e-4, atol=1e-4)
    assert tuned.chosen.working_memory_bytes <= 0.5 * tuned.original.working_memory_bytes


@pytest.mark.skipif(
    "CUDAExecutionProvider" not in onnxruntime.get_available_providers(),
    reason="needs onnxruntime-gpu",
)
def test_tuning_an_onnx_model(tmp_path, capsys):
    from tensorcse import cli
    from tests.support.attention import attention
    from tests.support.small_models import save

    source = str(save(attention(), tmp_path / "in.onnx"))
    shapes = ["--input-shape=x:1,16384,32", "--input-shape=mask:1,1,16384"]
    options = ["--device=cuda", "--memory-budget=50%", "--time-limit=10", "--json"]
    assert cli.run(["tune", source, *shapes, *options]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["chosen"]["working_memory_bytes"] <= found["budget"]


def test_nvml_sees_what_this_process_takes():
    pytest.importorskip("pynvml")
    torch.cuda.empty_cache()
    memory = GpuMemory()
    held = [torch.ones(256 * MIB, dtype=torch.uint8, device="cuda")]
    before = memory.taken()
    held.append(torch.ones(1024 * MIB, dtype=torch.uint8, device="cuda"))
    assert memory.taken() - before == pytest.approx(1024 * MIB, rel=0.05)
