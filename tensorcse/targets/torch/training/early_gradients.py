"""Starts the backward pass of a scalar loss within the forward pass.

The widest saved value, such as the logits, can then be made, used and differentiated piece by
piece, and is neither held nor made twice. That part runs on a gradient of one. It is linear in the
true gradient, which scales its results once it is known.

    loss = f(logits) | dw = x.T @ df(logits, g)    ->    loss = f(logits); d = x.T @ df(logits, 1)
                                                         | dw = g * d
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from tensorcse.dialects.aten import AtenDialect, layouts
from tensorcse.dialects.aten.building import Builder
from tensorcse.ir.dialect import Permit
from tensorcse.ir.program import Atom, Binding, Function, Var, boundary_of
from tensorcse.ir.sample import Sample
from tensorcse.passes.lifting import rewire
from tensorcse.targets.torch.pieces import constant

_FULL_RANGE = ("float32", "float64", "bfloat16")  # float16 needs the scale of the true gradient
_WIDE_SHARE = 0.75  # of the widest value's elements


def with_early_gradients(passes: Function, dialect: AtenDialect, sample: Sample) -> Function | None:
    """None unless the one gradient is a scalar, and the backward pass is linear so far."""
    place = boundary_of(passes)
    assert place is not None
    forward, (boundary, *backward) = passes.bindings[:place], passes.bindings[place:]
    if [(var.type.shape, var.type.dtype in _FULL_RANGE) for var in boundary.defines()] != [((), 1)]:
        return None
    (gradient,) = boundary.defines()
    count = _wide_part(forward, backward, passes.results, sample)
    early, late = backward[:count], backward[count:]
    scaled = _linear_values(early, forward, gradient, dialect)
    if not early or scaled is None:
        return None
    read_later = {*(atom for binding in late for atom in binding.uses()), *passes.results}
    out, renamed = Builder(passes.params), dict[Atom, Atom]()
    out.bindings += forward
    device = layouts.device(gradient.type)
    one = out.call(
        "aten.full.default",
        gradient.type,
        size=[],
        fill_value=1,
        dtype=constant(getattr(torch, str(gradient.type.dtype))),
        device=constant(torch.device(device)),
    )
    out.bindings += [_reading(binding, {gradient: one}) for binding in early]
    out.bindings.append(boundary)
    for binding in early:
        for var in filter((scaled & read_later).__contains__, binding.defines()):
            if dialect.is_view(binding) or layouts.device(var.type) != device:
                return None
            product = renamed[var] = _scaled(var, gradient, out)
            product.name, product.origin = f"{var.name}_scaled", var.origin
    out.bindings += [_reading(binding, renamed) for binding in late]
    return Function(passes.params, out.bindings, [renamed.get(a, a) for a in passes.results])


def _scaled(var: Var, gradient: Var, out: Builder) -> Var:
    # The product of two scalars would have the wider of their dtypes.
    if var.type.shape == () and (dtype := var.type.dtype) != gradient.type.dtype:
        gradient = out.call(
            "prims.convert_element_type.default",
            gradient.type._replace(dtype=dtype),
            a=gradient,
            dtype=constant(getattr(torch, str(dtype))),
        )
    return out.call("aten.mul.Tensor", var.type, self=var, other=gradient)


def _reading(binding: Binding, renamed: dict[Atom, Atom]) -> Binding:
    rewire(copied := replace(binding), lambda atom: renamed.get(atom, atom))
    return copied


def _wide_part(
    forward: list[Binding], backward: list[Binding], results: Sequence[Atom], sample: Sample
) -> int:
    """After how many backward steps the widest saved value and its like are gone; or zero."""
    last_use = {atom: i for i, binding in enumerate(backward) for atom in binding.uses()}
    saved = [var for binding in forward for var in binding.defines() if var in last_use]
    if (widest := max(saved, key=sample.nbytes, default=None)) is None:
        return 0
    last_use.update(dict.fromkeys(results, len(backward)))
    wide, end = _WIDE_SHARE * math.prod(sample.shape(widest)), last_use[widest]
    for index, binding in enumerate(backward):
        made = (var for var in binding.defines() if math.prod(sample.shape(var)) >= wide)
        if (end := max([end, *(last_use.get(var, 0) for var in made)])) == index:
            return index + 1
    return 0


def _linear_values(
    early: list[Binding], forward: list[Binding], gradient: Var, dialect: AtenDialect
) -> set[Atom] | None:
    """Those that depend on the gradient, if all of them are proportional to it."""
    scaled: set[Atom] = {gradient}
    makers: dict[Atom | None, Binding] = {var: b for b in (*forward, *early) for var in b.defines()}
    for binding in early:
        if Permit.DUPLICATE not in dialect.permits(binding):
            return None
        if scaled.isdisjoint(binding.uses()):
            continue
        fits = all(var.type.dtype in _FULL_RANGE for var in binding.defines())
        if not (fits and dialect.is_linear(binding, scaled.__contains__, makers.get)):
            return None
        scaled.update(binding.defines())
    return scaled
