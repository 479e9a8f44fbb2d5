"""Attention on a GPU hands its random state to the backward pass, even with no dropout.

No region could return that state, so a backward pass that will not read it gets zeros instead.
"""

from dataclasses import replace

import torch

from tensorcse.dialects.aten import AtenDialect, calls, layouts, tables
from tensorcse.dialects.aten.building import Builder
from tensorcse.ir.program import Atom, Binding, Function, Var, shape_of
from tensorcse.passes.lifting import rewire
from tensorcse.targets.torch.pieces import constant


def without_idle_state(joint: Function, dialect: AtenDialect) -> list[Binding]:
    out = Builder(joint.params)
    for binding in joint.bindings:
        if zeros := {atom: _zeros(atom, out) for atom in _idle_state(binding, dialect)}:
            rewire(binding := replace(binding), lambda atom: zeros.get(atom, atom))
        out.bindings.append(binding)
    read = {*joint.results, *(atom for binding in out.bindings for atom in binding.uses())}
    return [
        replace(binding, results=[v if v in read else Var(v.type) for v in binding.defines()])
        if calls.operator_name(binding) in tables.ATTENTION and len(binding.results) > 2
        else binding
        for binding in out.bindings
    ]


def _idle_state(binding: Binding, dialect: AtenDialect) -> list[Atom]:
    schema = dialect.schemas[binding.op]
    if schema is None or schema.name not in tables.ATTENTION_GRADIENTS:
        return []
    arguments = calls.with_defaults(binding, schema)
    state = arguments.get("philox_seed"), arguments.get("philox_offset")
    return calls.atoms_in(binding, state) if arguments["dropout_p"] == 0 else []


def _zeros(like: Atom, out: Builder) -> Atom:
    return out.call(
        "aten.full.default",
        like.type,
        size=shape_of(like),
        fill_value=0,
        dtype=constant(getattr(torch, str(like.type.dtype))),
        device=constant(torch.device(layouts.device(like.type))),
    )
