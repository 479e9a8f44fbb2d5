"""Input shapes worth trying, made from one batch size, one length and a relation between sizes."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial

from tensorcse.check.signature import UNNAMED, Input, Shapes
from tensorcse.check.uses import Uses

Sizes = dict[Hashable, int]
Relation = Callable[[Sizes], Sizes]
"""Takes different sizes for all dynamic axes, and returns those to change."""

# What counts as large, in positions of one input. Tokens just pass the common limit of 512.
_LARGE_SEQUENCE, _LARGE_GRID, _LARGE_SIGNAL = 640, 64 * 64, 256 * 256
_LARGE_BATCH_ELEMENTS, _ELEMENTS_PER_TOKEN = 1 << 20, 256
_LENGTHS = (16, 32, 64, 128, 224, 256, 384, 512, 1024, 3000, 16000)
_MAX_RELATED = 4


class ShapeSpace:
    """Axes with one name get one size. Leading axes are batches, and the others lengths."""

    def __init__(self, inputs: Sequence[Input], uses: Uses, given: Shapes) -> None:
        self._inputs, self._downsamples = inputs, uses.downsamples
        self._dims = {spec.name: _labelled(spec) for spec in inputs}
        fixed: Sizes = {}
        for name, dims in self._dims.items():
            forced = uses.forced_sizes(name, len(dims))
            fixed |= {dim: forced[axis] for axis, dim in enumerate(dims) if axis in forced}
        for name, shape in given.items():
            fixed.update(zip(self._dims.get(name, ()), shape, strict=False))
        for name, dims in self._dims.items():
            sized = tuple(dim if isinstance(dim, int) else fixed.get(dim, dim) for dim in dims)
            self._dims[name] = given.get(name, sized)
        self._batches = _labels(dims[:1] for dims in self._dims.values())
        self._lengths = _labels(dims[1:] for dims in self._dims.values())
        self._batches = [label for label in self._batches if label not in self._lengths]

    def open_inputs(self) -> list[str]:
        """Those that still have a size to choose."""
        return [name for name, dims in self._dims.items() if _labels([dims])]

    def shapes(self, batch: int, length: int, relation: Relation) -> Shapes:
        # Unequal sizes expose a rewrite that confuses two of them; quarters keep most divisors.
        sizes = {label: batch + index % 3 for index, label in enumerate(self._batches)}
        sizes |= {label: length - i % 3 * (length // 4) for i, label in enumerate(self._lengths)}
        sizes |= relation(sizes)
        return {
            name: tuple(dim if isinstance(dim, int) else sizes[dim] for dim in dims)
            for name, dims in self._dims.items()
        }

    def first_guesses(self) -> Iterator[tuple[int, int, Relation]]:
        """Arguments for `shapes`, the cheapest and likeliest first."""
        plain: list[Relation] = [_unrelated]
        plain += [partial(_equal, groups) for groups in self._groupings()]
        for length in _LENGTHS:
            if length ** self._most_lengths() > 4 * _LARGE_SIGNAL and length > _LENGTHS[0]:
                return
            yield from ((1, length, relation) for relation in plain)
            if length == _LENGTHS[0]:
                yield from ((1, length, relation) for relation in self._cache_relations())
                # A leading axis may be a length too, with a least size or a divisor of its own.
                yield from ((length, length, relation) for relation in plain)

    def large(self) -> list[tuple[int, int]]:
        """Batch sizes and lengths, descending: a position table may refuse the first."""
        if not self._lengths:
            row = max(map(self._row_elements, self._inputs), default=1)
            batch = min(max(_LARGE_BATCH_ELEMENTS // max(row, 1), 4), _LARGE_SEQUENCE)
            return [(batch, 1), (4, 1)]
        longest = min(self._large_length(spec) for spec in self._inputs if self._count(spec))
        shorter = [length for length in reversed(_LENGTHS) if length < longest]
        return [(1, length) for length in (longest, *shorter)]

    def _groupings(self) -> list[list[list[Hashable]]]:
        batches, lengths = self._batches, self._lengths
        return [[batches], [batches, lengths], [lengths + batches]]

    def _cache_relations(self) -> Iterator[Relation]:
        """One length that follows from others, as a mask covers both past and new tokens."""
        related = self._lengths[:_MAX_RELATED]
        rules: list[tuple[Hashable, tuple[Hashable, ...], int]] = []
        for target in related:
            others = [label for label in related if label != target]
            rules += [(target, pair, 0) for pair in itertools.combinations(others, 2)]
        for target, other in itertools.permutations(related, 2):
            rules += [(target, (other,), 1), (target, (other, other), 0)]
        rules += [(target, (), 0) for target in related[1:]]  # an empty past
        return (partial(_sum, self._batches, *rule) for rule in rules)

    def _count(self, spec: Input) -> int:
        return sum(dim in self._lengths for dim in self._dims[spec.name])

    def _most_lengths(self) -> int:
        return max(map(self._count, self._inputs), default=0)

    def _row_elements(self, spec: Input) -> int:
        elements = math.prod(dim for dim in self._dims[spec.name] if isinstance(dim, int))
        return elements if _is_float(spec) else elements * _ELEMENTS_PER_TOKEN

    def _large_length(self, spec: Input) -> int:
        count = self._count(spec)
        # Pixels and audio samples are many, and are thinned out before any costly layer.
        if self._downsamples and _is_float(spec) and self._row_elements(spec) <= 3:
            positions = _LARGE_SIGNAL
        else:
            positions = _LARGE_SEQUENCE if count == 1 else _LARGE_GRID
        return max(round(positions ** (1 / count)) // 16 * 16, 16)


def _is_float(spec: Input) -> bool:
    return spec.dtype is not None and spec.dtype.kind == "f"


def _labelled(spec: Input) -> tuple[Hashable, ...]:
    """Unnamed axes share a size where their inputs look alike, as the layers of a cache do."""
    dims = (UNNAMED, UNNAMED) if spec.dims is None else spec.dims
    return tuple((axis, dims) if dim == UNNAMED else dim for axis, dim in enumerate(dims))


def _labels(shapes: Iterable[tuple[Hashable, ...]]) -> list[Hashable]:
    return list(dict.fromkeys(dim for dims in shapes for dim in dims if not isinstance(dim, int)))


def _unrelated(sizes: Sizes) -> Sizes:
    return {}


def _equal(groups: list[list[Hashable]], sizes: Mapping[Hashable, int]) -> Sizes:
    return {label: sizes[group[0]] for group in groups for label in group}


def _sum(
    batches: list[Hashable], target: Hashable, parts: tuple[Hashable, ...], plus: int, sizes: Sizes
) -> Sizes:
    return _equal([batches], sizes) | {target: sum(sizes[part] for part in parts) + plus}
