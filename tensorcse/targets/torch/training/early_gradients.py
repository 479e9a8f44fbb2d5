"""Starts the backward pass of a scalar loss within the forward pass.

The widest saved value, such as the logits, can then be made, used and differentiated piece by
piece, and is neither held nor made twice. That part runs on a gradient of one. It is linear in the
true gradient, which scales its results once it is known.

    loss = f(logits) | dw = x.T @ df(logits, g)    ->    loss = f(logits); d = x.T @ df(logits, 1)
                                                         | dw = g * d
"""

import math
from collections.abc import Sequence, Set
from dataclasses import replace

import torch

from tensorcse.dialects.aten import AtenDialect, calls, layouts, tables
from tensorcse.dialects.aten.building import Builder
from tensorcse.ir.dialect import Permit
from tensorcse.ir.program import Atom, Binding, Function, Slot, Var, boundary_of
from tensorcse.passes.lifting import rewire
from tensorcse.plan.sample import Sample
from tensorcse.targets.torch.pieces import constant

_FULL_RANGE = ("float32", "float64", "bfloat16")  # float16 needs the scale of the true gradient
_WIDE_SHARE = 0.75  # of the widest value's elements

_LINEAR_IN_FIRST = tables.names(
    "aten",
    """_log_softmax_backward_data _softmax_backward_data _to_copy _unsafe_view alias clone detach
    expand mean neg nll_loss_backward permute reshape select select_backward sigmoid_backward slice
    slice_backward squeeze sum t tanh_backward transpose unsqueeze""",
) | {"prims.convert_element_type"}
_LINEAR_OVERLOADS = tables.names("aten", "div.Scalar div.Tensor view.default")
_PRODUCTS = tables.names("aten", "bmm mm mul")
_COMBINATIONS = tables.names(
    "aten", "add cat constant_pad_nd masked_fill scatter_add select_scatter slice_scatter sub where"
)
_TERMS = ("self", "other", "src", "tensors", "value")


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
    zeros = {
        var for binding in (*forward, *early) if _is_zero(binding) for var in binding.defines()
    }
    for binding in early:
        if Permit.DUPLICATE not in dialect.permits(binding):
            return None
        if scaled.isdisjoint(binding.uses()):
            continue
        fits = all(var.type.dtype in _FULL_RANGE for var in binding.defines())
        if not (fits and _is_linear(binding, scaled, zeros, dialect)):
            return None
        scaled.update(binding.defines())
    return scaled


def _is_zero(binding: Binding) -> bool:
    name, attrs = calls.operator_name(binding), binding.attrs
    filled = name in ("aten.full", "aten.scalar_tensor")
    return (filled and attrs.get("fill_value", attrs.get("s")) == 0) or name in (
        "aten.zeros",
        "aten.new_zeros",
    )


def _is_linear(binding: Binding, scaled: Set[Atom], zeros: Set[Var], dialect: AtenDialect) -> bool:
    name, carries = calls.operator_name(binding), [atom in scaled for atom in binding.operands]
    if (schema := dialect.schemas[binding.op]) is None:
        return False
    arguments = calls.with_defaults(binding, schema)
    if name in _LINEAR_IN_FIRST or binding.op in _LINEAR_OVERLOADS:
        # A number in first place is no operand, and makes the divisor of `div` the first.
        return arguments[schema.parameters[0].name] == Slot(0) and not any(carries[1:])
    if name in _PRODUCTS:
        return sum(carries) == 1
    if name not in _COMBINATIONS:
        return False
    terms = tuple(arguments[name] for name in _TERMS if name in arguments)
    numbers = [term for term in terms if not isinstance(term, Slot | tuple)]
    atoms = calls.atoms_in(binding, terms)
    return all(n == 0 for n in numbers) and all(a in scaled or a in zeros for a in atoms)
