"""A small model that needs no download: `python -m models.demo PATH` writes it.

It repeats work as exports do. Two heads each call one trunk, whose weights are stored twice,
and every layer reads the batch size and the length anew.
"""

import argparse
from pathlib import Path

import numpy as np
import onnx

_VOCABULARY, _WIDTH, _HEADS, _LAYERS = 1000, 64, 4, 2
_OUTPUTS = {"tags": 9, "spans": 2}

# A $ stands for the prefix that makes a name unique.
_LAYER = """
    $shape = Shape({x})
    $batch = Gather($shape, zero)
    $length = Gather($shape, one)
    $batch_1d = Unsqueeze($batch, first_axis)
    $length_1d = Unsqueeze($length, first_axis)
    $split_shape = Concat<axis = 0>($batch_1d, $length_1d, head_sizes)
    $projected = MatMul({x}, $w_in)
    $split = Reshape($projected, $split_shape)
    $queries = Transpose<perm = [0, 2, 1, 3]>($split)
    $keys = Transpose<perm = [0, 1, 3, 2]>($queries)
    $scores = MatMul($queries, $keys)
    $attention = Softmax($scores)
    $mixed = MatMul($attention, $queries)
    $joined = Transpose<perm = [0, 2, 1, 3]>($mixed)
    $flat = Reshape($joined, $shape)
    $update = MatMul($flat, $w_out)
    $y = Add({x}, $update)
"""


def demo_model() -> onnx.ModelProto:
    weights = {
        "zero": np.array(0, np.int64),
        "one": np.array(1, np.int64),
        "first_axis": np.array([0], np.int64),
        "head_sizes": np.array([_HEADS, _WIDTH // _HEADS], np.int64),
    }
    nodes = []
    for output, classes in _OUTPUTS.items():
        rng = np.random.default_rng(0)  # the same trunk for each head
        matrices = {f"{output}_table": (_VOCABULARY, _WIDTH)}
        x = f"{output}_embedded"
        nodes.append(f"{x} = Gather({output}_table, input_ids)")
        for layer in range(_LAYERS):
            prefix = f"{output}_{layer}_"
            nodes.append(_LAYER.format(x=x).replace("$", prefix))
            matrices |= {f"{prefix}{name}": (_WIDTH, _WIDTH) for name in ("w_in", "w_out")}
            x = f"{prefix}y"
        matrices[f"{output}_head"] = (_WIDTH, classes)
        nodes.append(f"{output} = MatMul({x}, {output}_head)")
        weights |= {
            name: rng.standard_normal(shape, np.float32) / 8 for name, shape in matrices.items()
        }
    outputs = ", ".join(f"float[batch, length, {n}] {name}" for name, n in _OUTPUTS.items())
    model = onnx.parser.parse_model(
        f"""<ir_version: 9, opset_import: ["": 18]>
        demo (int64[batch, length] input_ids) => ({outputs}) {{ {" ".join(nodes)} }}"""
    )
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(array, name) for name, array in weights.items()
    )
    return model


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m models.demo", description=__doc__)
    parser.add_argument("path", type=Path)
    path = parser.parse_args().path
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(demo_model(), path)


if __name__ == "__main__":
    main()
