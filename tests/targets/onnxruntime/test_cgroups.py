"""A container's memory limit, told by mock control groups."""

import json
import math

import numpy as np
import pytest

import tensorcse
from tensorcse import cli
from tensorcse.targets.onnxruntime.running import cgroups, measuring
from tests.support.attention import MIB, attention, feeds
from tests.support.checks import check, shapes_of
from tests.support.small_models import model_of, save

SPARE = 32


@pytest.fixture
def mock(tmp_path, monkeypatch):
    def make(membership, groups):
        (tmp_path / "membership").write_text(membership)
        for name, files in groups.items():
            (folder := tmp_path / "cgroup" / name).mkdir(parents=True, exist_ok=True)
            for file, text in files.items():
                (folder / f"memory.{file}").write_text(f"{text}\n")

    monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cgroups, "_MOUNT", tmp_path / "cgroup")
    return make


def v2(limit, used=0, cache=0, shared=0):
    stat = f"file {(cache + shared) * MIB}\nactive_file 0\ninactive_file {cache * MIB}"
    return {"max": limit and limit * MIB, "current": used * MIB, "stat": stat, "oom.group": 1}


def v1(limit, used=0, cache=0, above=2**40):
    stat = f"total_active_file {cache * MIB}\nhierarchical_memory_limit {min(limit, above) * MIB}"
    return {"limit_in_bytes": limit * MIB, "usage_in_bytes": used * MIB, "stat": stat}


UNLIMITED = v2(0) | {"max": "max", "high": "max"}


@pytest.mark.parametrize(
    ("membership", "groups", "free"),
    [
        ("", {}, math.inf),
        ("0::/", {"": UNLIMITED}, math.inf),
        ("0::/", {"": v2(500, used=100)}, 400),
        ("0::/", {"": v2(500, used=490, cache=300, shared=90)}, 310),
        ("0::/", {"": v2(500) | {"high": 300 * MIB}}, 300),
        ("0::/pod/app", {"pod": v2(500, used=400), "pod/app": v2(300, used=50)}, 100),
        ("0::/pod/app", {"pod": v2(500), "pod/app": UNLIMITED, "other": v2(100)}, 500),
        ("5:cpu:/\n4:memory:/a\n0::/", {"memory/a": v1(2**43, above=2**43)}, math.inf),
        ("4:memory:/docker/1f", {"memory": v1(500, used=300, cache=100)}, 300),
        ("4:memory:/docker/1f/job", {"memory": v1(500), "memory/job": v1(200)}, 200),
        ("4:memory:/", {"memory": v1(700, above=400)}, 400),
    ],
)
def test_what_is_free(mock, membership, groups, free):
    mock(membership, groups)
    assert cgroups.free_bytes() == (free - SPARE) * MIB


def test_a_trial_that_is_predicted_not_to_fit_never_starts(mock, monkeypatch, tmp_path):
    mock("0::/", {"": v2(200)})
    monkeypatch.setattr(measuring, "Child", None)
    with pytest.raises(measuring.OutOfMemoryError, match="container's memory limit"):
        measuring.working_memory(tmp_path / "in.onnx", {}, predicted=190 * MIB)


def test_a_trial_that_outgrows_its_prediction_is_stopped(mock, tmp_path):
    mock("0::/", {"": v2(150)})
    with pytest.raises(measuring.OutOfMemoryError, match="container's memory limit"):
        measuring.working_memory(save(attention(), tmp_path / "in.onnx"), feeds(1, 8192))


def test_the_check_does_without_a_shape_that_does_not_fit(mock):
    mock("0::/", {"": v2(150)})
    graph = """g (float[n] x) => (float y) { column = Unsqueeze(x, one) wide = Add(column, row)
        waves = Sin(wide) y = ReduceMax<keepdims = 0>(waves) }"""
    model = model_of(graph, one=np.array([1]), row=np.ones(1 << 17, np.float32))
    assert shapes_of(check(model), "x") == [(1,), (3,), (4,)]
    with pytest.raises(tensorcse.InputError, match="container's memory limit"):
        check(model, inputs={"x": np.ones(640, np.float32)})


@pytest.mark.parametrize("command", [["optimize"], ["tune", "--time-limit=1"]])
def test_a_budget_is_met_where_the_original_does_not_fit(
    mock, tmp_path, monkeypatch, capsys, command
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    mock("0::/", {"": v2(150)})
    save(attention(), tmp_path / "in.onnx")
    np.savez("in.npz", **feeds(1, 4096))
    arguments = ["in.onnx", "out.onnx", "--inputs=in.npz", "--memory-budget=50MiB", "--json"]
    assert cli.run([*command, *arguments]) == 0
    found = json.loads(capsys.readouterr().out)
    report = found.get("report", found)
    assert not report["memory"]["original_measured"]
    assert report["memory"]["optimized"] <= 50 * MIB
    assert report["checked"]
