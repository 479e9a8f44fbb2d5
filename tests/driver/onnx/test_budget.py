"""Memory budgets as users meet them, measured in the real ONNX Runtime."""

import json

import numpy as np
import onnx
import pytest

import tensorcse
from tensorcse import cli
from tensorcse.check.checker import Checker
from tensorcse.driver.onnx import job
from tensorcse.plan.budget import Budget
from tensorcse.targets.onnxruntime.running import measuring
from tests.support.attention import MIB, SHAPES, attention, feeds
from tests.support.onnx_runs import ops, run
from tests.support.small_models import contents, model_of, save, weight


def optimize(*arguments):
    return cli.run(["optimize", *map(str, arguments)])


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planned")
    source = save(attention(), folder / "in.onnx")
    arguments = ["--memory-budget", "30%", "--save-plan", folder / "plan.json", *SHAPES]
    assert optimize(source, folder / "out.onnx", *arguments) == 0
    return folder


def test_the_budget_is_met_when_measured_again(planned):
    before = measuring.working_memory(planned / "in.onnx", feeds(1, 2048))
    after = measuring.working_memory(planned / "out.onnx", feeds(1, 2048))
    assert after.beyond(before.loaded) <= 0.3 * before.working


def test_the_file_that_is_written_is_one_that_was_measured(tmp_path, monkeypatch):
    measure, measured = measuring.working_memory, []

    def keep_file(path, *args, **options):
        measured.append(path.read_bytes())
        return measure(path, *args, **options)

    monkeypatch.setattr(measuring, "working_memory", keep_file)
    source = save(attention(), tmp_path / "in.onnx")
    assert optimize(source, tmp_path / "out.onnx", "--memory-budget", "30%", *SHAPES) == 0
    assert (tmp_path / "out.onnx").read_bytes() in measured[1:]


@pytest.mark.parametrize("sizes", [(1, 2048), (1, 1), (3, 1031), (2, 700, 1), (1, 700, 3), (1, 0)])
def test_results_at_other_shapes_and_where_assumptions_fail(planned, sizes):
    (got,) = run(onnx.load(planned / "out.onnx"), **feeds(*sizes))
    np.testing.assert_allclose(got, run(attention(), **feeds(*sizes))[0], 1e-5, 1e-5, strict=True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_saved_plan_gives_the_same_file(planned, tmp_path, encoding):
    plan = tmp_path / "plan.json"
    plan.write_text((planned / "plan.json").read_text(), encoding, newline="\r\n")
    assert optimize(planned / "in.onnx", tmp_path / "again.onnx", "--plan", plan) == 0
    assert (tmp_path / "again.onnx").read_bytes() == (planned / "out.onnx").read_bytes()


def test_a_plan_of_format_version_1_opens(tmp_path):
    chunk = {"move": "chunk", "members": ["scores", "masked", "weights", "mixed"], "axis": 1}
    plan = {
        "format": "tensorcse plan",
        "version": 1,
        "model": "1f052cdd7d3116eb3ecd89bfe6b3353ca79a5dc41cda31e34db84ce60a7db08b",
        "for_budget": True,
        "input_shapes": {"x": [1, 64, 32], "mask": [1, 1, 64]},
        "moves": [{**chunk, "piece": 16}, {"move": "reserve", "nbytes": 1048577}],
    }
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    result, report = tensorcse.optimize(attention(), plan=tmp_path / "plan.json", check=True)
    assert report.memory.regions == 1
    assert ops(result).count("Loop") == 2  # the reservation, and the one around the run


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model": "0"}, "made for another model"),
        ({"version": 3}, "version 3"),
        ({"moves": [{"move": "chunk"}]}, "damaged"),
        ({"moves": [{"move": "chunk", "members": ["y"], "axis": 9, "piece": 1}]}, "does not fit"),
        ({"moves": [{"move": "chunk", "members": ["y"], "axis": 1, "piece": 0}]}, "does not fit"),
        ({"moves": [{"move": "schedule", "order": ["y", "q"]}]}, "does not fit"),
        ({"input_shapes": {}}, "does not fit"),
    ],
)
def test_bad_plans_are_refused(planned, tmp_path, capsys, change, cause):
    plan = tmp_path / "plan.json"
    plan.write_text(json.dumps(json.loads((planned / "plan.json").read_text()) | change))
    assert optimize(planned / "in.onnx", tmp_path / "out.onnx", "--plan", plan) == 2
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "out.onnx").exists()


def test_optimizing_again_keeps_the_plan(planned):
    result, report = tensorcse.optimize(planned / "out.onnx")
    assert result == onnx.load(planned / "out.onnx")
    assert "already carries a memory plan" in str(report)


def test_a_budget_out_of_reach_writes_nothing(tmp_path, capsys):
    model = model_of(
        "g (float[2048, 1] a, float[2048] b) => (float[2048, 2048] big) { big = Add(a, b) }"
    )
    source = save(model, tmp_path / "in.onnx")
    before = contents(tmp_path)
    arguments = ["--memory-budget", "1MiB", "--save-plan", tmp_path / "plan.json"]
    assert optimize(source, tmp_path / "out.onnx", *arguments) == 3
    message = capsys.readouterr().err
    assert "the least is" in message
    assert "'big' [2048,2048] of 16.0 MiB" in message
    assert contents(tmp_path) == before


def test_a_plan_that_fails_the_check_gives_way_to_another(monkeypatch):
    check, checked = Checker.run, []

    def fail_once(checker, model, staged):
        checked.append(model.proto)
        if len(checked) == 1:
            raise tensorcse.CheckError("rounded")
        return check(checker, model, staged)

    monkeypatch.setattr(Checker, "run", fail_once)
    _, report = tensorcse.optimize(attention(), memory_budget="60%", inputs=feeds(1, 2048))
    first, second = checked
    assert first != second
    assert report.memory.optimized <= report.memory.budget


def test_dynamic_sizes_need_a_sample():
    with pytest.raises(tensorcse.InputError, match="'x', 'mask' are dynamic"):
        tensorcse.optimize(attention(), memory_budget="50%")


def test_an_original_that_does_not_fit(monkeypatch):
    monkeypatch.setattr("tensorcse.targets.onnxruntime.running.bench.machine_bytes", lambda: MIB)
    _, report = tensorcse.optimize(attention(), memory_budget="50%", inputs=feeds(1, 2048))
    assert (report.memory.original_measured, report.memory.optimized_measured) == (False, True)
    assert report.memory.optimized <= 0.5 * report.memory.original
    assert report.checked
    assert all(run.input_shapes["x"][0] == 1 for run in report.checked)
    assert "a percentage refers to that" in str(report)


def test_without_the_runtime_figures_are_labelled_predicted(monkeypatch):
    monkeypatch.setattr(job, "can_measure", lambda: False)
    _, report = tensorcse.optimize(
        attention(), memory_budget="min", input_shapes={"x": (1, 2048, 32), "mask": (1, 1, 2048)}
    )
    assert "(measured)" not in str(report)
    assert report.memory.optimized < 0.2 * report.memory.original


def far_apart(size):
    """Three large values are each needed at the start and again at the end."""
    lines = ["s0 = ReduceMax<keepdims = 0>(x)"]
    for step in range(1, 7):
        lines += [
            f"e{step} = Mul(x, s{step - 1}) f{step} = Shape(e{step})",
            f"g{step} = Concat<axis = 0>(f{step}, f{step})",
            f"v{step} = {['Sin', 'Cos', 'Tanh'][step % 3]}(x)",
            f"big{step} = Expand(v{step}, g{step})",
            f"p{step} = CumSum(big{step}, zero) q{step} = ReduceMax(p{step}, axes)",
            f"r{step} = Add(q{step}, e{step}) t{step} = ReduceMean<keepdims = 0>(r{step})",
            f"s{step} = Tanh(t{step})",
        ]
    text = f"g (float[{size}] x) => (float s6) {{ {' '.join(lines)} }}"
    return model_of(text, zero=np.int64(0), axes=np.int64([0]))


def test_sharing_without_a_budget_does_no_harm(tmp_path):
    model, x = far_apart("n"), {"x": weight(3000) / 100}
    result, _ = tensorcse.optimize(model, inputs=x)
    before = measuring.working_memory(save(model, tmp_path / "in.onnx"), x)
    after = measuring.working_memory(save(result, tmp_path / "out.onnx"), x)
    assert after.beyond(before.loaded) <= before.working + 32 * MIB
    assert tensorcse.optimize(result)[0] == result


@pytest.mark.parametrize(
    ("text", "budget"),
    [
        ("512MiB", Budget(512 * MIB)),
        (" 1.5 gb ", Budget(1_500_000_000)),
        ("2KIB", Budget(2048)),
        ("100 bytes", Budget(100)),
        (4096, Budget(4096)),
        ("25 %", Budget(fraction=0.25)),
        ("MIN", Budget()),
    ],
)
def test_budgets_as_users_write_them(text, budget):
    assert Budget.parse(text) == budget


@pytest.mark.parametrize(
    "text", ["512", "0.25", "512M", "1,5GB", "-1MB", "0%", "", "nan%", 0.25, True]
)
def test_ambiguous_budgets_are_refused(text):
    with pytest.raises(tensorcse.InputError, match="budget"):
        Budget.parse(text)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("Мои модели/модель 1.ONNX", None),
        ("模型 (copy)/in.onnx", "one"),
        ("a [b] #1/it's.onnx", "many"),
        ("text/in.JSON", None),
        ("text/in.txtpb", "one"),
    ],
)
def test_ordinary_files_give_the_result_of_a_clean_one(planned, tmp_path, name, data):
    (source := tmp_path / name).parent.mkdir()
    layout = {"all_tensors_to_one_file": data == "one", "location": "веса модели.bin"}
    kind = onnx.serialization.registry.get_format_from_file_extension(source.suffix.lower())
    onnx.save(attention(), source, kind, save_as_external_data=bool(data), **layout)
    plan, result = source.with_name("план.json"), source.with_name("結果 2.Onnx")
    plan.write_text((planned / "plan.json").read_text(), "utf-16", newline="\r\n")
    assert optimize(source, result, "--plan", plan, "--check") == 0
    got, want = onnx.load(result), onnx.load(planned / "out.onnx")
    assert got.graph.node == want.graph.node
    np.testing.assert_array_equal(run(got, **feeds(1, 300))[0], run(want, **feeds(1, 300))[0])
    assert optimize(source, result, "--memory-budget", "30 %", *SHAPES) == 0
