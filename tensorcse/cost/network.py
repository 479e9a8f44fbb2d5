"""A small perceptron with one output, and the optimizer that trains it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[Any]

_STORED_DECIMALS = 4
_MAX_WEIGHT = 1e4


@dataclass(frozen=True, eq=False)
class Network:
    """`widths` are those of the input and the hidden layers; `weights` is one flat vector."""

    widths: tuple[int, ...]
    weights: Vector

    @staticmethod
    def new(widths: Sequence[int], rng: np.random.Generator) -> Network:
        """Its output starts at zero."""
        shapes = [(rows + 1, columns) for rows, columns in pairwise(widths)]
        hidden = (rng.normal(0, min(0.2, rows**-0.5), rows * columns) for rows, columns in shapes)
        return Network(tuple(widths), np.concatenate([*hidden, np.zeros(widths[-1] + 1)]))

    def with_weights(self, weights: Vector) -> Network:
        return Network(self.widths, weights)

    def layers(self) -> Iterator[Vector]:
        """Views of the weights; the last row of each is its bias."""
        start = 0
        for rows, columns in pairwise((*self.widths, 1)):
            yield self.weights[start : (start := start + (rows + 1) * columns)].reshape(-1, columns)

    def __call__(self, rows: Vector) -> Vector:
        """Rounded, so that a row's output does not depend on which others share its batch."""
        return self.trace(rows)[0].round(6)

    def trace(self, rows: Vector) -> tuple[Vector, Callable[[Vector], Vector]]:
        """The outputs, and a function from their gradient to that of the weights."""
        layers = [layer.astype(rows.dtype, copy=False) for layer in self.layers()]
        inputs = [rows]
        for layer in layers[:-1]:
            inputs.append(np.tanh(inputs[-1] @ layer[:-1] + layer[-1]))

        def backward(gradient: Vector) -> Vector:
            parts: list[Vector] = []
            gradient = gradient.astype(rows.dtype)[:, None]
            for layer, values in zip(layers[::-1], inputs[::-1], strict=True):
                parts[:0] = (values.T @ gradient).ravel(), gradient.sum(axis=0)
                if values is not rows:
                    gradient = gradient @ layer[:-1].T * (1 - values * values)
            return np.concatenate(parts).astype(float)

        return (inputs[-1] @ layers[-1][:-1] + layers[-1][-1])[:, 0], backward

    def rounded(self) -> Network:
        return self.with_weights(self.weights.round(_STORED_DECIMALS))

    def to_data(self) -> dict[str, Any]:
        return {"widths": self.widths, "weights": self.rounded().weights.tolist()}

    @staticmethod
    def from_data(data: dict[str, Any], inputs: int) -> Network:
        widths, weights = tuple(data["widths"]), np.array(data["weights"], float)
        if widths[0] != inputs or not all(type(width) is int and width > 0 for width in widths):
            raise ValueError("the layers do not match the features")
        count = sum((rows + 1) * columns for rows, columns in pairwise((*widths, 1)))
        if weights.shape != (count,) or not (np.abs(weights) < _MAX_WEIGHT).all():
            raise ValueError("weights are missing or out of range")
        return Network(widths, weights)


def descend(
    weights: Vector, gradient: Callable[[Vector], Vector], steps: int, rate: float
) -> Vector:
    """Adam, at a rate that falls to zero."""
    mean, square = np.zeros_like(weights), np.zeros_like(weights)
    for step in range(1, steps + 1):
        slope = gradient(weights)
        mean, square = 0.9 * mean + 0.1 * slope, 0.99 * square + 0.01 * slope * slope
        direction = mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.99**step)) + 1e-9)
        weights = weights - rate * (1 - (step - 1) / steps) * direction
    return weights
