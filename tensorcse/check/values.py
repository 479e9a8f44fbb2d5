"""Invented values that suit the way in which a model reads each input."""

import enum
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.random import Generator

from tensorcse.check.signature import Feeds, Input, Shapes
from tensorcse.check.uses import Uses
from tensorcse.errors import InputError
from tensorcse.ir.constants import Array
from tensorcse.support.text import show_shapes
from tensorcse.targets.onnxruntime.running.time_limits import InventedFeeds

MAX_INVENTED_ELEMENTS = 1 << 31

_MASK = re.compile(r"mask", re.IGNORECASE)
_LENGTHS = re.compile(r"len(gth)?s?($|[^a-z])", re.IGNORECASE)
_MAX_SETTING_ELEMENTS = 4
_SEQUENCE_ITEMS = 2


class Caution(enum.Enum):
    """The range of integers that nothing is known about. Bolder values test more."""

    BOLD = (1, 8)
    BINARY = (0, 2)
    ONES = (1, 2)
    ZEROS = (0, 1)


def invent_values(
    inputs: Sequence[Input], uses: Uses, shapes: Shapes, caution: Caution, seed: int
) -> Feeds:
    rng = np.random.default_rng(seed)
    low, high = caution.value
    # A vector of lengths describes the first input that has a length.
    length = next((shape[1] for shape in shapes.values() if len(shape) > 1), None)

    def invent(spec: Input) -> Array:
        assert spec.dtype is not None
        shape, kind = shapes[spec.name], spec.dtype.kind
        values: Any
        if kind == "O":
            values = rng.choice(["a", "b", "Hello world", "1"], shape)
        elif kind in "iu" and (rows := uses.table_rows(spec.name)):
            values = rng.integers(min(rows, np.iinfo(spec.dtype).max), size=shape)
        elif _MASK.search(spec.name) and len(shape) > 1:
            values = _padding_mask(shape)
        elif kind == "b":
            # A switch alternates from one sample to the next, so that both branches run.
            values = np.full(shape, seed % 2) if math.prod(shape) == 1 else rng.random(shape) < 0.5
        elif kind not in "iu":
            setting = length is not None and len(shape) < 2
            values = _floats(rng, shape, caution, setting)
        elif caution is not Caution.BOLD:
            values = rng.integers(low, high, shape)
        elif length is not None and len(shape) < 2 and _LENGTHS.search(spec.name):
            values = _row_lengths(math.prod(shape), length).reshape(shape)
        elif spec.dtype.itemsize == 1:  # pixels, or quantized values
            values = rng.integers(1, 128, shape)
        else:
            values = rng.integers(low, high, shape)
        return np.asarray(values).astype(spec.dtype)

    if sum(map(math.prod, shapes.values())) > MAX_INVENTED_ELEMENTS:
        raise InputError(
            f"inputs of {show_shapes(shapes)} have more than {MAX_INVENTED_ELEMENTS:,} elements, "
            "too many to invent; pass real ones with --inputs"
        )
    try:
        feeds = InventedFeeds()
        for spec in inputs:
            feeds[spec.name] = (
                [invent(spec) for _ in range(_SEQUENCE_ITEMS)] if spec.sequence else invent(spec)
            )
    except (MemoryError, ValueError) as error:
        raise InputError(f"inputs of {show_shapes(shapes)} do not fit in memory") from error
    return feeds


def _floats(rng: Generator, shape: tuple[int, ...], caution: Caution, setting: bool) -> Any:
    """Positive for a setting such as a speed, and after signed values have led to NaN."""
    if caution is not Caution.BOLD or (setting and math.prod(shape) <= _MAX_SETTING_ELEMENTS):
        return rng.uniform(0.5, 1, shape)
    return rng.standard_normal(shape, np.float32)


def _row_lengths(rows: int, length: int) -> Array:
    """The first row is full, and the others are padded by up to a half."""
    return length - np.arange(rows) * length // (2 * max(rows, 1))


def _padding_mask(shape: tuple[int, ...]) -> Array:
    lengths = _row_lengths(shape[0], shape[-1]).reshape(-1, *[1] * (len(shape) - 1))
    return np.broadcast_to(np.arange(shape[-1]) < lengths, shape).copy()
