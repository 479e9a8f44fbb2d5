"""Random graphs against ONNX Runtime. TENSORCSE_SEEDS=start:stop runs other seeds."""

import os
from contextlib import suppress

import pytest
from onnx import ValueInfoProto

from tensorcse.dialects import dialect_by_name
from tensorcse.importers.onnx import import_onnx
from tensorcse.ir.parser import parse
from tensorcse.ir.printer import to_text
from tensorcse.ir.verify import verify
from tensorcse.onnx_files.model import OnnxModel
from tensorcse.passes.simplify import simplify
from tensorcse.targets.onnxruntime.export import export_onnx
from tensorcse.targets.onnxruntime.rewrites import OnnxRewrites
from tests.support import integers
from tests.support.onnx_outputs import check_outputs
from tests.support.random_onnx import generate
from tests.support.random_onnx.builder import run_all, session

SEEDS = range(*map(int, os.environ.get("TENSORCSE_SEEDS", "0:240").split(":")))


def optimized(model):
    copy = type(model).FromString(model.SerializeToString())
    module = import_onnx(OnnxModel(copy))
    verify(module)
    simplify(module, OnnxRewrites(module), after_pass=verify)
    return module


def check_types(module, feeds):
    """Run the module with every value as an output. This renames its variables."""
    main = module.main
    made = [var for binding in main.bindings for var in binding.defines()]
    for index, var in enumerate(made):
        var.name = f"probe{index}"
    probe = export_onnx(module).proto
    names = dict(zip(main.results, (output.name for output in probe.graph.output), strict=True))
    del probe.graph.value_info[:], probe.graph.output[:]
    probe.graph.output.extend(ValueInfoProto(name=names.get(var, var.name)) for var in made)
    runner = made and session(probe)
    for feed in feeds if made else ():
        arrays, symbols = [*feed.values(), *runner.run(None, feed)], {}
        for var, array in zip([*main.params, *made], arrays, strict=True):
            assert var.type.dtype in (None, array.dtype.name), var
            check_sizes(var.type.shape, array.shape, symbols)
            check_sizes(var.type.contents, array.ravel().tolist(), symbols)


def check_sizes(claimed, actual, symbols):
    """A symbol takes its value where it first stands alone, and must keep it."""
    for size, number in zip(claimed, actual, strict=True) if claimed is not None else ():
        if not isinstance(size, int):
            assert size.low <= number <= size.high, size
            symbols.setdefault(size.factor, number)
        with suppress(KeyError):
            assert integers.evaluate(size, symbols) == number, size


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph(seed):
    case = generate(seed)
    expected = run_all(case.model, case.feeds)
    if not expected:
        pytest.skip("ONNX Runtime refuses the original")
    module = optimized(case.model)
    text, program = to_text(module), to_text(module, names=False, types=False)
    assert to_text(parse(text, dialect_by_name)) == text

    results = dict(zip((o.name for o in case.model.graph.output), module.main.results, strict=True))
    for first, second in case.twins:
        assert results[first] is results[second] or case.random, (first, second)

    model = export_onnx(module).proto
    check_outputs(case, model, expected)
    assert to_text(optimized(model), names=False, types=False) == program
    check_types(module, [case.feeds[key] for key in expected])
