"""The two operators of our own that a planned graph holds under Inductor."""

from __future__ import annotations

from typing import Any

import torch
from torch._inductor import lowering

STORED = "tensorcse.stored.default"
"""A copy that is put in memory, with the formula of its operand fused into it."""
ROWS = "tensorcse.rows.default"
"""The indices from `start` on, for each row of a piece. Inductor cannot see their values."""

_LIBRARY = torch.library.Library("tensorcse", "DEF")
_LIBRARY.define("stored(Tensor self) -> Tensor", tags=[torch.Tag.pt2_compliant_tag])
_LIBRARY.impl("stored", torch.clone, "CompositeExplicitAutograd")


@lowering.register_lowering(torch.ops.tensorcse.stored.default, type_promotion_kind=None)
def _stored(value: Any) -> Any:
    (copy := lowering.clone(value)).realize()
    return copy


def _rows(piece: torch.Tensor, axis: int, start: int) -> torch.Tensor:
    return torch.arange(start, start + piece.shape[axis], device=piece.device)


_LIBRARY.define("rows(Tensor piece, int axis, SymInt start) -> Tensor")
_LIBRARY.impl("rows", _rows, "CompositeExplicitAutograd")
torch.library.register_fake("tensorcse::rows", _rows, lib=_LIBRARY)
lowering.make_fallback(torch.ops.tensorcse.rows.default)
