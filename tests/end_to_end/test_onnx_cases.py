"""Graphs on which other optimizers have gone wrong."""

import numpy as np
import onnx
import onnxruntime
import pytest

import tensorcse
from tests.support.onnx_cases import CASES


def run(model, feed):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)


def interface(model):
    stored = {tensor.name for tensor in model.graph.initializer if model.ir_version < 4}
    return [value for value in model.graph.input if value.name not in stored], model.graph.output


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    case = CASES[name]()
    optimized, _ = tensorcse.optimize(case.model)
    onnx.checker.check_model(optimized, full_check=True)
    assert interface(optimized) == interface(case.model)
    for feed in case.feeds:
        for got, want in zip(run(optimized, feed), run(case.model, feed), strict=True):
            assert (got.dtype, got.shape) == (want.dtype, want.shape)
            if case.deterministic:
                np.testing.assert_array_equal(got, want)
                if want.dtype.kind == "f":
                    assert (np.signbit(got) == np.signbit(want))[want == 0].all()
    if case.check is not None:
        case.check(optimized)
