"""How time and memory grow with the size of a model: python -m benchmarks.onnx_scale"""

import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from benchmarks.processes import TENSORCSE, Usage, measure
from tensorcse.driver.onnx.program import OnnxProgram
from tensorcse.importers.onnx import import_onnx
from tensorcse.onnx_files.reading import from_proto
from tensorcse.plan.planner import Planner
from tensorcse.plan.policies import find_policy

_WEIGHT_SIDE, _WEIGHTS = 4096, 48  # 3 GiB


def model_of(lines: Iterator[str], shape: str, **weights: np.ndarray) -> onnx.ModelProto:
    graph = f"g (float[{shape}] x0) => (float[{shape}] y) {{ {' '.join(lines)} }}"
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {graph}')
    model.graph.initializer.extend(numpy_helper.from_array(w, name) for name, w in weights.items())
    return model


def chain(nodes: int) -> Iterator[str]:
    """Each link holds one repeat."""
    for i in range(nodes // 3):
        yield f"a{i} = Sin(x{i}) b{i} = Sin(x{i}) x{i + 1} = Add(a{i}, b{i})"
    yield f"y = Neg(x{nodes // 3})"


def wide(nodes: int) -> Iterator[str]:
    """Every branch has a twin."""
    for i in range(nodes // 2):
        yield f"a{i} = LeakyRelu<alpha = {i // 2}.5>(x0) b{i} = Cos(a{i})"
    yield f"y = Sum({', '.join(f'b{i}' for i in range(nodes // 2))})"


def encoder(nodes: int) -> Iterator[str]:
    for i in range(layers := nodes // 15):
        yield """n$ = LayerNormalization(x$, gain) q$ = MatMul(n$, square)
            k$ = MatMul(x$, square) t$ = Transpose<perm = [0, 2, 1]>(k$) s$ = MatMul(q$, t$)
            p$ = Softmax(s$) o$ = MatMul(p$, n$) r$ = Add(o$, x$)
            m$ = LayerNormalization(r$, gain) u$ = MatMul(m$, up) b$ = Mul(u$, u$)
            e$ = Tanh(b$) d$ = MatMul(e$, down) f$ = Add(d$, gain)""".replace("$", str(i))
        yield f"x{i + 1} = Add(f{i}, r{i})"
    yield f"y = Neg(x{layers})"


def optimizing(path: Path) -> Usage:
    usage = measure([TENSORCSE, "optimize", str(path), str(path.with_name("out.onnx"))])
    assert usage.status == 0
    return usage


def many_nodes(lines: Callable[[int], Iterator[str]], nodes: int, folder: Path) -> float:
    onnx.save(model_of(lines(nodes), "n,64"), path := folder / "graph.onnx")
    return optimizing(path).seconds


def large_weights(folder: Path) -> Usage:
    lines = [f"x{i + 1} = MatMul(x{i}, w{i})" for i in range(_WEIGHTS)]
    model = model_of(iter([*lines, f"y = Neg(x{_WEIGHTS})"]), f"n,{_WEIGHT_SIDE}")
    with (folder / "weights.data").open("wb") as file:
        for i in range(_WEIGHTS):
            weight = np.full((_WEIGHT_SIDE, _WEIGHT_SIDE), i, np.float32)
            tensor = model.graph.initializer.add(name=f"w{i}", dims=weight.shape, data_type=1)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            place = {"location": "weights.data", "offset": file.tell(), "length": weight.nbytes}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            weight.tofile(file)
    (path := folder / "large.onnx").write_bytes(model.SerializeToString())
    return optimizing(path)


def planning_seconds(nodes: int) -> float:
    """For a quarter of the unplanned need, measuring aside."""
    shapes = {"gain": (128,), "square": (128, 128), "up": (128, 1024), "down": (1024, 128)}
    weights = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    module = import_onnx(from_proto(model_of(encoder(nodes), "batch,length,128", **weights)))
    program = OnnxProgram(module)
    start = time.perf_counter()
    planner = Planner(program.problem({"x0": (1, 4096, 128)}), find_policy(None))
    budget = planner.unplanned.predicted / 4
    assert planner.within(budget).predicted <= budget
    return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        for lines in (chain, wide):
            small, large = (many_nodes(lines, nodes, Path(name)) for nodes in (15_000, 150_000))
            print(f"{lines.__name__}: {small:.2f} s, ten times the nodes {large / small:.1f}x that")
        usage = large_weights(Path(name))
        print(f"3 GiB of external data: {usage.seconds:.1f} s, {usage.peak_mib:.0f} MiB")
    for nodes in (3_000, 12_000):
        print(f"planning {nodes:,} nodes: {planning_seconds(nodes):.1f} s")


if __name__ == "__main__":
    main()
