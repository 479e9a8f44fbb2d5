"""The facts about ONNX Runtime's memory that tensorcse relies on, against the real runtime."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

from tensorcse.importers.onnx import import_onnx
from tensorcse.ir.program import Function
from tensorcse.ir.sample import Sample
from tensorcse.onnx_files import reading, writing
from tensorcse.passes.simplify import simplify
from tensorcse.plan.runtime import Holding, Planned
from tensorcse.targets.onnxruntime.export import export_onnx
from tensorcse.targets.onnxruntime.memory import OnnxRuntimeModel
from tensorcse.targets.onnxruntime.memory.arena import Arena, Block, pattern_bytes
from tensorcse.targets.onnxruntime.memory.shapes import IN_PLACE_ON_CPU
from tensorcse.targets.onnxruntime.rewrites import OnnxRewrites
from tensorcse.targets.onnxruntime.running import measuring

MIB = 1 << 20
ROWS = np.ones((8, 64, 512), "float32")  # one MiB
IMAGES = np.ones((1, 16, 128, 128), "float32")  # one MiB
WEIGHTS = {"row": (512,), "matrix": (512, 512), "filters": (64, 64, 3), "kernel": (16, 16, 3, 3)}

needs_linux = pytest.mark.skipif(not measuring.can_measure(), reason="reads /proc")


class Model(OnnxRuntimeModel):
    def lower(self, planned):
        return planned.function


def parse(text):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> {text}')
    for name, shape in WEIGHTS.items():
        if name in text:
            values = np.random.default_rng(0).random(shape, "float32")
            model.graph.initializer.append(numpy_helper.from_array(values, name))
    return model


def between_sines(lines, notes="", x="float[n, 64, 512]"):
    """`lines` compute v from u, so that neither is an input or an output."""
    constants = "float two = {2.0}, float half = {0.5}, float one = {1.0}, float root = {1.4142135}"
    return parse(
        f"""g ({x} x) => (float y) <{constants}{notes}> {{
            u = Sin(x)
            {lines}
            w = Cos(v)
            y = ReduceSum<keepdims = 0>(w)
        }}"""
    )


def simplified(model):
    module = import_onnx(reading.from_proto(model))
    simplify(module, OnnxRewrites(module))
    return module


def exported(module, **options):
    return writing.to_proto(export_onnx(module, **options))


def sample_of(module, x):
    pairs = zip(module.main.params[0].type.shape, x.shape, strict=True)
    return Sample({size.factor: n for size, n in pairs if not isinstance(size, int)})


@pytest.fixture
def kernels(tmp_path):
    """The profiler's record of each kernel of one run, in order."""

    def run(model, x=ROWS):
        options = onnxruntime.SessionOptions()
        options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
        options.log_severity_level, options.intra_op_num_threads = 3, 2
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        session.run(None, {"x": x})
        events = json.loads(Path(session.end_profiling()).read_text())
        return [event["args"] for event in events if event["name"].endswith("_kernel_time")]

    return run


def operators(records):
    return [record["op_name"] for record in records]


def mib(record, key="mem_requested_in_use_delta"):
    if key not in record:
        pytest.skip("this ONNX Runtime's profiler does not record memory")
    return int(record[key]) / MIB


BRANCHES = """g (float[n, 64, 512] x) => (float[n, 64, 512] y) {
    a = Sin(x)
    b = Cos(x)
    c = Exp(b)
    d = Neg(x)
    y = Sum(a, c, d)
}"""


def test_the_runtime_walks_back_to_the_highest_numbered_input_first(kernels):
    module = simplified(parse(BRANCHES))
    predicted = [binding.op for binding in Model(module, "cpu").order(module.main)]
    assert operators(kernels(exported(module))) == predicted == ["Neg", "Cos", "Exp", "Sin", "Sum"]


def test_a_wanted_order_can_be_written_into_the_file(kernels):
    model = exported(simplified(parse(BRANCHES)), as_run_order=True)
    onnx.checker.check_model(model, full_check=True)
    assert operators(kernels(model)) == ["Sin", "Cos", "Exp", "Neg", "Sum"]


def test_a_fused_node_is_numbered_last(kernels):
    module = simplified(between_sines("s = Sigmoid(u) a = Mul(u, s) b = Exp(u) v = Sub(a, b)"))
    order = [binding.op for binding in Model(module, "cpu").order(module.main)]
    assert order[1:4] == ["Sigmoid", "Mul", "Exp"]
    assert operators(kernels(exported(module)))[1:3] == ["QuickGelu", "Exp"]


@pytest.mark.parametrize("op", sorted(IN_PLACE_ON_CPU - {"Cast", "ScatterElements", "ScatterND"}))
def test_these_kernels_work_in_place(kernels, op):
    assert mib(kernels(between_sines(f"v = {op}(u)"))[1]) == 0


@pytest.mark.parametrize("call", ["Add(u, two)", "Mul(u, two)", "Exp(u)", "Gelu(u)"])
def test_these_kernels_do_not(kernels, call):
    assert mib(kernels(between_sines(f"v = {call}"))[1]) == 1


def test_working_in_place_takes_equal_names(kernels):
    notes = ", float[p, 64, 512] u, float[q, 64, 512] v"
    model = between_sines("v = Softmax(u)", notes)
    assert mib(kernels(model)[1]) == 1
    assert mib(kernels(exported(simplified(model)))[1]) == 0


def test_equal_names_hold_a_buffer_idle_and_our_annotations_do_not(kernels):
    model = between_sines("a = Exp(u) b = Concat<axis = 2>(a, a) v = Neg(b)")
    model.graph.node[-2].input[0] = "again"
    split = onnx.helper.make_node("Split", ["v"], ["again", "rest"], axis=2, num_outputs=2)
    model.graph.node.insert(4, split)

    def held_at_neg(model):
        records = kernels(model)
        first, neg = records[0], records[operators(records).index("Neg")]
        return round(
            mib(neg, "mem_bytes_requested_in_use") - mib(first, "mem_bytes_requested_in_use")
        )

    assert held_at_neg(model) > held_at_neg(exported(simplified(model)))


RESIDUAL = """flat = Flatten<axis = 2>(u)
    target = Shape(u)
    e = Exp(flat)
    back = Reshape(e, target)
    sum = Add(back, u)
    v = LayerNormalization(sum, row, row)"""


@pytest.mark.parametrize("names", ["n", "other"])
def test_a_residual_norm_is_fused_exactly_where_it_was(kernels, names):
    model = between_sines(RESIDUAL, f", float[{names}, 64, 512] back")
    ours = exported(simplified(model))
    for version in (model, ours):
        assert ("SkipLayerNormalization" in operators(kernels(version))) == (names == "n")
    assert exported(simplified(ours)) == ours


GELU = "d = Div(b, root) e = Erf(d) p = Add(e, one) m = Mul(b, p) v = Mul(m, half)"
UNFUSED_GELU = "d = Div(u, root) e = Erf(d) p = Add(e, one) h = Mul(half, p) v = Mul(u, h)"
NORM = """mean = ReduceMean(u, last) c = Sub(u, mean) s = Pow(c, two) var = ReduceMean(s, last)
    e = Add(var, half) r = Sqrt(e) d = Div(c, r) m = Mul(d, row) v = Add(m, row)"""
CASES = {
    "biased gelu": f"b = Add(u, row) {GELU}",
    "gelu that is halved first": UNFUSED_GELU,
    "negated condition": "c = Less(u, half) n = Not(c) e = Exp(u) v = Where(n, u, e)",
    "layer norm": f"last = Constant<value_ints = [-1]>() {NORM}",
    "swish": "s = Sigmoid(u) v = Mul(u, s)",
    "scaled product": "p = MatMul(u, matrix) v = Div(p, two)",
    "transposed product": "t = Transpose<perm = [0, 2, 1]>(u) v = MatMul(t, u)",
    "inner softmax": "v = Softmax<axis = 1>(u)",
    "where": "c = Less(u, half) e = Exp(u) v = Where(c, u, e)",
    "transposed convolution": "v = ConvTranspose<pads = [1, 1]>(u, filters)",
    "activated convolution": "c = Conv<pads = [1, 1]>(u, filters) v = Relu(c)",
    "view": "v = Flatten(u)",
}


@pytest.mark.parametrize("case", CASES)
def test_fusions_and_views_leave_the_predicted_kernels(kernels, case):
    module = simplified(between_sines(CASES[case]))
    usages = Model(module, "cpu").usages(module.main, sample_of(module, ROWS))
    ran = [op for op in operators(kernels(exported(module))) if op != "Flatten"]
    assert sum(usage.holding is Holding.OWN for usage in usages.values()) == len(ran)


def test_constant_work_is_done_when_loading(kernels):
    module = import_onnx(reading.from_proto(model := between_sines("e = Exp(row) v = Sub(u, e)")))
    usages = Model(module, "cpu").usages(module.main, Sample({}))
    assert [b.op for b, usage in usages.items() if usage.holding is Holding.RESIDENT] == ["Exp"]
    assert "Exp" not in operators(kernels(model))


def predicted_and_measured(model, x, folder):
    module = simplified(model)
    runtime, sample = Model(module, "cpu"), sample_of(module, x)
    ordered = Function(module.main.params, runtime.order(module.main), module.main.results)
    predicted = runtime.working_memory(Planned(ordered, runtime.usages(ordered, sample)), sample)
    onnx.save(exported(module), path := folder / "model.onnx")
    return predicted, measuring.working_memory(path, {"x": x}).working


@needs_linux
@pytest.mark.parametrize("case", ["biased gelu", "inner softmax", "where"])
def test_workspace_arena_and_pattern_add_up_to_the_measurement(tmp_path, case):
    x = np.tile(ROWS, (19, 1, 1))
    predicted, measured = predicted_and_measured(between_sines(CASES[case]), x, tmp_path)
    assert predicted == pytest.approx(measured, rel=0.05)


@needs_linux
def test_convolutions_copy_to_and_from_channel_blocks(tmp_path, kernels):
    model = between_sines("v = Conv<pads = [1, 1, 1, 1]>(u, kernel)", x="float[n, 16, 128, 128]")
    if "ReorderInput" not in operators(kernels(model, IMAGES)):
        pytest.skip("this processor has no blocked kernels")
    predicted, measured = predicted_and_measured(model, np.tile(IMAGES, (19, 1, 1, 1)), tmp_path)
    assert predicted == pytest.approx(measured, rel=0.15)


@pytest.mark.parametrize("case", CASES)
def test_one_trace_predicts_other_shapes_as_tracing_them_does(case):
    module = simplified(between_sines(CASES[case]))
    runtime = Model(module, "cpu")
    for rows in (3, 40, 300):
        sample = sample_of(module, np.empty((rows, 64, 512), bool))
        replayed = runtime.allocations(module.main, None).working_memory(sample)
        assert replayed == runtime.unplanned_memory(module.main, sample)


def test_the_arena_grows_as_predicted(kernels):
    lines = "a = Concat<axis = 0>(u, u, u) b = Concat<axis = 0>(a, a, u) v = Concat<axis = 1>(b, b)"
    records = kernels(between_sines(lines))[:4]
    u, a, b, v = (Block(n * MIB) for n in (1, 3, 7, 14))
    arena = Arena()
    arena.run([u, a, b, u, a, v])
    assert arena.reserved == MIB * sum(mib(record, "mem_arena_held_delta") for record in records)


def test_the_pattern_fills_the_tightest_gap():
    small, wall, large, end, late = (Block(n * 64, True) for n in (2, 1, 4, 1, 2))
    assert pattern_bytes([small, wall, large, end, small, large, late, Block(256, True)]) == 512


def test_a_device_counts_whole_regions():
    module = simplified(between_sines("v = Exp(u)"))
    sample = sample_of(module, np.empty((24, 64, 512)))
    on_cpu, on_cuda = (
        Model(module, d).unplanned_memory(module.main, sample) for d in ("cpu", "cuda")
    )
    assert on_cuda % MIB == 0 and on_cuda > on_cpu


def test_a_constant_lives_in_the_one_graph_that_reads_it():
    model = parse(
        """g (bool c, float[n, 512] x) => (float[n, 512] y) <float own = {3}, float both = {5}> {
            y = If(c) <
                then_branch = a () => (float[n, 512] t) { p = Mul(x, own) t = Pow(p, both) },
                else_branch = b () => (float[n, 512] e) { q = Mul(x, row) e = Add(q, both) }
            >
        }"""
    )
    ours = exported(simplified(model))
    graphs = [ours.graph, *(attribute.g for attribute in ours.graph.node[0].attribute)]
    assert [{t.name for t in g.initializer} for g in graphs] == [{"both", "row"}, {"own"}, set()]
    assert exported(simplified(ours)) == ours


@needs_linux
class TestMeasuring:
    @pytest.fixture
    def path(self, tmp_path):
        onnx.save(between_sines("v = MatMul(u, matrix)"), tmp_path / "model.onnx")
        return tmp_path / "model.onnx"

    def test_what_is_loaded_beyond_the_baseline_counts(self, path):
        baseline = measuring.loaded_memory(path)
        assert measuring.working_memory(path, {"x": ROWS}).beyond(baseline) < 12 * MIB
        assert measuring.working_memory(path, {"x": ROWS}).beyond(baseline - 50 * MIB) > 50 * MIB

    def test_wrong_inputs_are_rejected(self, path):
        with pytest.raises(measuring.ModelRejectedError, match="rank"):
            measuring.working_memory(path, {"x": ROWS[0]})

    def test_a_killed_child_is_out_of_memory(self, path, tmp_path, monkeypatch):
        (tmp_path / "onnxruntime.py").write_text("import os; os.kill(os.getpid(), 9)")
        monkeypatch.syspath_prepend(tmp_path)
        with pytest.raises(measuring.OutOfMemoryError):
            measuring.working_memory(path, {"x": ROWS})
