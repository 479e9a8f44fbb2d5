"""The command line, as a user meets it."""

import json
import os
import subprocess
import sys
import termios
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

import tensorcse
from models.demo import demo_model
from tensorcse import cli
from tensorcse.cli import progress
from tensorcse.driver.onnx import job
from tensorcse.onnx_files.reading import from_proto
from tests.support.small_models import contents, model_of, repeating, save, weight


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(repeating(), tmp_path / "in.onnx")


@pytest.fixture
def succeed(capsys):
    def run(command):
        status = cli.run(command.split())
        out, err = capsys.readouterr()
        assert (status, err) == (0, "")
        return out

    return run


@pytest.fixture
def fail(capsys):
    def run(command, status=2):
        before = contents(Path())
        assert cli.run(command.split()) == status
        out, err = capsys.readouterr()
        assert (out, err.count("\n")) == ("", 1)
        assert contents(Path()) == before
        return err

    return run


def test_table(succeed):
    rows = [line.split() for line in succeed("optimize in.onnx out.onnx").splitlines()]
    assert ["MatMul", "2", "1", "-50.0%"] in rows
    assert ["Nodes", "4", "3", "-25.0%"] in rows
    assert rows[-1][:2] == ["File", "size"]
    onnx.checker.check_model("out.onnx", full_check=True)


def test_json(succeed):
    save(repeating(), Path("source/in.onnx"), "w.bin")
    report = json.loads(succeed("optimize source/in.onnx out.onnx --json --check"))
    assert (report["nodes_before"], report["nodes_after"]) == (4, 3)
    assert report["merged"] == {"MatMul": 1}
    assert report["bytes_before"] == sum(map(len, contents(Path("source")).values()))
    written = [Path("out.onnx"), Path(report["data_file"])]
    assert report["bytes_after"] == sum(path.stat().st_size for path in written)
    assert len(report["checked"]) == 3


def test_the_demo_model(succeed):
    save(demo_model(), Path("demo.onnx"))
    report = json.loads(succeed("optimize demo.onnx demo.onnx --check --json"))
    assert report["nodes_after"] < report["nodes_before"] / 2
    assert report["bytes_after"] < report["bytes_before"] * 0.6


def test_text_formats_are_checked_too(succeed):
    save(repeating(), Path("in.json"))
    assert "Check passed" in succeed("optimize in.json out.textproto --check")
    assert len(onnx.load("out.textproto").graph.node) == 3


def test_a_hugging_face_cache(succeed):
    save(repeating(), Path("blobs/aa"), "model.onnx_data")
    Path("blobs/model.onnx_data").rename("blobs/bb")
    (snapshot := Path("snapshots/main")).mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to("../../blobs/aa")
    (snapshot / "model.onnx_data").symlink_to("../../blobs/bb")
    blobs = contents(Path("blobs"))
    succeed(f"optimize {snapshot}/model.onnx {snapshot}/model.onnx --check")
    assert contents(Path("blobs")) == blobs
    onnx.checker.check_model(snapshot / "model.onnx")


def test_inputs_imply_the_check(succeed):
    np.savez("real.npz", x=weight(5, 32))
    assert "at x [5,32]" in succeed("optimize in.onnx out.onnx --inputs real.npz")


@pytest.mark.parametrize("shape", ["in:0:7,32", "in:0:7x32", "in:0:7X32", "7,32"])
def test_an_input_shape_is_checked_and_not_frozen(succeed, shape):
    model = repeating()
    model.graph.input[0].name = model.graph.node[0].input[0] = model.graph.node[1].input[0] = "in:0"
    save(model, Path("in.onnx"))
    assert "at in:0 [7,32]" in succeed(f"optimize in.onnx out.onnx --check --input-shape {shape}")
    assert onnx.load("out.onnx").graph.input == model.graph.input


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("none.onnx out.onnx", "none.onnx: cannot be read"),
        (". out.onnx", "is a folder"),
        ("in.onnx none/out.onnx", "none/out.onnx: cannot be written"),
        ("in.onnx", "OUT"),
        ("in.onnx out.onnx --unheard", "--unheard"),
        ("in.onnx out.onnx --input-shape x", "--input-shape"),
        ("in.onnx out.onnx --input-shape x:-1,32", "--input-shape"),
        ("in.onnx out.onnx --input-shape x:1,32 --input-shape x:2,32", "two shapes"),
        ("in.onnx out.onnx --input-shape z:1,32", "no input 'z'"),
        ("in.onnx out.onnx --input-shape x:1,31", "takes [n,32]"),
        ("in.onnx out.onnx --input-shape x:999999999999999999,32 --check", "too many to invent"),
        ("in.onnx out.onnx --inputs none.npz", "none.npz: cannot be read"),
        ("in.onnx out.onnx --inputs in.onnx", "not an .npz file"),
    ],
)
def test_bad_input(fail, arguments, cause):
    assert cause in fail(f"optimize {arguments}")


@pytest.mark.parametrize("command", ["optimize loop.onnx out.onnx", "show loop.onnx"])
def test_a_cycle(fail, command):
    save(model_of("g (float x) => (float y) { y = Add(x, z) z = Neg(y) }"), Path("loop.onnx"))
    message = fail(command)
    assert "loop.onnx: " in message
    assert "cycle" in message


def test_the_output_may_not_be_the_data_file(fail):
    save(repeating(), Path("in.onnx"), "w.bin")
    assert "external data" in fail("optimize in.onnx w.bin")


def test_a_failed_check_keeps_the_old_output(fail, monkeypatch):
    monkeypatch.setattr(job, "export_onnx", lambda *_, **__: from_proto(repeating(seed=1)))
    Path("out.onnx").write_text("old")
    assert "check failed: output 'y'" in fail("optimize in.onnx out.onnx --check", status=1)


def test_a_missing_extra_is_named(fail, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "'onnxruntime' extra" in fail("optimize in.onnx out.onnx --check")


def test_names_from_a_model_stay_text(succeed, fail):
    model = repeating()
    model.graph.input[0].name = model.graph.node[0].input[0] = "x\x1b[2J\n"
    model.graph.node[1].input[0] = model.graph.input[0].name
    save(model, Path("in.onnx"))
    assert r"x\x1b[2J\n" in succeed("optimize in.onnx out.onnx --check")
    assert r"x\x1b[2J\n" in fail("optimize in.onnx out.onnx --input-shape z:1")


def test_show(succeed):
    assert succeed("show in.onnx").count("MatMul") == 2


def test_version_and_help(succeed):
    assert succeed("--version") == f"tensorcse {tensorcse.__version__}\n"
    assert "optimize" in succeed("")


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        ("--help", {"numpy", "onnx"}),
        ("optimize in.onnx out.onnx", {"torch", "onnxruntime", "tqdm"}),
    ],
)
def test_a_process_imports_only_what_it_needs(arguments, unwanted):
    command = [sys.executable, "-X", "importtime", "-m", "tensorcse", *arguments.split()]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "click" in imported
    assert not imported & unwanted


def test_progress_shows_on_a_terminal_only(monkeypatch, capsys):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    with progress.progress() as on_step:
        on_step("optimizing")
        time.sleep(0.05)
    assert capsys.readouterr().err == ""

    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    with os.fdopen(screen, "rb", 0) as shown, os.fdopen(terminal, "w") as stderr:
        monkeypatch.setattr(sys, "stderr", stderr)
        with progress.progress() as on_step:
            on_step("optimizing")
            seen = b""
            while b"optimizing" not in seen:
                seen += shown.read(100)


def test_the_runtime_sends_no_telemetry(tmp_path):
    """With telemetry on, it stores an identifier of the device in the cache folder."""
    (home := tmp_path / "home").mkdir()
    folders = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "TMPDIR"], str(home))
    kept = {name: value for name, value in os.environ.items() if name == "PYTHONPATH"}
    command = "-m tensorcse optimize in.onnx out.onnx --memory-budget min --input-shape 9,32"
    subprocess.run([sys.executable, *command.split()], env=folders | kept, check=True)
    assert not contents(home)
