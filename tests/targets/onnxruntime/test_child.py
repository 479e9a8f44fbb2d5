"""Models that crash or hang ONNX Runtime, and the process that it runs in."""

import os
import signal
import subprocess
import sys
import time
import tracemalloc
from contextlib import suppress
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import psutil
import pytest

import tensorcse
from tensorcse import cli
from tensorcse.check.samples import sample_feeds
from tensorcse.errors import CheckError, InputError
from tensorcse.targets.onnxruntime.running import time_limits
from tensorcse.targets.onnxruntime.running.child import Child, CrashError
from tests.support.checks import check, shapes_of
from tests.support.small_models import contents, model_of, repeating, save

ABORTS = "g (float[6] x) => (float[?] y) { y, b, c = Split<num_outputs = 2>(x) }"
COUNTING = """g (float[n] x) => (float y) {
    %s
    go = Constant<value = bool {1}>()
    zero = Constant<value = float {0}>()
    y = Loop(%s, go, zero) <body = b (int64 i, bool c, float v) => (bool more, float w) {
        w = Add(v, step)
        end = Constant<value = float {10}>()
        more = Less(w, end)
    }>
}"""
ENDS = COUNTING % ("step = Constant<value = float {1}>()", '""')
ENDLESS = COUNTING % ("step = Constant<value = float {0}>()", '""')


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setenv(time_limits.VARIABLE, "0.5")


@pytest.mark.parametrize(
    "command", ["optimize --check", "optimize --memory-budget=min", "tune --memory-budget=min"]
)
@pytest.mark.parametrize(
    ("graph", "cause"),
    [(ABORTS, "ONNX Runtime"), (ENDLESS, "within 0.5 s (set TENSORCSE_RUN_SECONDS")],
    ids=["aborts", "endless"],
)
def test_one_line_and_no_files(impatient, capfd, command, graph, cause):
    save(model_of(graph), Path("in.onnx"))
    before, children = contents(Path()), psutil.Process().children()
    assert cli.run([*command.split(), "in.onnx", "out.onnx", "--input-shape=6"]) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert cause in line
    assert (contents(Path()), psutil.Process().children()) == (before, children)


def test_an_endless_loop_in_the_run_that_finds_sizes(impatient):
    graph = (
        ENDLESS.replace("(float y)", "(int64[1, ?] z)", 1)[:-1] + "s = Add(x, y) z = NonZero(s)}"
    )
    with pytest.raises(tensorcse.TensorcseError, match="did not finish"):
        tensorcse.optimize(model_of(graph), memory_budget="min", input_shapes={"x": (6,)})


def test_an_endless_result_fails_the_check(impatient):
    with pytest.raises(CheckError, match=r"the result does not run .* did not finish"):
        check(model_of(ENDS), model_of(ENDLESS))


def test_a_model_that_is_slow_on_large_inputs_is_checked_on_the_others(impatient):
    step = """n = Size(x) few = Constant<value = int64 {100}>()
        small = Less(n, few) step = Cast<to = 1>(small)"""
    assert shapes_of(check(model_of(COUNTING % (step, '""'))), "x") == [(1,), (3,)]


@pytest.mark.parametrize(
    ("trips", "count", "invented", "real"),
    [('""', 0, 60, 300), ("m", 2**63 - 1, 60, 300), ("m", 10**6, 3600, 3600)],
)
def test_only_a_while_loop_gets_a_short_limit(trips, count, invented, real):
    step = "step = Constant<value = float {1}>() "
    for model in (
        model_of(COUNTING % (step, trips), m=np.array(count)),
        model_of(COUNTING % (f"{step} m = Constant<value_int = {count}>()", trips)),
    ):
        feeds = sample_feeds(model, {"x": (2,)})
        assert time_limits.for_original(model, feeds) == invented
        assert time_limits.for_original(model, dict(feeds)) == real


def test_the_limit_of_a_result_follows_the_original():
    assert [time_limits.for_result(seconds) for seconds in (0.01, 50)] == [60, 5000]


@pytest.mark.parametrize("text", ["0", "soon", "nan"])
def test_a_bad_limit(monkeypatch, text):
    monkeypatch.setenv(time_limits.VARIABLE, text)
    with pytest.raises(InputError, match="must be a number of seconds"):
        check(repeating())


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_a_signal_ends_the_child_too(tmp_path, number, status):
    save(model_of(ENDLESS), Path("in.json"))  # a text model is run from a temporary copy
    before = contents(Path())
    with psutil.Popen(
        [sys.executable, "-m", "tensorcse", "optimize", "in.json", "out.onnx", "--check"],
        env=os.environ | {"TMPDIR": str(tmp_path)},
        preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_DFL),
    ) as parent:
        while not (busy := [c for c in parent.children() if c.cpu_times().user > 0.6]):
            assert parent.poll() is None
            time.sleep(0.02)
        parent.send_signal(number)
        assert parent.wait(60) == status
    for _ in range(600):
        if is_running(busy[0]):
            time.sleep(0.1)
    assert not is_running(busy[0])
    assert number == signal.SIGKILL or contents(Path()) == before


def test_a_script_with_no_guard_keeps_its_process_to_itself(tmp_path):
    save(repeating(), Path("in.onnx"))
    Path("sitecustomize.py").write_text("print('welcome', end='', flush=True)")
    Path("script.py").write_text("""import os, sys, tensorcse
before = dict(os.environ)
report = tensorcse.optimize("in.onnx", memory_budget="min", input_shapes={"x": (9, 32)})[1]
print("", bool(report.checked), os.environ == before, "onnxruntime" in sys.modules)""")
    path = os.pathsep.join([str(tmp_path), str(Path(tensorcse.__file__).parents[1])])
    run = subprocess.run(
        [sys.executable, "script.py"], env={"PYTHONPATH": path}, capture_output=True, text=True
    )
    assert (run.stdout, run.stderr) == ("welcome True True False\n", "")


def test_values_cross_whole_and_once_and_a_crash_is_survived():
    values = {
        "half": np.ones(3, ml_dtypes.bfloat16),
        "text": np.array(["\xe9"], object),
        "others": [{1: 0.5}, None, np.ones((2, 0))],
    }
    with Child() as child:
        child.hold(partial(dict, values))
        with pytest.raises(CrashError, match="crashed"):
            child.call(partial(eval, "__import__('os').abort()"), limit=60)
        np.testing.assert_equal(child.call(dict.copy, limit=60), values)
        child.hold(partial(np.ones, size := 32 << 20, np.uint8))
        tracemalloc.start()
        try:
            assert child.call(np.asarray, limit=60).all()
            assert tracemalloc.get_traced_memory()[1] < 1.1 * size
        finally:
            tracemalloc.stop()
