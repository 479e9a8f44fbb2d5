"""`tensorcse tune`, with real trials in fresh processes."""

import json
import resource
import subprocess
import sys

import numpy as np
import onnx
import pytest
from distributed import LocalCluster

from tensorcse import cli
from tensorcse.driver.onnx.largest import Dimension
from tensorcse.targets.onnxruntime.running import measuring
from tests.support.attention import MIB, attention, feeds
from tests.support.onnx_runs import run
from tests.support.small_models import model_of, save, weight


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    save(attention(), tmp_path / "in.onnx")
    np.savez(tmp_path / "in.npz", **feeds(1, 1536))
    return tmp_path


ARGUMENTS = ["tune", "in.onnx", "out.onnx", "--inputs", "in.npz", "--json"]


def tune(capsys, *arguments, seconds=1):
    assert cli.run([*ARGUMENTS, "--time-limit", str(seconds), *arguments]) == 0
    return json.loads(capsys.readouterr().out)


def test_the_fastest_plan_that_fits_is_written(folder, capsys):
    found = tune(
        capsys, "--memory-budget=50%", "--report=r.html", "--save-plan=p.json", seconds=600
    )
    assert found["budget"] == found["original"]["working_memory_bytes"] // 2
    assert measuring.working_memory(folder / "out.onnx", feeds(1, 1536)).working <= found["budget"]
    needs, times = (
        [p[key] for p in found["front"]] for key in ("working_memory_bytes", "latency_ms")
    )
    assert (needs, times) == (sorted(needs, reverse=True), sorted(times))
    assert len(found["points"]) >= 3
    assert all(p["process_peak_bytes"] > p["working_memory_bytes"] for p in found["points"])
    assert found["report"]["checked"]
    assert "Pareto front" in (folder / "r.html").read_text()
    assert cli.run(["optimize", "in.onnx", "again.onnx", "--plan", "p.json"]) == 0
    assert (folder / "again.onnx").read_bytes() == (folder / "out.onnx").read_bytes()


@pytest.mark.parametrize("budget", ["100%", "10GiB"])
def test_the_original_stays_where_every_plan_needs_more(folder, capsys, monkeypatch, budget):
    def measure(path, **_):
        is_original = onnx.load(path).graph.node == onnx.load("in.onnx").graph.node
        working, seconds = (100 * MIB, 2.0) if is_original else (110 * MIB, 1.0)
        return measuring.Measurement(0, working, 2 * working, [seconds] * 3)

    monkeypatch.setattr(measuring, "working_memory", measure)
    found = tune(capsys, "--memory-budget", budget)
    assert found["chosen"] == found["original"]
    assert onnx.load("out.onnx") == onnx.load("in.onnx")


def test_an_interrupted_run_resumes(folder, capsys, monkeypatch):
    measure, calls = measuring.working_memory, []

    def interrupt_third(*arguments, **options):
        calls.append(arguments)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return measure(*arguments, **options)

    monkeypatch.setattr(measuring, "working_memory", interrupt_third)
    assert cli.run([*ARGUMENTS, "--memory-budget=50%"]) == 130
    assert not (folder / "out.onnx").exists()
    assert "Resumed with 2 trials" in " ".join(tune(capsys, "--memory-budget=50%")["notes"])
    assert not list((folder / "cache").rglob("*.jsonl"))


def capped(*command):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (600 * MIB, 600 * MIB))

    return subprocess.run(
        [sys.executable, *command], preexec_fn=cap, capture_output=True, check=False
    )


def test_a_model_that_dies_under_a_cap_runs_after_tuning(folder, monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    np.savez("in.npz", **feeds(1, 10_000))
    script = """import sys, numpy, onnxruntime as ort
options = ort.SessionOptions(); options.intra_op_num_threads = 2
ort.InferenceSession(sys.argv[1], options).run(None, dict(numpy.load("in.npz")))"""
    assert capped("-c", script, "in.onnx").returncode
    tuned = capped("-m", "tensorcse", *ARGUMENTS, "--memory-budget=100MiB", "--time-limit=1")
    assert json.loads(tuned.stdout)["original"] is None
    assert json.loads(tuned.stdout)["killed"]
    assert capped("-c", script, "out.onnx").returncode == 0


def test_the_largest_length_is_confirmed_by_a_run(folder, capsys):
    text = """g (float[length, 1, 64] x, float[length, 1, 1] z) => (float[length, 1, 64] y) {
        wide = Mul(x, w) shifted = Add(wide, z) y = ReduceMax(shifted, axes) }"""
    save(model_of(text, w=weight(24, 64), axes=np.int64([1])), folder / "in.onnx")
    np.savez("in.npz", x=weight(2048, 1, 64), z=weight(2048, 1, 1))
    found = tune(capsys, "--memory-budget=100%", "--maximize=length")
    before, after = found["largest"]["before"], found["largest"]["after"]
    assert 2048 <= before < 3000
    assert after > 5 * before
    largest = {"x": weight(after, 1, 64), "z": weight(after, 1, 1)}
    assert measuring.working_memory(folder / "out.onnx", largest).working <= found["budget"]
    np.testing.assert_equal(*(run(onnx.load(f), **largest) for f in ("out.onnx", "in.onnx")))


@pytest.mark.parametrize("bias", [0.5, 1, 2])
@pytest.mark.parametrize(
    ("limit", "most"), [(0, 9999), (300**2, 9999), (5000**2, 9999), (5000**2, 700)]
)
def test_the_search_for_the_largest_size(bias, limit, most):
    runs = []

    def need(size, _):
        runs.append(size)
        return size**2 if size <= most else np.inf

    found = Dimension("length", attention(), feeds(1, 512)).largest(
        limit, lambda n, _: bias * n**2, need
    )
    assert (found or 0) == min(int(limit**0.5), most) // 32 * 32 or 0.96 < found / limit**0.5 <= 1
    assert found is None or found in runs
    assert len(runs) <= 12


def test_trials_on_a_cluster(folder, capsys):
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with LocalCluster(n_workers=1, **settings) as cluster:
        found = tune(capsys, "--memory-budget=50%", "--cluster", cluster.scheduler_address)
    assert found["chosen"]["working_memory_bytes"] <= found["budget"]


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["--memory-budget=1KiB"], 3, "the least is"),
        (["--maximize=length"], 2, "needs a --memory-budget"),
        (["--maximize=depth", "--memory-budget=1GB"], 2, "there are 'batch', 'length'"),
        (["--report=in.onnx"], 2, "a file of its own"),
        (["--report=other.onnx"], 2, "must end in .html"),
    ],
)
def test_refusals_write_nothing(folder, capsys, arguments, status, cause):
    assert cli.run([*ARGUMENTS, *arguments]) == status
    assert cause in capsys.readouterr().err
    assert not (folder / "out.onnx").exists()
