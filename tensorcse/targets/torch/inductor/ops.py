"""The operators of our own that a planned graph holds under Inductor."""

from typing import Any

import torch

from tensorcse.support.torch_private import V, inductor_ir, lowering

STORED = "tensorcse.stored.default"
"""A copy that is put in memory, with the formula of its operand fused into it."""
ROWS = "tensorcse.rows.default"
"""The indices from `start` on, for each row of a piece. Inductor cannot see their values."""
DENSE = "tensorcse.dense.default"
"""A copy with the strides that `clone` gives. Inductor would drop that, or lay it out anew."""
PLACED = "tensorcse.placed.default"
"""Its operand as it is. No pattern sees through it, so none moves the kernel that makes that."""
CALLED = "tensorcse.called.default"
"""A subgraph's result as it is. Lowering it mends what Inductor overlooks about that call."""

_GPU_ALIGNMENT = 16  # bytes

_LIBRARY = torch.library.Library("tensorcse", "DEF")


def _stored(value: Any) -> Any:
    (copy := lowering.clone(value)).realize()
    return copy


def _dense(value: Any) -> Any:
    strides = V.graph.current_node.meta["val"].stride()
    return inductor_ir.ExternKernel.require_exact_strides(_stored(value), strides)


def _called(result: Any) -> Any:
    item: Any = V.graph.get_buffer(result.get_name())
    (call,) = item.inputs
    body = call.subgraph.graph
    # Its kernels load 16 bytes at once from inputs that its first call had aligned. Rows 0 and 5
    # of a float32 matrix with 3 columns are 60 bytes apart, so a second call would crash. Tracing
    # cannot tell either, since Inductor may put a value inside a concatenation.
    for name, operand in zip(body.graph_input_names, call.inputs, strict=True):
        if operand.has_tensor_output() and not _is_aligned(operand):
            body.unaligned_buffers.add(name)
    # Only the outer graph's tensor constants are loaded. An int4 matmul makes one of its own.
    V.graph.constants.update(body.constants)
    V.graph.constant_reprs.update(body.constant_reprs)
    return result


_LOWERINGS = {"stored": _stored, "dense": _dense, "called": _called, "placed": lambda value: value}
for _name, _lowered in _LOWERINGS.items():
    _LIBRARY.define(f"{_name}(Tensor self) -> Tensor", tags=[torch.Tag.pt2_compliant_tag])
    _LIBRARY.impl(_name, torch.clone, "CompositeExplicitAutograd")
    _operator = getattr(torch.ops.tensorcse, _name).default
    lowering.register_lowering(_operator, type_promotion_kind=None)(_lowered)


def _is_aligned(tensor: Any) -> bool:
    name = tensor.get_name()
    layouts = [tensor.get_layout(), V.graph.get_buffer(name).get_layout()]
    while isinstance(layouts[-1], inductor_ir.NonOwningLayout):
        view = layouts[-1].view
        layouts += [view.get_layout(), V.graph.get_buffer(view.get_name()).get_layout()]
    offsets = (layout.offset * layout.dtype.itemsize for layout in layouts)
    is_multiple = V.graph.sizevars.statically_known_multiple_of
    return name not in V.graph.unaligned_buffers and all(
        is_multiple(offset, _GPU_ALIGNMENT) for offset in offsets
    )


def _rows(piece: torch.Tensor, axis: int, start: int) -> torch.Tensor:
    return torch.arange(start, start + piece.shape[axis], device=piece.device)


_LIBRARY.define("rows(Tensor piece, int axis, SymInt start) -> Tensor")
_LIBRARY.impl("rows", _rows, "CompositeExplicitAutograd")
torch.library.register_fake("tensorcse::rows", _rows, lib=_LIBRARY)
lowering.make_fallback(torch.ops.tensorcse.rows.default)
