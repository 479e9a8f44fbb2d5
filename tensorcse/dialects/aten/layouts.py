"""Where the elements of a value lie. Programs can observe that, so stand-ins must agree in it."""

import re
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from tensorcse.ir import sizes
from tensorcse.ir.forms import Cast, Concat, Expand, Form, Reshape, Slice, Transpose
from tensorcse.ir.program import Atom
from tensorcse.ir.sizes import Size
from tensorcse.ir.types import Shape, Type


class Strided(NamedTuple):
    device: str
    strides: Shape
    offset: Size


_STRIDED = re.compile(r"\(([\w: ]+), \(([\d, ]*)\), (\d+)\)")
NUMBER = "number"
"""The layout of a Python int, float or bool."""
SEQUENCE = Type(layout="sequence")
"""A tuple, list or dictionary that is used whole."""


def from_text(layout: Hashable) -> Hashable:
    """The layout that was printed as this text, if its strides were numbers."""
    match = _STRIDED.fullmatch(layout) if isinstance(layout, str) else None
    if match is None:
        return layout
    return Strided(match[1], tuple(map(int, re.findall(r"\d+", match[2]))), int(match[3]))


def integer(value: Size | None) -> Type:
    return Type("int64", (), None if value is None else (value,), NUMBER)


def contiguous_strides(shape: Shape) -> Shape:
    return tuple(sizes.product(shape[axis + 1 :]) for axis in range(len(shape)))


def dense_strides(shape: Shape, order: Sequence[int]) -> Shape:
    """`order` lists the axes from the outermost in memory to the innermost."""
    strides = contiguous_strides(tuple(shape[axis] for axis in order))
    return tuple(strides[order.index(axis)] for axis in range(len(shape)))


def is_contiguous(type: Type) -> bool:
    """Strictly: the strides of axes of size one decide the memory format of later results."""
    if type.shape is None or 0 in type.shape or not isinstance(type.layout, Strided):
        return False
    return type.layout.strides == contiguous_strides(type.shape)


def device(type: Type) -> str:
    """Empty for what is no plain tensor."""
    return type.layout.device if isinstance(type.layout, Strided) else ""


def is_on_gpu(type: Type) -> bool:
    return device(type).partition(":")[0] in ("cuda", "xpu")


def memory_order(type: Type, number: Callable[[Size], int]) -> list[int]:
    """The axes from the outermost to the innermost."""
    shape = type.shape or ()
    strides = type.layout.strides if isinstance(type.layout, Strided) else contiguous_strides(shape)
    return sorted(range(len(shape)), key=lambda axis: (-number(strides[axis]), shape[axis] == 1))


def type_of(form: Form) -> Type | None:
    """The type that PyTorch gives the result, in the cases where that is plain."""
    source = form.sources[0] if isinstance(form, Concat) else form.source
    dtype, shape, _, layout = source.type
    if shape is None or not isinstance(layout, Strided):
        return None
    strides, offset = layout.strides, layout.offset
    match form:
        case Transpose(_, permutation):
            shape, strides = (tuple(each[i] for i in permutation) for each in (shape, strides))
        case Slice(_, axis, start, stop):
            shape, offset = _with(shape, axis, stop - start), offset + start * strides[axis]
        case Expand(_, target) if 1 not in target[: len(target) - len(shape)]:
            added = len(target) - len(shape)
            kept = zip(shape, target[added:], strides, strict=True)
            shape, strides = target, (0,) * added + tuple(s if a == b else 0 for a, b, s in kept)
        case Reshape(_, target) if is_contiguous(source.type):
            shape, strides = target, contiguous_strides(target)
        case Cast(_, dtype) if is_contiguous(source.type):
            offset = 0
        case Concat(parts, axis) if all(is_contiguous(part.type) for part in parts):
            shape = _with(shape, axis, sum(_extent(part, axis) for part in parts))
            strides, offset = contiguous_strides(shape), 0
        case _:
            return None
    return Type(dtype, shape, None, Strided(layout.device, strides, offset))


def _with(shape: Shape, axis: int, size: Size) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _extent(atom: Atom, axis: int) -> Size:
    assert atom.type.shape is not None
    return atom.type.shape[axis]
