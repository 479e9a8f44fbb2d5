"""Every test model of the ONNX standard that ONNX Runtime runs, after optimizing.

python -m benchmarks.onnx_conformance

Each model is tried as it is, with its sizes made dynamic, and with its inputs made constants.
"""

import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import tensorcse


def cases() -> Iterator[tuple[str, Any, onnx.ModelProto, list[Any], list[Any]]]:
    for case in load_model_tests(kind="node"):
        inputs, outputs = ([_plain(value) for value in side] for side in case.data_sets[0])
        yield "node", case, case.model, inputs, outputs
    for case in load_model_tests(kind="simple"):
        folder = Path(case.model_dir)
        inputs, outputs = (
            [
                numpy_helper.to_array(onnx.load_tensor(f))
                for f in sorted(folder.glob(f"*_0/{side}_*"))
            ]
            for side in ("input", "output")
        )
        yield "simple", case, onnx.load(folder / "model.onnx"), inputs, outputs


def _plain(value: Any) -> Any:
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def variants(model: onnx.ModelProto, feeds: dict[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    yield "as published", model, feeds
    dynamic = onnx.ModelProto.FromString(model.SerializeToString())
    for value in dynamic.graph.input:
        for dim in value.type.tensor_type.shape.dim:
            dim.Clear()
    yield "dynamic sizes", dynamic, feeds
    for label, first in (("constant arguments", 1), ("all constant", 0)):
        fixed = onnx.ModelProto.FromString((dynamic if first else model).SerializeToString())
        names = [n for n in list(feeds)[first:] if isinstance(feeds[n], np.ndarray)]
        fixed.ir_version = max(fixed.ir_version, 4)
        fixed.graph.initializer.extend(numpy_helper.from_array(feeds[n], n) for n in names)
        kept = [value for value in fixed.graph.input if value.name not in names]
        del fixed.graph.input[:]
        fixed.graph.input.extend(kept)
        yield label, fixed, {n: value for n, value in feeds.items() if n not in names}


def with_shape_outputs(model: onnx.ModelProto, outputs: list[Any]) -> list[Any]:
    """Make the model return its results' shapes too, so that a wrong inference shows."""
    shapes = []
    for value, expected in zip(list(model.graph.output), outputs, strict=True):
        if value.type.HasField("tensor_type") and any(not o.domain for o in model.opset_import):
            model.graph.node.add(
                op_type="Shape", input=[value.name], output=[f"{value.name}.shape"]
            )
            model.graph.output.add(name=f"{value.name}.shape")
            shapes.append(np.array(np.shape(expected), np.int64))
    return [*outputs, *shapes]


def failure(model: onnx.ModelProto, feeds: dict[str, Any], expected: list[Any], case: Any) -> str:
    try:
        outputs = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
        Runner.assert_similar_outputs(expected, outputs, case.rtol, case.atol)
    except Exception as error:  # ONNX Runtime's errors share no base class
        return " ".join(str(error).split())[:200] or "differs"
    return ""


def main() -> int:
    warnings.simplefilter("ignore")
    onnxruntime.set_default_logger_severity(4)
    counts: Counter[tuple[str, str, str]] = Counter()
    for kind, case, original, inputs, outputs in cases():
        stored = {tensor.name for tensor in original.graph.initializer}
        names = [value.name for value in original.graph.input if value.name not in stored]
        for label, model, feeds in list(variants(original, dict(zip(names, inputs, strict=False)))):
            expected = outputs if model is original else with_shape_outputs(model, outputs)
            optimized, _ = tensorcse.optimize(model)
            if failure(model, feeds, expected, case):
                outcome = "not run by ONNX Runtime"
            elif message := failure(optimized, feeds, expected, case):
                outcome = "FAILED"
                print(f"{case.name}, {label}: {message}")
            else:
                outcome = "passed"
            counts[kind, label, outcome] += 1
    for key, count in sorted(counts.items()):
        print(count, *key, sep="\t")
    return any(outcome == "FAILED" for *_, outcome in counts)


if __name__ == "__main__":
    sys.exit(main())
