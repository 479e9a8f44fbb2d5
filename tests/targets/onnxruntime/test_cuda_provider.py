"""ONNX Runtime's CUDA provider and NVML, as mocks."""

import os
import sys
from types import SimpleNamespace

import pytest

from tensorcse import cli
from tensorcse.targets.onnxruntime.running import measuring
from tensorcse.targets.onnxruntime.running.gpu_memory import GpuMemory

RUNTIME = """
from unittest.mock import MagicMock

SessionOptions, preload_dlls = MagicMock(), MagicMock()

def get_available_providers():
    return ["CUDAExecutionProvider", "CPUExecutionProvider"]

def InferenceSession(*arguments, **options):
    loads = %s and preload_dlls.called
    providers = get_available_providers() if loads else ["CPUExecutionProvider"]
    return MagicMock(get_providers=lambda: providers, run=lambda *_: [])
"""
NVML = """
from types import SimpleNamespace

used = iter([900, 1000, 1030])
nvmlInit, nvmlDeviceGetCount, nvmlDeviceGetHandleByIndex = int, lambda: 1, int
nvmlDeviceGetComputeRunningProcesses = lambda gpu: []
nvmlDeviceGetMemoryInfo = lambda gpu: SimpleNamespace(used=next(used))
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """For child processes."""

    def write(*, has_libraries):
        (tmp_path / "onnxruntime.py").write_text(RUNTIME % has_libraries)
        (tmp_path / "pynvml.py").write_text(NVML)
        monkeypatch.syspath_prepend(tmp_path)

    return write


def test_calibrating_refuses_a_provider_that_fell_back(install, tmp_path, monkeypatch, capsys):
    install(has_libraries=False)
    monkeypatch.setenv("TENSORCSE_PROFILES", str(profiles := tmp_path / "profiles"))
    assert cli.run(["calibrate", "--runtime=onnxruntime", "--device=cuda"]) == 2
    assert "finds no GPU, or not its CUDA libraries" in capsys.readouterr().err
    assert not list(profiles.iterdir())


def test_a_trial_loads_the_libraries_and_reads_the_device(install, tmp_path):
    install(has_libraries=True)
    found = measuring.working_memory(tmp_path, {}, setting=measuring.Setting(device="cuda"))
    assert (found.loaded, found.working) == (100, 30)


@pytest.mark.parametrize(
    "readings",
    [
        [[(0, 7000), (0, 500)], [(0, 9000), (300, 900)], [(0, 100), (340, 2000)]],
        [[(0, 7000), (0, 500)], [(0, 7010), (0, 800)], [(0, 100), (0, 840)]],
        [[(None, 500)], [(None, 800)], [(None, 840)]],
        [[(77, 500)], [(77, 800)], [(77, 840)]],
    ],
    ids=["listed", "hidden", "not available", "a namesake on the host"],
)
def test_other_processes_and_gpus_do_not_count(monkeypatch, readings):
    """Before loading, after it and after a run: for each GPU, our use and all use."""
    gpus, turns = [], iter(readings)
    nvml = SimpleNamespace(
        nvmlInit=lambda: gpus.__setitem__(slice(None), next(turns)),
        nvmlDeviceGetCount=gpus.__len__,
        nvmlDeviceGetHandleByIndex=gpus.__getitem__,
        nvmlDeviceGetMemoryInfo=lambda gpu: SimpleNamespace(used=gpu[1]),
        nvmlDeviceGetComputeRunningProcesses=lambda gpu: [
            SimpleNamespace(pid=os.getpid(), usedGpuMemory=gpu[0]),
            SimpleNamespace(pid=0, usedGpuMemory=400),
        ],
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    memory = GpuMemory()
    assert (memory.taken(), memory.taken()) == (300, 340)
