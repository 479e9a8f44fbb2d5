"""Seeded graphs of large, cheap tensors, whose order in ONNX Runtime simplifying changes."""

import random

import numpy as np

from tests.support.small_models import model_of

WIDTH = 512


def branches(seed):
    """From x of [batch, length, WIDTH]. Shapes are read as exporters do, and work is repeated."""
    rng = random.Random(seed)
    lines, widths = [], {"x": 1}

    def op(text, width):
        lines.append(f"v{len(lines)} = {text}")
        widths[name := f"v{len(lines) - 1}"] = width
        return name

    def branch(source):
        times = rng.choice([1, 2, 3, 5])
        value = op(f"Concat<axis = 2>({', '.join([source] * times)})", times)
        for _ in range(rng.randint(0, 2)):
            value = op(f"{rng.choice(['Neg', 'Abs', 'Relu', 'Floor'])}({value})", times)
        if rng.random() < 0.5:
            like = rng.choice([name for name, width in widths.items() if width == times])
            value = op(f"Reshape({value}, {op(f'Shape({like})', 0)})", times)
        return value

    current = op("Neg(x)", 1)
    for _ in range(3):
        terms = [branch(rng.choice([current, current, "x"])) for _ in range(rng.randint(2, 3))]
        joined = op(f"Concat<axis = 2>({', '.join(rng.sample(terms, len(terms)))})", -1)
        current = op(f"Add({current}, {op(f'ReduceMax({joined}, last)', 0)})", 1)
    signature = f"(float[batch, length, {WIDTH}] x) => (float[batch, length, 1] y)"
    text = f"g {signature} {{ {' '.join(lines)} y = ReduceMax({current}, last) }}"
    return model_of(text, last=np.int64([2]))
