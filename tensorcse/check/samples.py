"""Inputs that the original accepts, found by trying them on it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from onnx import ModelProto

from tensorcse.check.comparing import has_nan
from tensorcse.check.shapes import Relation, ShapeSpace
from tensorcse.check.signature import Feeds, Input, Shapes, require_shapes, signature_of
from tensorcse.check.uses import Uses
from tensorcse.check.values import Caution, invent_values
from tensorcse.errors import InputError
from tensorcse.support.text import listed

if TYPE_CHECKING:
    from tensorcse.targets.onnxruntime.running.session import Values

_MIN_SAMPLES = 2


@dataclass(frozen=True)
class Sample:
    feeds: Feeds
    outputs: Values


def sample_feeds(model: ModelProto, input_shapes: Mapping[str, Sequence[int]]) -> Feeds:
    """Plausible inputs of these shapes, the same on every call. The model is not run.

    An input may be left out if its sizes are static, or share their names with given ones.
    """
    inputs, uses = _inventable(model), Uses(model)
    space = ShapeSpace(inputs, uses, require_shapes(signature_of(model), input_shapes))
    if unknown := space.open_inputs():
        raise InputError(
            f"the sizes of {listed(unknown)} are dynamic; pass --input-shape or --inputs"
        )
    shapes = space.shapes(*next(space.first_guesses()))
    return invent_values(inputs, uses, shapes, Caution.BOLD, seed=0)


class SampleSearch:
    """`run` gives the original's outputs, or None if it rejects the inputs."""

    def __init__(self, model: ModelProto, run: Callable[[Feeds], Values | None]) -> None:
        self._inputs, self._uses, self._run = _inventable(model), Uses(model), run
        self._tried: list[Shapes] = []
        self._accepted: list[Shapes] = []
        self.samples: list[Sample] = []

    def at(self, given: Shapes) -> bool:
        """Add a sample with these shapes, and any that fit for the other inputs."""
        return self._first(ShapeSpace(self._inputs, self._uses, given)) is not None

    def spread(self, *, large: bool = True) -> None:
        """Add a small sample, an odd one, one of single elements and a large one."""
        space = ShapeSpace(self._inputs, self._uses, {})
        if found := self._first(space):
            least, relation = found
            lengths = (2 * least + 5, 3 * least, 2 * least, least)
            batches = (3, 2, 8, 1) if large else (1,)  # one image may be all that fits
            odd = [(batch, length) for batch in batches for length in lengths]
            big = [
                (batch, length) for batch, length in space.large() if batch > 1 or length > least
            ]
            for tier in (odd, [(1, 1)], big if large else []):
                self._add_one(space.shapes(batch, length, relation) for batch, length in tier)
        if self._accepted and len(self.samples) < _MIN_SAMPLES:  # static: vary the values
            self._add(self._accepted[0])

    def _first(self, space: ShapeSpace) -> tuple[int, Relation] | None:
        for batch, length, relation in space.first_guesses():
            if self._add_one([space.shapes(batch, length, relation)]):
                return length, relation
        return None

    def _add_one(self, candidates: Iterable[Shapes]) -> bool:
        for shapes in candidates:
            if shapes in self._accepted:
                return True
            if shapes not in self._tried:
                self._tried.append(shapes)
                if self._add(shapes):
                    return True
        return False

    def _add(self, shapes: Shapes) -> bool:
        """Take the boldest values that give no NaN, or else the boldest that run at all."""
        guessing = any(spec.dtype is not None and spec.dtype.kind in "iu" for spec in self._inputs)
        best = None
        for caution in Caution:
            feeds = invent_values(self._inputs, self._uses, shapes, caution, len(self.samples))
            outputs = self._run(feeds)
            if outputs is not None:
                clean = not has_nan(outputs)
                if clean or best is None:
                    best = Sample(feeds, outputs)
                if clean:
                    break
            elif not guessing:
                break
        if best is not None:
            self.samples.append(best)
            self._accepted.append(shapes)
        return best is not None


def _inventable(model: ModelProto) -> list[Input]:
    """An input with a default keeps it."""
    defaults = {tensor.name for tensor in model.graph.initializer}
    inputs = [spec for spec in signature_of(model).values() if spec.name not in defaults]
    if odd := [spec.name for spec in inputs if spec.dtype is None and spec.required]:
        raise InputError(f"cannot invent values for {listed(odd)}, which is no tensor")
    return [spec for spec in inputs if spec.dtype is not None]
