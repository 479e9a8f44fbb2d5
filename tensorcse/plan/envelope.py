"""A plan's need as a function of the dynamic sizes, for the guards that keep it to its budget."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from tensorcse.ir import sizes
from tensorcse.ir.axes import Cut
from tensorcse.ir.program import Atom
from tensorcse.ir.regions import Tiled
from tensorcse.ir.sample import Sample
from tensorcse.ir.sizes import Size
from tensorcse.ir.types import Shape
from tensorcse.plan.runtime import Holding
from tensorcse.plan.state import State, coverage

Formula = dict[Shape, float]
"""The bytes for each product of dynamic sizes: `{(): 64, (b, n): 12}` is 64 + 12·b·n."""

SLACK = 1.01


def envelope(
    state: State, need: int, piece: Callable[[Tiled, Atom, Cut | None], Shape]
) -> list[Formula]:
    """A few formulas, whose largest is the need at other sizes. At the sample that is `need`.

    Each step has a formula of its own. Those of two steps become one where the larger of each
    coefficient adds next to nothing at the sample.
    """
    sample, count = state.problem.sample, len(state.slots)
    spans: dict[Shape, list[tuple[int, int, int]]] = defaultdict(list)

    def add(first: int, last: int, shapes: Iterable[Shape], nbytes: float) -> None:
        """Bytes that grow as tensors of these shapes do."""
        shapes = list(shapes) or [()]
        elements = sum(_product(shape, sample) for shape in shapes)
        for shape in shapes if elements else ():
            key = tuple(sorted((n for n in shape if not isinstance(n, int)), key=sizes.show))
            share = nbytes * _product(shape, sample) / elements
            spans[key].append((first, last, math.ceil(share)))

    for buffer, end in state.ends.items():
        add(buffer.start, min(end, count - 1), [_shape(buffer.value)], buffer.nbytes)
    held = sum((coverage(each, 0, count) for each in spans.values()), np.zeros(count))
    for slot, binding in enumerate(state.slots):
        if binding is None or (rest := state.live[slot] - held[slot]) == 0:
            continue
        if (region := state.steps[binding].region) and rest > 0:
            owners = (m for m in region.members if state.steps[m].usage.holding is Holding.OWN)
            made = (var for member in owners for var in member.defines())
            add(slot, slot, (piece(region, var, region.cuts.get(var)) for var in made), rest)
        else:
            add(slot, slot, map(_shape, binding.defines()), rest)
    if not spans:
        return []
    steps = np.stack([coverage(each, 0, count) for each in spans.values()], 1)
    steps = np.maximum(steps, 0) * need / max(state.peak, 1)
    return [
        {key: n / max(_product(key, sample), 1) for key, n in zip(spans, row, strict=True) if n}
        for row in _merged(steps)
    ]


def evaluate(formulas: Sequence[Formula], sample: Sample) -> float:
    values = (sum(n * _product(key, sample) for key, n in each.items()) for each in formulas)
    return max(values, default=0.0)


def _merged(steps: np.ndarray) -> list[np.ndarray]:
    totals, found = steps.sum(1), list[np.ndarray]()
    ceiling = SLACK * totals.max()
    for step in steps[np.argsort(-totals, kind="stable")]:
        for row in found:
            if np.maximum(row, step).sum() <= ceiling:
                np.maximum(row, step, out=row)
                break
        else:
            found.append(step.copy())
    return found


def _shape(atom: Atom) -> Shape:
    return atom.type.shape or ()


def _product(shape: Sequence[Size], sample: Sample) -> int:
    return math.prod(map(sample.size, shape))
