"""The input sizes at which a model is likely to run, for judging it where nobody has named any."""

from collections.abc import Iterator, Sequence
from itertools import product

from tensorcse.ir.program import Atom, Module
from tensorcse.ir.sample import Sample
from tensorcse.ir.sizes import Factor, Symbol
from tensorcse.targets.onnxruntime.lowering.assumptions import input_sizes, nested_factors

_BATCHES = (1, 8)  # the steps of the arena recur at each doubling, so these stand for more
_MOST_DOUBLINGS = 25
# Of the largest tensor. Below, all fits in the allowance; above, the run fits in few machines.
_FEWEST_BYTES, _MOST_BYTES = 4 << 20, 2 << 30
_SHORTER = 4
_PROBED_LENGTHS = (64, 4096)


class Guesses:
    """The first axis of an input is its batch, unless it is named like a later one, a length.

    Tokens, pixels and audio samples differ by orders of magnitude, so the range of lengths follows
    from the size of `tensors`, the values that a run allocates.
    """

    def __init__(self, module: Module, tensors: Sequence[Atom]) -> None:
        axes = input_sizes(module)
        self._tensors = [tensor for tensor in tensors if tensor.type.static_shape is None]
        names = {
            factor: param.origin.type.tensor_type.shape.dim[axis].dim_param or factor
            for factor, (param, axis) in axes.items()
        }
        inner = {names[factor] for factor, (_, axis) in axes.items() if axis > 0}
        lengths = {factor: place for factor, place in axes.items() if names[factor] in inner}
        self._batches = [factor for factor in axes if factor not in lengths]
        first = next((param for param, _ in lengths.values()), None)
        leading = {names[factor] for factor, (param, _) in lengths.items() if param is first}
        self._secondary = [factor for factor in lengths if names[factor] not in leading]
        self._lengths = list(lengths)
        if not lengths:
            self._batches, self._lengths = [], self._batches
        self._from_data = _sizes_from_data(self._tensors, set(axes))

    def samples(self) -> list[Sample]:
        """Powers of two, to which inputs are padded. A second length is as long, or shorter."""
        if not self._lengths or not self._tensors:
            return [Sample({})]
        probes = (self._sample(_BATCHES[-1], length, 1) for length in _PROBED_LENGTHS)
        largest = [max(self._tensors, key=probe.nbytes) for probe in probes]
        batches = _BATCHES if self._batches else (1,)
        divisors = (1, _SHORTER) if self._secondary else (1,)
        return [
            sample
            for batch, divisor in product(batches, divisors)
            for sample in self._doubling(batch, divisor, largest)
        ]

    def completed(self, sample: Sample) -> Sample:
        """With a guess for the sizes that depend on data."""
        longest = max(sample.values.values(), default=1)
        return Sample({**dict.fromkeys(self._from_data, longest), **sample.values})

    def _sample(self, batch: int, length: int, divisor: int) -> Sample:
        values = dict.fromkeys(self._batches, batch)
        values |= dict.fromkeys([*self._lengths, *self._from_data], length)
        return Sample(values | dict.fromkeys(self._secondary, max(length // divisor, 1)))

    def _doubling(self, batch: int, divisor: int, largest: Sequence[Atom]) -> Iterator[Sample]:
        """At least one, since the static tensors may be large by themselves."""
        before = 0
        for doublings in range(_MOST_DOUBLINGS):
            sample = self._sample(batch, 1 << doublings, divisor)
            if (nbytes := max(map(sample.nbytes, largest))) > _MOST_BYTES:
                break
            if nbytes >= _FEWEST_BYTES and nbytes != before:
                yield sample
                before = nbytes
        if not before:
            yield self._sample(batch, 1, divisor)


def _sizes_from_data(tensors: Sequence[Atom], inputs: set[Factor]) -> list[Factor]:
    """Such as the frames of synthesized speech, which are taken to be as many as the length.

    Several in one shape more likely mean that it was lost, and so they count as one.
    """
    found: dict[Factor, None] = {}
    lost: set[Factor] = set()
    for tensor in tensors:
        axes = (
            [f for f in nested_factors(size) if isinstance(f, Symbol) and f not in inputs]
            for size in tensor.type.shape or ()
        )
        unknown = [symbols for symbols in axes if symbols]
        for symbols in unknown:
            found.update(dict.fromkeys(symbols))
            if len(unknown) > 1:
                lost.update(symbols)
    return [symbol for symbol in found if symbol not in lost]
