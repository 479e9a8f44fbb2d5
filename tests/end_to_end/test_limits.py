"""Input past a limit is refused quickly, under a cap on memory and time."""

import os
import resource
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx import helper

from tensorcse import cli
from tensorcse.importers.onnx import MAX_NESTING
from tensorcse.onnx_files import wire
from tensorcse.onnx_files.tensors import MAX_NODES
from tests.support.small_models import contents, model_of, repeating, save

MEMORY_BYTES, CPU_SECONDS = 1 << 30, 60


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def capped(*arguments, file_bytes=resource.RLIM_INFINITY):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_bytes, file_bytes))

    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, "-m", "tensorcse", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, preexec_fn=cap, env=environment)


def assert_refused(run, cause):
    assert (run.returncode, run.stderr.count("\n")) == (2, 1), run.stderr[-2000:]
    assert cause in run.stderr


def test_too_many_nodes(tmp_path):
    nodes = (wire.header(wire.NODE, 0)) * (20 * MAX_NODES)
    start = repeating().SerializeToString()
    (tmp_path / "in.onnx").write_bytes(start + wire.header(wire.GRAPH, len(nodes)) + nodes)
    assert_refused(capped("optimize", "in.onnx", "out.onnx"), "more than 1,000,000 nodes")


def with_functions(depth, calls):
    """Each calls the one before that many times."""
    model = model_of(f"g (float[n] x) => (float[n] y) {{ y = local.f{depth}(x) }}")
    model.opset_import.add(domain="local", version=1)
    for level in range(depth + 1):
        names = ["x", *(f"t{i}" for i in range(calls - 1)), "y"]
        kind = {"op_type": f"f{level - 1}", "domain": "local"} if level else {"op_type": "Neg"}
        nodes = [
            helper.make_node(inputs=[names[i]], outputs=[names[i + 1]], **kind)
            for i in range(calls)
        ]
        function = helper.make_function(
            "local", f"f{level}", ["x"], ["y"], nodes, model.opset_import
        )
        model.functions.append(function)
    return model


@pytest.mark.parametrize(
    ("depth", "calls", "cause"),
    [(40, 2, "each call of a function counted"), (MAX_NESTING, 1, "nested more than 64 deep")],
)
def test_functions_that_expand_too_far(tmp_path, depth, calls, cause):
    save(with_functions(depth, calls), tmp_path / "in.onnx")
    assert_refused(capped("optimize", "in.onnx", "out.onnx", "--check"), cause)


def test_functions_just_within_the_limit(tmp_path):
    save(with_functions(17, 2), tmp_path / "in.onnx")
    assert capped("explain", "in.onnx", "--input-shape", "9").returncode == 0


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("in.json", '{"graph":' + '{"node":[{"attribute":[{"g":' * 50_000),
        ("in.txtpb", "graph {" + "node { attribute { g {" * 50_000),
        ("in.onnxtxt", "<ir_version: 9> g () => () {" + "y = If<b = g () => () {" * 50_000),
    ],
    ids=lambda value: value[:12],
)
def test_text_that_is_nested_too_deep(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert_refused(capped("show", name), "is not an ONNX model")


@pytest.mark.parametrize("length", ["2", "n"])
def test_sizes_that_square_at_every_step(tmp_path, length):
    steps = (
        f"c{i} = Unsqueeze(x{i}, one) p{i} = Mul(c{i}, x{i}) x{i + 1} = Reshape(p{i}, flat)"
        for i in range(60)
    )
    graph = f"g (float[{length}] x0) => (float[m] x60) {{ {' '.join(steps)} }}"
    save(model_of(graph, one=np.array([1]), flat=np.array([-1])), tmp_path / "in.onnx")
    assert capped("optimize", "in.onnx", "out.onnx").returncode == 0
    assert len(onnx.load("out.onnx").graph.node) == 180


def test_a_huge_constant_is_not_folded(tmp_path):
    graph = "g () => (float y) { a = ConstantOfShape(s) b = Neg(a) y = ReduceSum<keepdims = 0>(b) }"
    save(model_of(graph, s=np.array([1 << 20] * 2)), tmp_path / "in.onnx")
    assert capped("optimize", "in.onnx", "out.onnx").returncode == 0
    assert (tmp_path / "out.onnx").stat().st_size < 1000


@pytest.mark.parametrize(
    ("rows", "cause"), [(10**12, "too many to invent"), (3 * 10**7, "do not fit in memory")]
)
def test_a_huge_input_shape(tmp_path, rows, cause):
    save(repeating(), tmp_path / "in.onnx")
    assert_refused(capped("explain", "in.onnx", "--input-shape", f"{rows},32"), cause)


def test_inputs_that_claim_too_much(tmp_path):
    save(repeating(), tmp_path / "in.onnx")
    with zipfile.ZipFile("big.npz", "w") as archive, archive.open("x.npy", "w") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (1 << 34, 32)}
        np.lib.format.write_array_header_1_0(file, header)
    assert_refused(capped("explain", "in.onnx", "--inputs", "big.npz"), "too little memory")


def test_a_full_disk_while_measuring_loses_nothing(tmp_path):
    save(repeating(), tmp_path / "in.onnx")
    (tmp_path / "out.onnx").write_text("the last result")
    before, options = contents(tmp_path), ["--memory-budget", "min", "--input-shape", "9999,32"]
    run = capped("optimize", "in.onnx", "out.onnx", *options, file_bytes=1 << 16)
    assert_refused(run, "temporary file")
    assert contents(tmp_path) == before


def test_a_read_only_folder_is_named_before_any_work(tmp_path, monkeypatch, capsys):
    save(repeating(), tmp_path / "in.onnx")
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write anywhere
    assert cli.run(["optimize", "in.onnx", "out.onnx"]) == 2
    assert "out.onnx: cannot be written: its folder is read-only" in capsys.readouterr().err


def test_runs_that_share_an_output_leave_one_whole_model(tmp_path):
    for seed in range(4):
        save(repeating(seed), tmp_path / f"{seed}" / "in.onnx", data="weights")
    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(lambda n: capped("optimize", f"{n}/in.onnx", "out.onnx"), range(4)))
    written = [
        repeating(n).graph.initializer[0].raw_data for n in range(4) if not runs[n].returncode
    ]
    assert all("another run is writing it" in run.stderr for run in runs if run.returncode)
    assert onnx.load("out.onnx").graph.initializer[0].raw_data in written
