"""Canonical forms of data movement, shared by all dialects.

A rule gets a form and the form that produced its source, if any, and returns a simpler form
with exactly the same value.
"""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from tensorcse.ir import sizes
from tensorcse.ir.constants import NUMPY_DTYPES
from tensorcse.ir.forms import Cast, Concat, Expand, Form, Identity, Reshape, Slice, Transpose
from tensorcse.ir.program import Atom
from tensorcse.ir.sizes import Size

FormOf = Callable[[Atom], Form | None]
Rule = Callable[[Any, FormOf], Form | None]


def same_shape(form: Reshape | Expand, _: FormOf) -> Form | None:
    return Identity(form.source) if form.source.type.shape == form.shape else None


def reshape_of_reshape(form: Reshape, form_of: FormOf) -> Form | None:
    inner = form_of(form.source)
    return Reshape(inner.source, form.shape) if isinstance(inner, Reshape) else None


def expand_of_expand(form: Expand, form_of: FormOf) -> Form | None:
    inner = form_of(form.source)
    return Expand(inner.source, form.shape) if isinstance(inner, Expand) else None


def identity_permutation(form: Transpose, _: FormOf) -> Form | None:
    return Identity(form.source) if list(form.permutation) == sorted(form.permutation) else None


def transpose_of_transpose(form: Transpose, form_of: FormOf) -> Form | None:
    inner = form_of(form.source)
    if not isinstance(inner, Transpose):
        return None
    return Transpose(inner.source, tuple(inner.permutation[axis] for axis in form.permutation))


def only_unit_axes_move(form: Transpose, _: FormOf) -> Form | None:
    shape = form.source.type.shape or ()
    long_axes = [axis for axis in form.permutation if shape[axis] != 1]
    moved = tuple(shape[axis] for axis in form.permutation)
    return Reshape(form.source, moved) if long_axes == sorted(long_axes) else None


def same_dtype(form: Cast, _: FormOf) -> Form | None:
    return Identity(form.source) if form.source.type.dtype == form.dtype else None


def cast_of_lossless_cast(form: Cast, form_of: FormOf) -> Form | None:
    inner = form_of(form.source)
    if not isinstance(inner, Cast):
        return None
    first, middle, last = inner.source.type.dtype, inner.dtype, form.dtype
    # Out of its range, a float converts differently from the integer that it holds.
    same_conversion = _is_float(first) == _is_float(middle) or _holds(last, first)
    # Runtimes narrow float64 to a half through float32, and so round twice.
    rounds_once = middle != "float64" or _holds(last, first) or last == "float32"
    if _holds(middle, first) and same_conversion and rounds_once and last in _PLAIN:
        return Cast(inner.source, last)
    return None


def whole_slice(form: Slice, _: FormOf) -> Form | None:
    whole = form.start == 0 and form.stop == _extent(form.source, form.axis)
    return Identity(form.source) if whole else None


def slice_of_slice(form: Slice, form_of: FormOf) -> Form | None:
    inner = form_of(form.source)
    if not isinstance(inner, Slice) or inner.axis != form.axis:
        return None
    return Slice(inner.source, form.axis, inner.start + form.start, inner.start + form.stop)


def slice_of_concat(form: Slice, form_of: FormOf) -> Form | None:
    inner = form_of(form.source)
    if not isinstance(inner, Concat) or inner.axis != form.axis:
        return None
    ends = accumulate((_extent(part, form.axis) for part in inner.sources), initial=0)
    for part, (start, stop) in zip(inner.sources, pairwise(ends), strict=True):
        if sizes.at_most(start, form.start) and sizes.at_most(form.stop, stop):
            return Slice(part, form.axis, form.start - start, form.stop - start)
    return None


def single_part(form: Concat, _: FormOf) -> Form | None:
    return Identity(form.sources[0]) if len(form.sources) == 1 else None


def empty_parts(form: Concat, _: FormOf) -> Form | None:
    parts = tuple(part for part in form.sources if _extent(part, form.axis) != 0)
    return Concat(parts, form.axis) if 0 < len(parts) < len(form.sources) else None


def concat_of_adjacent_slices(form: Concat, form_of: FormOf) -> Form | None:
    whole = None
    for part in map(form_of, form.sources):
        if not isinstance(part, Slice) or part.axis != form.axis:
            return None
        if whole is not None and (part.source is not whole.source or part.start != whole.stop):
            return None
        whole = Slice(part.source, form.axis, (whole or part).start, part.stop)
    return whole


RULES: dict[type, tuple[Rule, ...]] = {
    Identity: (),
    Reshape: (same_shape, reshape_of_reshape),
    Expand: (same_shape, expand_of_expand),
    Transpose: (identity_permutation, transpose_of_transpose, only_unit_axes_move),
    Cast: (same_dtype, cast_of_lossless_cast),
    Slice: (whole_slice, slice_of_slice, slice_of_concat),
    Concat: (single_part, empty_parts, concat_of_adjacent_slices),
}
_MAX_STEPS = 8  # keeps a long chain that a dialect cannot rebuild from costing quadratic time


def simpler_forms(form: Form, form_of: FormOf) -> list[Form]:
    """Each form that the rules reach from this one, the simplest first."""
    reached = [form]
    while len(reached) <= _MAX_STEPS:
        steps = (rule(reached[-1], form_of) for rule in RULES[type(reached[-1])])
        if (simpler := next(filter(None, steps), None)) is None:
            break
        reached.append(simpler)
    return reached[:0:-1]


_PLAIN = NUMPY_DTYPES | {"bfloat16"}


def _extent(atom: Atom, axis: int) -> Size:
    assert atom.type.shape is not None
    return atom.type.shape[axis]


def _is_float(dtype: str | None) -> bool:
    return "float" in (dtype or "")


def _holds(wide: str | None, narrow: str | None) -> bool:
    """Whether every value of `narrow` is exactly a value of `wide`."""
    if wide not in _PLAIN or narrow not in _PLAIN:
        return False
    if wide == narrow or narrow == "bool":
        return True
    if "bfloat16" in (wide, narrow):
        return wide in ("float32", "float64")
    rounds = narrow in ("int64", "uint64") and wide == "float64"  # which NumPy calls safe
    return bool(np.can_cast(np.dtype(narrow), np.dtype(wide), "safe")) and not rounds
