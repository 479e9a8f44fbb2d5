"""`--keep`, against NumPy's own slices of the original's outputs."""

import json

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import tensorcse
from tensorcse import InputError, cli
from tests.support.onnx_runs import ops, parse, run

X = np.random.default_rng(0).standard_normal((2, 7, 64), np.float32)


def decoder(opset=18, logits="float[b, n, 2000] logits"):
    model = parse(
        f"""g (float[b, n, 64] x) => (float[b, n, 64] hidden, {logits}, float[b, n, 2000] scores) {{
            hidden = Tanh(x)  logits = MatMul(hidden, w)  scores = Sigmoid(logits) }}""",
        opset,
    )
    weight = np.random.default_rng(1).standard_normal((64, 2000), np.float32)
    model.graph.initializer.append(numpy_helper.from_array(weight, "w"))
    return model


def names(model):
    return [output.name for output in model.graph.output]


@pytest.mark.parametrize(
    ("text", "index"),
    [
        ("logits", np.s_[:]),
        ("logits[:]", np.s_[:]),
        ("logits[:, -1:]", np.s_[:, -1:]),
        ("logits[:, -1]", np.s_[:, -1]),
        ("logits[0, -1, :10]", np.s_[0, -1, :10]),
        ("logits[..., 3]", np.s_[..., 3]),
        ("logits[1, ..., -5:]", np.s_[1, ..., -5:]),
        ("logits[:, 1:-1:2]", np.s_[:, 1:-1:2]),
        ("logits[:, 5:99]", np.s_[:, 5:99]),
        (" 'logits [ : , \u22121: , ]' ", np.s_[:, -1:]),
    ],
)
@pytest.mark.parametrize("declared", ["float[b, n, 2000] logits", "float[] logits"])
def test_a_slice_is_numpys(text, index, declared):
    model = decoder(logits=declared)
    result, report = tensorcse.optimize(model, keep=text, inputs={"x": X})
    assert names(result) == ["logits"] and report.checked
    want = run(model, x=X)[1][index]
    np.testing.assert_allclose(run(result, x=X)[0], want, atol=1e-4, strict=True)
    assert names(model) == ["hidden", "logits", "scores"]


def test_the_output_is_declared_as_it_now_is():
    result, _ = tensorcse.optimize(decoder(), keep="logits[0, -1:, :10]")
    onnx.checker.check_model(result, full_check=True)
    dims = result.graph.output[0].type.tensor_type.shape.dim
    assert [(dim.dim_param, dim.dim_value) for dim in dims] == [("", 0), ("", 10)]


def test_outputs_keep_their_order_and_their_readers():
    model = decoder()
    result, _ = tensorcse.optimize(model, keep=["scores", "logits[:, -1]", "scores"])
    _, logits, scores = run(model, x=X)
    for got, want in zip(run(result, x=X), (logits[:, -1], scores), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4, strict=True)


def test_what_only_a_dropped_output_needs_goes():
    result, _ = tensorcse.optimize(decoder(), keep="hidden")
    assert ops(result) == ["Tanh"] and not result.graph.initializer


def test_an_old_opset():
    model = decoder(9)
    result, _ = tensorcse.optimize(model, keep="logits[0, -2:]")
    np.testing.assert_array_equal(run(result, x=X)[0], run(model, x=X)[1][0, -2:])


def test_a_name_may_end_in_brackets():
    model = parse('g (float[4] x) => (float[4] "y[0]", float[4] y) { "y[0]" = Neg(x) y = Abs(x) }')
    assert names(tensorcse.optimize(model, keep="y[0]")[0]) == ["y[0]"]
    assert names(tensorcse.optimize(model, keep="y[0][:2]")[0]) == ["y[0]"]


def test_a_branch_still_reads_the_whole():
    model = parse("""g (float[4] x, bool c) => (float[4] y, float[4] z) { y = Neg(x)
        z = If(c) <then_branch = t () => (float[4] a) { a = Abs(y) },
                   else_branch = e () => (float[4] b) { b = Neg(y) }> }""")
    x = np.arange(4, dtype=np.float32)
    result, _ = tensorcse.optimize(model, keep=["y[:1]", "z"])
    assert [each.tolist() for each in run(result, x=x, c=np.array(True))] == [[0], x.tolist()]


@pytest.mark.parametrize(
    ("keep", "cause"),
    [
        ("logit", "no output 'logit'; its outputs are 'hidden', 'logits', 'scores'"),
        ("logit[0]", "no output 'logit'"),
        ("", "no output ''"),
        ("logits[:,", "closing bracket"),
        ("logits[]", "no index or range"),
        ("logits[:, last]", "'last' is no index or range"),
        ("logits[0.5]", "no index or range"),
        ("logits[0, 0, 0, 0]", "4 indices, and the output has 3 axes"),
        ("logits[..., 0, ...]", "at most one"),
        ("logits[:, ::-1]", "must be positive"),
        ("logits[:, :, 2000]", "out of range for axis 2, of size 2000"),
        ("logits[:, 3:3]", "selects nothing along axis 1"),
        ("logits[:, -1:0]", "selects nothing along axis 1"),
        (["logits[0]", "logits[1]"], "another slice of 'logits'"),
        ([], "must name outputs"),
        (3, "must name outputs"),
    ],
)
def test_a_mistake_gets_one_line(keep, cause):
    with pytest.raises(InputError, match=cause) as caught:
        tensorcse.optimize(decoder(), keep=keep)
    assert "\n" not in str(caught.value)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    def call(text):
        status = cli.run([*text.split(), "--keep=logits[:,-1:]", "--json"])
        return status, *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    onnx.save(decoder(), "in.onnx")
    return call


def test_the_logits_are_no_floor_under_a_budget(command):
    sized = "--input-shape=2,2048,64 --memory-budget=4MiB"
    status, out, _ = command(f"optimize in.onnx out.onnx {sized} --save-plan=plan.json")
    assert status == 0 and json.loads(out)["memory"]["original"] > 30 << 20
    assert command("optimize in.onnx again.onnx --plan=plan.json")[0] == 0
    assert onnx.load("again.onnx") == onnx.load("out.onnx")
    assert cli.run(["optimize", "in.onnx", "other.onnx", "--plan=plan.json"]) == 2


def test_explain_says_what_goes(command):
    status, out, _ = command("explain in.onnx --input-shape=2,100,64")
    assert status == 0 and json.loads(out)["removed_rows"][0]["share"] == pytest.approx(0.99)


def test_tune_writes_the_slice(command):
    assert command("tune in.onnx out.onnx --input-shape=2,100,64 --time-limit=1")[0] == 0
    assert run(onnx.load("out.onnx"), x=X)[0].shape == (2, 1, 2000)
