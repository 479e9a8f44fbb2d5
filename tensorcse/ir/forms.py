"""The common view of operators that only move data, so that a rule is written once.

A form holds all that determines its value: two equal forms are one value, however each is spelled.
"""

from dataclasses import dataclass

from tensorcse.ir.program import Atom
from tensorcse.ir.sizes import Size
from tensorcse.ir.types import Shape


@dataclass(frozen=True, slots=True)
class Identity:
    source: Atom


@dataclass(frozen=True, slots=True)
class Reshape:
    """The same elements in the same order; squeezing and flattening too."""

    source: Atom
    shape: Shape


@dataclass(frozen=True, slots=True)
class Expand:
    source: Atom
    shape: Shape


@dataclass(frozen=True, slots=True)
class Transpose:
    source: Atom
    permutation: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Cast:
    source: Atom
    dtype: str


@dataclass(frozen=True, slots=True)
class Slice:
    """A step of one along one axis, with 0 <= start <= stop <= the size of that axis."""

    source: Atom
    axis: int
    start: Size
    stop: Size


@dataclass(frozen=True, slots=True)
class Concat:
    """Sources of one dtype and one rank."""

    sources: tuple[Atom, ...]
    axis: int


type Form = Identity | Reshape | Expand | Transpose | Cast | Slice | Concat
