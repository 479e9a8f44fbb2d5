"""Small ONNX models and files for the tests of the file layer, the check and the interfaces."""

from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper


def model_of(graph: str, **weights: np.ndarray) -> onnx.ModelProto:
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {graph}')
    model.graph.initializer.extend(numpy_helper.from_array(a, name) for name, a in weights.items())
    return model


def weight(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def repeating(seed: int = 0) -> onnx.ModelProto:
    """Four nodes, of which one MatMul is a repeat."""
    return model_of(
        """g (float[n, 32] x) => (float[n, 32] y) {
            a = MatMul(x, w)
            b = MatMul(x, w)
            c = Mul(a, b)
            y = Add(c, bias)
        }""",
        w=weight(32, 32, seed=seed),
        bias=weight(32),
    )


def save(model: onnx.ModelProto, path: Path, data: str | None = None) -> Path:
    """With `data`, every weight goes to an external file of that name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    onnx.save(copy, path, save_as_external_data=data is not None, location=data, size_threshold=0)
    return path


def contents(folder: Path) -> dict[str, bytes | None]:
    """Everything under a folder, hidden entries too."""
    return {
        str(path.relative_to(folder)): path.read_bytes() if path.is_file() else None
        for path in folder.rglob("*")
    }
