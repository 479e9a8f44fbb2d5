"""The largest size of one dimension that fits a budget."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
from onnx import ModelProto

from tensorcse.errors import InputError
from tensorcse.targets.onnxruntime.running.bench import Feeds

Need = Callable[[int, float], float]
"""The bytes that a size needs, under a plan that is predicted to stay within the given bytes."""

_MOST_GROWTH = 4096
_RESOLUTION, _MOST_GUIDED_RUNS = 1.03, 5


class Dimension:
    """Input axes that grow together: a dynamic size's name or INPUT:AXIS, or a list of those."""

    def __init__(self, text: str, model: ModelProto, feeds: Feeds) -> None:
        self._feeds = feeds
        dynamic = {
            (value.name, axis): dim.dim_param
            for value in model.graph.input
            for axis, dim in enumerate(value.type.tensor_type.shape.dim)
            if value.name in feeds and dim.dim_value <= 0
        }
        known = {name or f"{key[0]}:{key[1]}": None for key, name in dynamic.items()}
        self._axes: set[tuple[str, int]] = set()
        for part in [text] if text in known else map(str.strip, text.split(",")):
            names = {
                name or key for key, name in dynamic.items() if part in (name, f"{key[0]}:{key[1]}")
            }
            if not names or not part:
                there = f"there are {', '.join(map(repr, known))}" if known else "all are fixed"
                raise InputError(f"the inputs have no dynamic size {part!r}; {there}")
            self._axes |= {key for key, name in dynamic.items() if (name or key) in names}
        self.given: int = max(feeds[name].shape[axis] for name, axis in self._axes)
        if not all(feeds[name].shape[axis] for name, axis in self._axes):
            raise InputError(f"the sample is empty along {text!r}, so it cannot be extended")
        # Models that halve a size need a multiple of a power of two, as the sample shows.
        self.step = math.gcd(self.given, 1 << max(self.given.bit_length() - 5, 0))

    def shapes(self, size: int) -> dict[str, tuple[int, ...]]:
        return {
            name: tuple(
                size if (name, axis) in self._axes else n for axis, n in enumerate(value.shape)
            )
            for name, value in self._feeds.items()
        }

    def feeds(self, size: int) -> Feeds:
        """The sample, cut or repeated, so that its values stay valid."""
        feeds = dict(self._feeds)
        for name, axis in self._axes:
            feeds[name] = np.take(feeds[name], range(size), axis, mode="wrap")
        return feeds

    def largest(self, limit: float, predict: Need, run: Need) -> int | None:
        """`run` gives infinity if it fails. Each run corrects the predictions, which are quick."""
        predict = cache(predict)
        fits, fails, aim = 0, self.given * _MOST_GROWTH + self.step, limit
        for _ in range(_MOST_GUIDED_RUNS):
            size = self._bisect(lambda n: predict(n, aim) <= aim, fits, fails)  # noqa: B023 - called at once
            if size is None:
                break
            if (need := run(size, aim)) <= limit:
                fits = size
            else:
                fails = size
            if math.isinf(need):  # the model or the machine has a limit of its own
                return self._bisect(lambda n: run(n, aim) <= limit, fits, fails) or fits or None  # noqa: B023
            aim = limit * predict(size, aim) / max(need, 1)
        return fits or self._bisect(lambda n: run(n, aim) <= limit, 0, fails)

    def _bisect(self, holds: Callable[[int], bool], low: int, high: int) -> int | None:
        """The largest found strictly between the two."""
        found = None
        while (size := self._between(low, high)) is not None:
            if holds(size):
                found = low = size
            else:
                high = size
        return found

    def _between(self, low: int, high: int) -> int | None:
        """The sample's size first, then doubling, then halving the gap."""
        if high - low <= self.step or high <= _RESOLUTION * low:
            return None
        size = self.given if low < self.given < high else min(2 * low or high, (low + high) // 2)
        return max(size // self.step * self.step, low + self.step)
