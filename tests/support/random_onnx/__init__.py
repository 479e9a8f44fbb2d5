"""Seeded random ONNX models with planted repeats."""

import random
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from onnx import ModelProto, helper

from tests.support.random_onnx import recipes
from tests.support.random_onnx.builder import Builder, RejectedError, free_names

OPSETS = (9, 11, 13, 14, 18, 21)
# The sizes n and m, of each of two inputs that claim to have the same ones.
SIZES = [
    ((2, 3), (2, 3)),
    ((5, 2), (5, 2)),
    ((1, 1), (1, 1)),
    ((4, 4), (4, 4)),
    ((0, 3), (0, 3)),
    ((2, 0), (2, 0)),
    ((1, 3), (2, 3)),
    ((3, 2), (3, 1)),
    ((2, 3), (3, 2)),
    ((1, 2), (0, 2)),
]


@dataclass
class Case:
    model: ModelProto
    feeds: dict
    twins: list  # pairs of names of outputs that are planted repeats
    random: bool


def generate(seed):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    b = Builder(rng, OPSETS[seed % len(OPSETS)], range(len(SIZES)))

    def parameter(make):
        return b.define({key: np.asarray(make(key, *SIZES[key])) for key in b.feeds})

    def halves(*shape):  # sums and products of these are exact in any order
        return numbers.integers(-6, 7, shape).astype(np.float32) / 2

    declared = [
        (parameter(lambda key, *_: np.int64((key + 2) % 3)), []),
        (parameter(lambda key, *_: key % 2 == seed // 6 % 2), []),
        (parameter(lambda _, first, __: numbers.integers(-1, 3, first[0])), ["n"]),
        (parameter(lambda _, __, second: halves(*second, 1)), ["n", "m", 1]),
        (parameter(lambda _, first, __: halves(*first, 4)), ["n", "m", 4]),
    ]
    twins = []
    for _ in range(2):
        recipes.grow(b, 5)
        with suppress(RejectedError):
            twins += recipes.repeat(b, b.nodes)

    keys = sorted(b.feeds - b.undefined)
    feeds = {key: {value.name: value.arrays[key] for value, _ in declared} for key in keys}
    read = {name for node in b.nodes for name in free_names([node])}
    read -= {name for pair in twins for name in pair}
    outputs = [value.info() for value in b.values[len(declared) :] if value.name not in read]
    inputs = [value.info(shape) for value, shape in declared]
    model = b.model(helper.make_graph(b.nodes, f"seed{seed}", inputs, outputs))
    return Case(model, feeds, twins, b"RandomUniformLike" in model.SerializeToString())
