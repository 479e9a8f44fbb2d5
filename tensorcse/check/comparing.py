"""Comparing outputs. Only rounding is forgiven."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tensorcse.ir.constants import Array
from tensorcse.support.text import show_shape

TOLERANCES = {"float16": 2e-3, "float32": 1e-5, "float64": 1e-12}
"""Of the error's norm, relative to the output's. Every other type must match exactly."""

_ELEMENT_SLACK = 100  # one element may be this much further off than the whole
_HUGE = 1e30  # mask values, which would swamp a norm
_BLOCK = 1 << 20


class MismatchError(Exception):
    """Says which output differs, and how."""


def compare(got: Mapping[str, Any], want: Mapping[str, Any]) -> tuple[int, float]:
    """How many values other than NaN were compared, and the largest relative error."""
    if list(got) != list(want):
        raise MismatchError(f"the outputs are {list(got)}, not {list(want)}")
    count, worst = 0, 0.0
    for name in want:
        new, old = dict(_leaves(got[name])), dict(_leaves(want[name]))
        try:
            if new.keys() != old.keys():
                raise MismatchError("has other items")
            for path in old:
                compared, error = _compare_arrays(new[path], old[path])
                count, worst = count + compared, max(worst, error)
        except MismatchError as mismatch:
            raise MismatchError(f"output {name!r} {mismatch}") from None
    return count, worst


def has_nan(outputs: Mapping[str, Any]) -> bool:
    arrays = (array for _, array in _leaves(outputs))
    return any(array.dtype.kind == "f" and np.isnan(array).any() for array in arrays)


def _leaves(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Array]]:
    """The tensors within sequences, maps and optionals."""
    if isinstance(value, list | Mapping):
        for key, item in enumerate(value) if isinstance(value, list) else value.items():
            yield from _leaves(item, (*path, key))
    elif value is not None:
        # The values of a map arrive as Python floats, but were computed in single precision.
        yield path, np.asarray(value, np.float32 if type(value) is float else None)


def _compare_arrays(got: Array, want: Array) -> tuple[int, float]:
    if got.dtype != want.dtype:
        raise MismatchError(f"is {got.dtype}, not {want.dtype}")
    if got.shape != want.shape:
        raise MismatchError(f"has shape {show_shape(got.shape)}, not {show_shape(want.shape)}")
    got, want = got.ravel(), want.ravel()
    tolerance = TOLERANCES.get(want.dtype.name)
    if tolerance is None:
        _require(got == want, got, want)
        return want.size, 0.0

    count, error_squares, squares = 0, 0.0, 0.0
    for start in range(0, want.size, _BLOCK):
        new, old = (array[start : start + _BLOCK].astype(np.float64) for array in (got, want))
        count += int(np.count_nonzero(old == old))
        ordinary = (np.abs(new) < _HUGE) & (np.abs(old) < _HUGE)
        if not ordinary.all():
            _require(ordinary | (new == old) | (np.isnan(new) & np.isnan(old)), new, old)
            new, old = new[ordinary], old[ordinary]
        squares += float(old @ old)
        difference = np.abs(new - old)
        if difference.any():
            error_squares += float(difference @ difference)
            # In a norm, a few large values could hide an error among the small ones.
            sizes = np.abs(old)
            typical = np.median(sizes[sizes > 0]) if sizes.any() else 1.0
            _require(difference <= _ELEMENT_SLACK * tolerance * (sizes + typical), new, old)
    error = math.sqrt(error_squares / (squares or 1))
    if error > tolerance:
        raise MismatchError(f"has a relative error of {error:.1e}, above {tolerance:.0e}")
    return count, error


def _require(same: Array, got: Array, want: Array) -> None:
    if not same.all():
        index = int(same.argmin())
        raise MismatchError(f"has {got.item(index)!r} where the original has {want.item(index)!r}")
