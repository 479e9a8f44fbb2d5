"""The cost model, its profiles, and `explain`."""

import json
import random
import subprocess
import sys

import numpy as np
import pytest

import tensorcse
from tensorcse import cli
from tensorcse.cost import fitting, profiles
from tensorcse.cost.kernels import Kernel, Tensor
from tensorcse.cost.network import Network
from tensorcse.cost.roofline import ROOFLINES, Roofline
from tensorcse.driver import calibration
from tensorcse.driver.calibration import onnx_blocks
from tensorcse.driver.calibration.random_plans import some_plan
from tensorcse.driver.onnx.program import problem_of
from tensorcse.onnx_files.reading import from_proto
from tensorcse.plan.state import State
from tensorcse.support.documents import SHIPPED
from tests.support.attention import SHAPES, attention, feeds
from tests.support.small_models import model_of, save, weight


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORCSE_PROFILES", str(tmp_path / "profiles"))
    save(attention(), tmp_path / "in.onnx")
    return tmp_path


def explain(folder, capsys, *arguments):
    assert cli.run(["explain", str(folder / "in.onnx"), *SHAPES, "--json", *arguments]) == 0
    return json.loads(capsys.readouterr().out)


def product(rows, word="MatMul", depth=256):
    matrix = Tensor((rows, depth), 4 * rows * depth, 0)
    operands = matrix, Tensor((depth, depth), 4 * depth**2)
    return Kernel((word, "packed"), 2 * rows * depth**2, matrix, operands, resident=1 << 24)


def test_the_gradient_of_a_network():
    rng = np.random.default_rng(0)
    network, rows = Network.new((3, 5, 4), rng), rng.normal(size=(6, 3))
    network = network.with_weights(rng.normal(size=len(network.weights)))
    step, pull = 1e-6 * rng.normal(size=len(network.weights)), rng.normal(size=6)
    outputs, backward = network.trace(rows)
    moved = network.with_weights(network.weights + step).trace(rows)[0]
    assert backward(pull) @ step == pytest.approx(pull @ (moved - outputs), rel=1e-3)


def test_fitting_finds_each_kernels_time_from_sums_alone():
    rng, machine = random.Random(0), Roofline(4e10, 5e9, 2e-5)

    def seconds(kernel):
        return machine.seconds([kernel])[0] * (3 if kernel.words[0] == "Slow" else 1)

    def trial():
        runs = [(product(rng.randint(1, 4000), word), rng.randint(1, 4)) for word in ("A", "Slow")]
        return fitting.Trial([fitting.Timed(runs, sum(seconds(k) * n for k, n in runs))])

    model = fitting.fit([trial() for _ in range(300)], ROOFLINES["cpu"], 2)
    unseen = [product(777, "A"), product(777, "Slow")]
    assert model.seconds(unseen) == pytest.approx(list(map(seconds, unseen)), rel=0.1)


@pytest.mark.parametrize(
    ("runtime", "word"), [("onnxruntime", "MatMul"), ("eager", "mm"), ("inductor", "mm")]
)
def test_small_pieces_run_less_efficiently(runtime, word):
    model, whole = profiles.shipped(runtime, "cpu"), product(2048, word)
    at_once, in_pieces = model.seconds([whole, whole.piece(1 / 1024, 1024)]) * [1, 1024]
    assert in_pieces > 1.5 * at_once


def test_a_fused_group_is_one_kernel():
    text = """g (float[n, 64] x) => (y) {
        a = Div(x, root) b = Erf(a) c = Add(b, one) d = Mul(x, c) y = Mul(d, half) }"""
    model = model_of(text, root=np.float32(2**0.5), one=np.float32(1), half=np.float32(0.5))
    problem = problem_of(from_proto(model), {"x": weight(8, 64)})
    call, gelu = (kernel for kernel, _ in problem.timing.runs(State.initial(problem)))
    assert (call.words, gelu.words) == (("call",), ("Mul", "+Add", "+Div", "+Erf", "+Mul"))


@pytest.mark.parametrize("seed", range(12))
def test_the_planner_pays_what_the_kernels_of_its_plan_cost(seed):
    model, inputs = onnx_blocks.layers(rng := random.Random(seed), 0.003, 1)
    problem = problem_of(from_proto(model), inputs)
    state = some_plan(problem, rng)
    timed = fitting.Timed(
        problem.timing.runs(state), problem.timing.unplanned + state.extra_seconds
    )
    assert calibration.errors_of(problem.cost, [fitting.Trial([timed])]) == pytest.approx(
        [0], abs=1e-5
    )


def test_explain_predicts_and_runs_nothing(folder, capsys, monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", None)
    found = explain(folder, capsys, "--memory-budget", "30%")
    before, after = (found[key]["predicted"] for key in ("original", "optimized"))
    assert before["working_memory_bytes"] >= 2 * 4 * 2048**2
    assert after["working_memory_bytes"] <= 0.3 * before["working_memory_bytes"]
    assert 0.3 < after["latency_ms"] / before["latency_ms"] < 3
    assert found["cost_model"] == "shipped"


def test_explain_needs_sizes_and_says_what_it_cannot_know(folder, capsys):
    assert cli.run(["explain", str(folder / "in.onnx")]) == 2
    assert "are dynamic" in capsys.readouterr().err
    path = save(model_of("g (float[64] x) => (y) { y = NonZero(x) }"), folder / "data.onnx")
    assert cli.run(["explain", str(path)]) == 0
    assert "depend on data" in capsys.readouterr().out


def test_explaining_needs_numpy_alone(folder):
    script = "import sys; from tensorcse import cli; cli.run(sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", script, "explain", folder / "in.onnx", *SHAPES]
    output = subprocess.run(
        [*command, "--memory-budget=50%"], capture_output=True, text=True, check=True
    )
    assert "Latency" in output.stdout
    assert not {"torch", "onnxruntime", "scipy", "tensorcse.learn"} & set(output.stdout.split())


@pytest.mark.parametrize("runtime", ["onnxruntime", "eager"])
def test_calibrating_replaces_a_damaged_profile(folder, capsys, runtime):
    (folder / "profiles").mkdir()
    (folder / "profiles" / f"{runtime}-cpu.json").write_text("{")
    assert cli.run(["calibrate", "--runtime", runtime, "--time-limit", "2"]) == 0
    assert "median error" in capsys.readouterr().out
    assert profiles.cost_model(runtime, "cpu").source == "calibrated"


def store(folder, change, encoding="utf-8"):
    data = json.loads((SHIPPED / "onnxruntime-cpu.json").read_text())
    (folder / "profiles").mkdir()
    text = change if isinstance(change, str) else json.dumps(data | change(data), indent=1)
    (folder / "profiles" / "onnxruntime-cpu.json").write_text(text, encoding, newline="\r\n")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_later_runs_use_the_profile(folder, capsys, encoding):
    before = explain(folder, capsys)["original"]["predicted"]["latency_ms"]

    def halved(data):
        return {
            "roofline": {k: v * (2 if "launch" in k else 0.5) for k, v in data["roofline"].items()}
        }

    store(folder, halved, encoding)
    found = explain(folder, capsys)
    assert found["cost_model"] == "calibrated"
    assert found["original"]["predicted"]["latency_ms"] == pytest.approx(2 * before)


@pytest.mark.parametrize(
    "change",
    [
        "",
        "[]",
        '{"format": "tensorcse profile", "version": 1',
        lambda data: {"version": 2},
        lambda data: {"words": data["words"][1:]},
        lambda data: {"roofline": data["roofline"] | {"launch_seconds": float("nan")}},
        lambda data: {"networks": data["networks"] | {"other": {"widths": [1], "weights": [0]}}},
        lambda data: {"networks": None},
    ],
)
def test_a_damaged_profile_is_named(folder, change):
    store(folder, change)
    with pytest.raises(tensorcse.InputError, match=r"onnxruntime-cpu\.json: .*profile"):
        tensorcse.optimize(attention(), memory_budget="50%", inputs=feeds(1, 512))


def test_an_unmeasured_device_uses_the_roofline():
    assert profiles.cost_model("inductor", "xpu").source == "roofline"


def test_a_profile_of_format_version_1_opens(tmp_path, monkeypatch):
    doubling = {"widths": [23, 1], "weights": [0] * 25 + [0.6931]}
    stored = {
        "format": "tensorcse profile",
        "version": 1,
        "threads": 2,
        "roofline": {"flops_per_second": 1e9, "bytes_per_second": 1e9, "launch_seconds": 1e-6},
        "words": ["MatMul"],
        "networks": dict.fromkeys(["product", "convolution", "other"], doubling),
    }
    (tmp_path / "onnxruntime-cpu.json").write_text(json.dumps(stored))
    monkeypatch.setenv("TENSORCSE_PROFILES", str(tmp_path))
    seconds = profiles.cost_model("onnxruntime", "cpu").seconds([Kernel(("MatMul",), 1e9)])
    assert seconds == pytest.approx([2], rel=1e-3)
