"""ONNX programs over x of [n, 8] in which a wide value has several readers, or is summed."""

import numpy as np

from tensorcse.driver.onnx.program import problem_of
from tensorcse.onnx_files.reading import from_proto
from tensorcse.plan.state import State
from tests.support.small_models import model_of, weight

WIDE = "m = MatMul(x, w) h = Relu(m)"
CASES = {
    "two heads": f"{WIDE} y = MatMul(h, a) z = MatMul(h, b)",
    "a head and a sum": f"{WIDE} y = MatMul(h, a) z = ReduceSum(h, zero)",
    "a gram matrix": f"{WIDE} t = Transpose(h) y = MatMul(t, x) z = MatMul(h, b)",
    "a reader between": f"{WIDE} p = MatMul(h, a) y = Softmax<axis = 0>(p) z = MatMul(h, b)",
}


def heads(program, width=512):
    text = f"g (float[n, 8] x) => (float[?, ?] y, float[?, ?] z) {{ {program} }}"
    weights = {"w": weight(8, width), "a": weight(width, 4), "b": weight(width, 3)}
    return model_of(text, **{k: v / 8 for k, v in weights.items()}, zero=np.int64([0]))


def start_of(model, **feeds):
    """The unplanned state, and its values by name."""
    state = State.initial(problem_of(from_proto(model), feeds)).copy()
    return state, {var.name: var for var in state.place}
