"""No output replaces another file of its run, and a damaged file gets one line."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import tensorcse
from tensorcse import cli
from tensorcse.check.npz import read_npz
from tensorcse.driver.onnx import program
from tensorcse.errors import InputError
from tensorcse.support.documents import SHIPPED
from tests.support.small_models import contents, model_of, repeating, save, weight


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TENSORCSE_PROFILES", ".")
    save(repeating(), tmp_path / "in.onnx", "w.html")
    np.savez("in.npz", x=weight(4, 32))
    tensorcse.optimize("in.onnx", input_shapes={"x": (4, 32)}, save_plan="plan.json")
    for name in ("policy.json", "onnxruntime-cpu.json"):
        shutil.copy(SHIPPED / name, name)
    Path("link.html").symlink_to("in.npz")
    Path("hard.html").hardlink_to("policy.json")
    Path("dangling").symlink_to("out.onnx")
    Path("sub").mkdir()
    Path("sub/up").symlink_to("..")
    Path("p.run").mkdir()
    Path("p.run/metrics.jsonl").symlink_to("../in.onnx")


def refusal(capsys, command):
    before = contents(Path())
    assert cli.run(command.split()) == 2
    assert contents(Path()) == before
    (line,) = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.parametrize(
    "command",
    [
        "optimize in.onnx in.npz --inputs in.npz",
        "optimize in.onnx in.npz --inputs link.html",
        "optimize in.onnx plan.json --plan sub/../plan.json",
        "optimize in.onnx plan.json --policy plan.json",
        "optimize in.onnx policy.json --policy mcts:policy.json",
        "optimize in.onnx out.onnx --policy policy.json --save-plan policy.json",
        "optimize in.onnx out.onnx --policy policy.json --report hard.html",
        "optimize in.onnx out.onnx --report w.html",
        "optimize in.onnx out.onnx --save-plan sub/up/in.onnx",
        "optimize in.onnx out.onnx --save-plan sub/up/out.onnx",
        "optimize in.onnx out.onnx --save-plan dangling",
        "optimize in.onnx out.onnx --save-plan out.onnx.data",
        "optimize in.onnx out.onnx --save-plan sub/up/out.onnx.2.data",
        "optimize in.onnx out.onnx --save-plan onnxruntime-cpu.json",
        "optimize in.onnx out.onnx --save-plan r.html --report r.html",
        "explain in.onnx --inputs in.npz --report link.html",
        "explain in.onnx --inputs in.npz --report w.html",
        "tune in.onnx in.npz --inputs in.npz",
        "tune in.onnx --inputs in.npz --save-plan in.npz",
        "tune in.onnx out.onnx --inputs in.npz --save-plan out.onnx",
        "train in.onnx -o in.onnx",
        "train . -o w.html",
        "train . -o in.npz",
        "train in.onnx -o p",
    ],
)
def test_an_output_needs_a_file_of_its_own(capsys, command):
    assert "needs a file of its own" in refusal(capsys, command)


def test_the_same_in_python():
    with pytest.raises(InputError, match="this one is the sample of inputs"):
        tensorcse.optimize(repeating(), inputs=Path("in.npz"), save_plan="link.html")


@pytest.mark.parametrize("option", ["--plan", "--policy"])
def test_a_model_and_its_plan_may_be_updated_in_place(option):
    plan = Path("plan.json").read_bytes()
    command = f"optimize in.onnx sub/up/in.onnx {option} plan.json --save-plan plan.json"
    assert cli.run(command.split()) == 0
    assert Path("plan.json").read_bytes() == plan


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_a_damaged_npz_is_refused_or_read_right(write):
    write(file := io.BytesIO(), x=(x := np.zeros((9, 999), np.float32)))
    good, refused = file.getvalue(), 0
    for at in sorted({*range(len(good))[:200], *range(len(good))[-80:]}):
        for byte in (good[at] ^ 1, good[at] ^ 9, ord("\\")):
            Path("in.npz").write_bytes(good[:at] + bytes([byte]) + good[at + 1 :])
            try:
                assert all(np.array_equal(array, x) for array in read_npz("in.npz").values())
            except InputError:
                refused += 1
    assert refused > 400


@pytest.mark.parametrize(
    ("kind", "value", "cause"),
    [("string[n]", np.array([b"\xff"]), "not text"), ("seq(float)", np.float32(1), "a sequence")],
)
def test_arrays_that_cannot_be_fed(capsys, kind, value, cause):
    save(model_of(f"g ({kind} x) => ({kind} y) {{ y = Identity(x) }}"), Path("in.onnx"))
    np.savez("in.npz", x=value)
    assert cause in refusal(capsys, "optimize in.onnx out.onnx --inputs in.npz")


CHUNK = [{"move": "chunk", "members": ["a", "c", "y"], "axis": 0, "piece": 2}]


@pytest.mark.parametrize("command", ["optimize in.onnx out.onnx", "explain in.onnx"])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"input_shapes": {"x": [0, 32]}, "for_budget": True, "moves": CHUNK}, "an empty axis"),
        ({"input_shapes": {"x": [4]}}, "plan.json: the plan does not fit"),
        ({"input_shapes": {"z": [4, 32]}}, "plan.json: the plan does not fit"),
        ({"input_shapes": {}, "for_budget": True}, "plan.json: the plan does not fit"),
        ({"for_budget": "true"}, "damaged"),
        ({"moves": CHUNK}, "damaged"),
    ],
)
def test_a_damaged_plan(capsys, command, change, cause):
    Path("plan.json").write_text(json.dumps(json.loads(Path("plan.json").read_text()) | change))
    assert cause in refusal(capsys, f"{command} --plan plan.json")


def test_an_error_of_the_system_is_told_as_it_is(capsys, monkeypatch):
    monkeypatch.setattr(program, "import_onnx", lambda _: Path("gone").read_bytes())
    assert refusal(capsys, "show in.onnx") == "tensorcse: error: gone: No such file or directory"
