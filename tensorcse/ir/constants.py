"""Constant tensors as handles, whose bytes stay where they are until someone needs them."""

import hashlib
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tensorcse.ir.types import MAX_CONTENTS, Type

Array = NDArray[Any]

NUMPY_DTYPES = frozenset(
    {"bool", "float16", "float32", "float64"}
    | {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
)
_PREFIX_BYTES = 512


class Data(Protocol):
    """The elements of a tensor in row-major, little-endian bytes."""

    @property
    def nbytes(self) -> int: ...

    def blocks(self, limit: int | None = None) -> Iterator[bytes]:
        """All bytes, or the first `limit`, in pieces small enough to hold."""


class Computed:
    """Bytes that are made anew each time they are read, so that they are never held.

    `depth` is the length of the longest chain of computations that one read sets off.
    """

    __slots__ = ("_compute", "depth", "nbytes")

    def __init__(self, nbytes: int, compute: Callable[[], bytes], depth: int = 0) -> None:
        self.nbytes, self._compute, self.depth = nbytes, compute, depth

    def blocks(self, limit: int | None = None) -> Iterator[bytes]:
        yield self._compute()[:limit]


def in_memory(data: bytes) -> Data:
    return Computed(len(data), lambda: data)


class Const:
    """An immutable tensor, visible in every function. Without `data` it equals only itself."""

    __slots__ = ("data", "name", "origin", "stored_bytes", "type")

    def __init__(self, type: Type, data: Data | None, name: str = "", origin: Any = None) -> None:
        self.type, self.data, self.name, self.origin = type, data, name, origin
        self.stored_bytes = self.nbytes  # less where its file has a denser encoding
        shape = type.static_shape
        short = shape is not None and math.prod(shape) <= MAX_CONTENTS
        if short and type.dtype == "int64" and data is not None:
            self.type = type._replace(contents=tuple(self.array().ravel().tolist()))

    @staticmethod
    def of(values: ArrayLike, dtype: str | None = None, name: str = "") -> Const:
        array = np.asarray(values, dtype)
        return Const(Type(array.dtype.name, array.shape), in_memory(array.tobytes()), name)

    @property
    def nbytes(self) -> int:
        return 0 if self.data is None else self.data.nbytes

    @property
    def readable(self) -> bool:
        """Whether `array` works."""
        return self.data is not None and self.type.dtype in NUMPY_DTYPES

    def array(self) -> Array:
        assert self.data is not None
        flat = np.frombuffer(b"".join(self.data.blocks()), self.type.dtype)
        return flat.reshape(self.type.static_shape or ())


class ConstantPool:
    """One handle for each distinct tensor. Bytes are read only where two could be equal."""

    def __init__(self) -> None:
        self._first: dict[Hashable, Const | None] = {}
        self._known: dict[Const, Const] = {}

    def intern(self, const: Const) -> Const:
        if const not in self._known:
            self._known[const] = const if const.data is None else self._find(const, (), 0)
        return self._known[const]

    def _find(self, const: Const, path: tuple[Hashable, ...], level: int) -> Const:
        path = (*path, _fingerprint(const, level))
        holder = self._first.setdefault(path, const)
        if holder is const or (holder is not None and level == 2):
            return holder
        if holder is not None:  # a second claimant: tell them apart one level down
            self._first[path] = None
            self._find(holder, path, level + 1)
        return self._find(const, path, level + 1)


def _fingerprint(const: Const, level: int) -> Hashable:
    assert const.data is not None
    if level == 0:
        return const.type, const.data.nbytes
    if level == 1:
        return b"".join(const.data.blocks(_PREFIX_BYTES))
    digest = hashlib.sha256()
    if const.data.nbytes > _PREFIX_BYTES:
        for block in const.data.blocks():
            digest.update(block)
    return digest.digest()
