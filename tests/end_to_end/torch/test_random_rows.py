"""Random models with wasted rows, by every route, at other shapes than were traced."""

import io
import warnings

import numpy as np
import onnx
import pytest
import torch

import tensorcse
from tests.support.onnx_runs import run
from tests.support.random_rows import WIDTH, RandomRows, any_saving_pays  # noqa: F401
from tests.support.seeds import seeds
from tests.support.torch_harness import compiled

pytestmark = pytest.mark.usefixtures("any_saving_pays")
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def significant_strides(tensor):
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


def check_inference(ours, model, *shapes, strides=True):
    for shape in shapes:
        x = torch.randn(*shape, WIDTH)
        with torch.no_grad():
            got, want = ours(x), model(x)
        torch.testing.assert_close(got, want, **CLOSE, msg=lambda text: f"{model}: {text}")
        if strides and "pooled" not in str(model):  # which PyTorch traces with other strides
            assert [*map(significant_strides, got)] == [*map(significant_strides, want)], model


def check_training(ours, model, *shapes):
    for shape in shapes:
        x, results = torch.randn(*shape, WIDTH, requires_grad=True), []
        for function in (ours, model):
            outputs = function(x)
            loss = sum(output.sin().sum() for output in outputs)
            gradients = torch.autograd.grad(loss, [x, *model.parameters()], materialize_grads=True)
            results.append((outputs, gradients))
        torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3, msg=lambda t: f"{model}: {t}")


@seeds(42)
def test_inference(seed):
    model = RandomRows(seed)
    ours, _ = compiled(model, dynamic=seed % 2 == 0)
    check_inference(ours, model, (3, 29), *([(2, 41)] if seed % 2 == 0 else []))


@seeds(42)
def test_training(seed):
    model = RandomRows(seed + 1050)
    ours, _ = compiled(model, dynamic=seed % 4 == 0)
    check_training(ours, model, (3, 29), *([(2, 41)] if seed % 4 == 0 else []))


@seeds(3)
def test_inductor(seed):
    model = RandomRows(seed * 8 + 2101)
    ours, _ = compiled(model, "tensorcse", dynamic=seed % 3 == 0)
    (check_training if seed % 2 else check_inference)(ours, model, (3, 29))


@seeds(6)
@pytest.mark.filterwarnings("ignore:tensorcse.*cannot be met")
def test_under_a_budget(seed):
    model = RandomRows(seed * 4 + 3151)
    ours, _ = compiled(model, options={"memory_budget": "min"})
    if seed % 2:
        check_training(ours, model, (3, 29))
    else:
        check_inference(ours, model, (3, 29), strides=False)


@seeds(21)
def test_exported(seed):
    model = RandomRows(seed + 4200)
    dynamic = ({0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO},) if seed % 2 else None
    program = torch.export.export(model, (torch.randn(3, 29, WIDTH),), dynamic_shapes=dynamic)
    ours = tensorcse.optimize(program)[0].module()
    check_inference(ours, program.module(), (3, 29))
    check_training(ours, program.module(), (3, 29))
    for shape in ((2, 41), (1, 30)) if dynamic else ():
        try:
            program.module()(torch.randn(*shape, WIDTH))
        except AssertionError, RuntimeError:  # a size that tracing has ruled out
            continue
        check_inference(ours, program.module(), shape, strides=False)


def outcome(model, x):
    try:
        return run(model, x=x)
    except Exception:  # ONNX Runtime's errors share no base class
        return None


@seeds(63)
def test_onnx(seed):
    module, file = RandomRows(seed + 5250), io.BytesIO()
    is_dynamic = seed % 4 != 0
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module,
            (torch.randn(3, 29, WIDTH),),
            file,
            input_names=["x"],
            dynamic_axes={"x": {0: "batch", 1: "length"}} if is_dynamic else None,
            opset_version=(14, 17, 20)[seed % 3],
            dynamo=False,
        )
    model = onnx.load_from_string(file.getvalue())
    ours, _ = tensorcse.optimize(model)
    onnx.checker.check_model(ours, full_check=True)
    others = [(2, 41), (1, 1), (2, 2), (1, 4), (0, 5), (2, 0)] if is_dynamic else []
    for shape in [(3, 29), *others]:
        x = np.random.default_rng(seed).standard_normal((*shape, WIDTH), np.float32)
        got, want = outcome(ours, x), outcome(model, x)
        if want is None:  # an index that is out of range is still refused
            assert got is None or 0 in shape or module.end not in ("third", "third last"), module
            continue
        assert got is not None, (module, shape)
        for a, b in zip(got, want, strict=True):
            np.testing.assert_allclose(a, b, **CLOSE, strict=True, err_msg=f"{module} {shape}")
