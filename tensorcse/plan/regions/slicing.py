"""How one binding runs on pieces, from the dialect's axis facts alone."""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, NamedTuple

from tensorcse.ir import sizes
from tensorcse.ir.axes import Cut, Follow, Follows
from tensorcse.ir.program import Atom, Binding, Var
from tensorcse.ir.types import Shape

if TYPE_CHECKING:
    from tensorcse.plan.problem import Problem, Step

Cuts = tuple[Cut | None, ...]
"""Each is the one object that `Problem.cuts` holds for it, so that `is` compares them."""


class Slicing(NamedTuple):
    """Attributes:

    results: For each value that it defines. A tensor without a cut is a sum over the pieces.
    operands: None for one that is read whole.
    margins: For each operand, the further rows of the region that it needs on either side.
    """

    results: Cuts
    operands: Cuts
    alignment: int
    margins: Sequence[Fraction | int] = ()
    widest_margin: Fraction | int = 0
    sums: bool = False


def making(problem: Problem, step: Step, cut: Cut) -> Slicing | None:
    """How it gives all its results in that cut."""
    if id(cut) not in step.slicings:
        step.slicings[id(cut)] = _making(problem, step.binding, cut)
    return step.slicings[id(cut)]


def touching(
    problem: Problem, step: Step, binding: Binding, value: Atom, cut: Cut
) -> Slicing | None:
    """How it makes or reads that value in that cut, with no halo. `binding` may be a copy."""
    made = value in binding.results
    index = binding.defines().index(value) if made else binding.operands.index(value)  # type: ignore[arg-type]
    if (key := (made, index, id(cut))) not in step.slicings:
        results = [cut] if made else _onward(problem, step.binding, index, cut)
        found = [*(making(problem, step, own) for own in results), *_summing(problem, step, cut)]
        plain = (each for each in found if each and not each.widest_margin)
        fitting = (s for s in plain if (s.results if made else s.operands)[index] is cut)
        step.slicings[key] = next(fitting, None)
    return step.slicings[key]


def _onward(problem: Problem, binding: Binding, index: int, cut: Cut) -> Iterator[Cut]:
    operand, results = binding.operands[index], binding.defines()
    after = results[0].type.shape if results else None
    for axis in range(len(after or ())):
        follows = problem.dialect.follows(binding, axis)
        if operand is None or after is None or not follows or (follow := follows[index]) is None:
            continue
        if follow.regrouped:
            found = _through_reshape(cut, after, operand.type.shape or ())
        else:
            found = (
                Cut(axis, cut.scale / follow.scale, cut.outer) if follow.axis == cut.axis else None
            )
        if found is not None:
            yield problem.cuts.setdefault(found, found)


def _making(problem: Problem, binding: Binding, cut: Cut) -> Slicing | None:
    follows = problem.dialect.follows(binding, cut.axis)
    if follows is None or not problem.runtime.may_cut(binding, cut):
        return None
    cuts: list[Cut | None] = []
    margins: list[Fraction | int] = []
    for atom, follow in zip(binding.operands, follows, strict=True):
        if atom is None or follow is None:
            cuts.append(None)
            margins.append(0)
        elif (operand := _through(follow, cut, atom, binding.defines()[0])) is None:
            return None
        else:
            cuts.append(problem.cuts.setdefault(operand, operand))
            margin = follow.margin and follow.margin / operand.scale
            margins.append(int(margin) if margin.denominator == 1 else margin)  # far faster
    if (rows := _alignment(binding, follows, cuts)) is None:
        return None
    results = tuple(None if var.type.shape is None else cut for var in binding.defines())
    return Slicing(results, tuple(cuts), rows, margins, max(margins, default=0))


def _summing(problem: Problem, step: Step, cut: Cut) -> Iterator[Slicing]:
    """Along each axis that it sums over, at the scale of `cut`."""

    def along(axis: int) -> Cut:
        return problem.cuts.setdefault(new := cut._replace(axis=axis), new)

    binding = step.binding
    for follows, summed, axis in problem.dialect.sums(binding):
        operands = tuple(follow and along(follow.axis) for follow in follows)
        results = tuple(
            None if index in summed or var.type.shape is None else along(axis)
            for index, var in enumerate(binding.results)
            if var is not None
        )
        rows = _alignment(binding, follows, operands)
        if rows and problem.runtime.may_cut(binding, cut):
            yield Slicing(results, operands, rows, sums=True)


def _alignment(binding: Binding, follows: Follows, cuts: Sequence[Cut | None]) -> int | None:
    """The fewest rows of the region by which these cuts of its operands can be trimmed.

    None if its kernel cannot take such pieces. The whole must be a multiple of what the kernel
    takes too, or pieces would have to overlap.
    """
    rows = 1
    for atom, follow, cut in zip(binding.operands, follows, cuts, strict=True):
        if atom is None or follow is None or cut is None:
            continue
        if follow.unbroken and cut.outer != 1:
            return None
        if follow.multiple > 1:
            length = (atom.type.shape or ())[cut.axis]
            if sizes.exact_quotient(length, follow.multiple * cut.outer) is None:
                return None
        rows = math.lcm(rows, (cut.scale / follow.multiple).denominator)
    return rows


def _through(follow: Follow, cut: Cut, operand: Atom, result: Var) -> Cut | None:
    if follow.stretched:
        return None
    if follow.regrouped:
        before, after = operand.type.shape, result.type.shape
        return None if before is None or after is None else _through_reshape(cut, before, after)
    if cut.outer != 1 and (follow.scale != 1 or follow.margin):
        return None
    return Cut(follow.axis, cut.scale * follow.scale, cut.outer)


def _through_reshape(cut: Cut, before: Shape, after: Shape) -> Cut | None:
    """Seen flat, a cut is a number of runs, each trimmed by some elements; a reshape keeps both."""
    runs = sizes.product(after[: cut.axis]) * cut.outer
    stride = sizes.product(after[cut.axis + 1 :])
    for axis in reversed(range(len(before))):
        outer = sizes.exact_quotient(runs, sizes.product(before[:axis]))
        if outer is None or sizes.exact_quotient(before[axis], outer) in (None, 1):
            continue
        own_stride = sizes.product(before[axis + 1 :])
        if isinstance(ratio := sizes.exact_quotient(stride, own_stride), int):
            return Cut(axis, cut.scale * ratio, outer)
        if isinstance(ratio := sizes.exact_quotient(own_stride, stride), int):
            return Cut(axis, cut.scale / ratio, outer)
    return None
