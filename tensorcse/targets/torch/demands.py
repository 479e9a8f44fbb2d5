"""What library kernels demand of a call on pieces, beyond the right shapes.

The whole tensors met these demands. A slice may not, and most kernels do not check.
"""

from dataclasses import replace

import torch

from tensorcse.dialects.aten import calls, layouts, tables
from tensorcse.dialects.aten.building import Builder
from tensorcse.dialects.aten.operators import read_schema
from tensorcse.ir import sizes
from tensorcse.ir.axes import Cut
from tensorcse.ir.program import Atom, Binding, Function, Var
from tensorcse.ir.regions import Region, cut_of
from tensorcse.ir.sizes import Size
from tensorcse.ir.types import Type
from tensorcse.targets.torch.windows import Window, reading_all

_DENSE = {
    "aten.native_layer_norm_backward": ("mean", "rstd"),
    "aten._fused_rms_norm_backward": ("rstd",),
    "aten._scaled_dot_product_flash_attention_backward": ("logsumexp",),
    "aten._scaled_dot_product_efficient_attention_backward": ("out",),
    # cuDNN's cached plans are told apart by the strides of query, key, value and bias alone.
    "aten._scaled_dot_product_cudnn_attention_backward": ("grad_out", "out", "logsumexp"),
    **dict.fromkeys(tables.SCALED_MATMULS, ("scale_a", "scale_b")),
    **dict.fromkeys(tables.PACKED_MATMULS, ("self", "inp")),
}
"""The operands that are read as if they had no gaps, and on a GPU were aligned."""
_ALIGNED = {
    "aten._scaled_dot_product_cudnn_attention": ("attn_bias",),
    "aten._scaled_dot_product_cudnn_attention_backward": ("attn_bias",),
    "aten._int_mm": ("self",),
}
"""Those whose strides are free, so that a slice of them may start at any address."""

_COPY = "aten.clone.default"
_GPU_ALIGNMENT = 16  # bytes
_TOO_FEW_ROWS = 16  # for cuBLAS's matmul of integers


def met(members: Function, region: Region, window: Window, out: Builder) -> Function:
    """A region's body on one window, with the copies and the like that kernels need.

    `out` gets the calls that differ from one window to the next.
    """
    pairs = zip(members.bindings, region.body.bindings, strict=True)
    bindings = [each for piece, whole in pairs for each in _calls(piece, whole, window, out)]
    return reading_all(bindings, members.results)


def is_copy(binding: Binding) -> bool:
    """Whether `met` made it, so that it must not be dropped."""
    return binding.op == _COPY and binding.origin is None


def _calls(piece: Binding, whole: Binding, window: Window, out: Builder) -> list[Binding]:
    name, own = calls.operator_name(whole), Builder([])
    if name in _DENSE or name in _ALIGNED:
        operands = list(piece.operands)
        for index in _unfit_operands(whole, window):
            atom = operands[index]
            assert atom is not None
            own.bindings.append(Binding(_COPY, (atom,), [copy := Var(atom.type)], {}))
            operands[index] = copy
        piece = replace(piece, operands=tuple(operands))
    if name in tables.ATTENTION:  # its random state and the like have no rows, and are not read
        is_empty = any(0 in (var.type.shape or ()) for var in whole.defines()[1:2])
        piece = replace(piece, results=piece.results[: 1 if is_empty else 2])
    elif name == "aten._grouped_mm":
        piece = _with_own_offsets(piece, cut_of(whole.operands[0]), window, out)
    elif name == "aten._int_mm" and _has_too_few_rows(piece):
        return _padded(piece, own)
    return [*own.bindings, piece]


def dense_and_aligned(binding: Binding) -> tuple[set[int], set[int]]:
    """The indices of the operands that have to be the one, and the other."""
    schema = read_schema(binding.op)
    assert schema is not None
    given = calls.given_arguments(binding, schema)
    dense, aligned = (
        set(calls.slots(tuple(map(given.get, table.get(schema.name, ())))))
        for table in (_DENSE, _ALIGNED)
    )
    return dense, aligned


def _unfit_operands(member: Binding, window: Window) -> list[int]:
    (dense, aligned), unfit = dense_and_aligned(member), []
    for index in sorted(dense | aligned):
        cut = cut_of(atom := member.operands[index])
        if atom is None or cut is None:
            continue
        if (index in dense and _has_gaps(atom, cut)) or _is_misaligned(atom, cut, window):
            unfit.append(index)
    return unfit


def _stride(atom: Atom, cut: Cut) -> Size | None:
    """From one row of a piece to the next, if a piece is one run of rows."""
    layout = atom.type.layout
    if not isinstance(layout, layouts.Strided) or cut.outer != 1:
        return None
    return layout.strides[cut.axis]


def _has_gaps(atom: Atom, cut: Cut) -> bool:
    shape = atom.type.shape or ()
    return _stride(atom, cut) != sizes.product((*shape[: cut.axis], *shape[cut.axis + 1 :]))


def _is_misaligned(atom: Atom, cut: Cut, window: Window) -> bool:
    if not layouts.is_on_gpu(atom.type):
        return False
    if (stride := _stride(atom, cut)) is None:
        return True
    step = stride * window.rows(1, cut) * getattr(torch, str(atom.type.dtype)).itemsize
    return sizes.exact_quotient(step, _GPU_ALIGNMENT) is None


def _with_own_offsets(piece: Binding, cut: Cut | None, window: Window, out: Builder) -> Binding:
    """Groups that end at rows 3, 9 and 12 end at 0, 4 and 5 in a piece of rows 5 to 10."""
    left, right, *_ = (atom.type.shape or () for atom in piece.uses())
    if cut is None or len(left) != 2 or cut.axis != (1 if len(right) == 2 else 0):
        return piece
    *factors, ends = piece.uses()
    start = out.number(window.rows(window.lead, cut))
    ends = out.call("aten.sub.Tensor", ends.type, self=ends, other=start)
    ends = out.call("aten.clamp_min.default", ends.type, self=ends, min=0)
    ends = out.call("aten.clamp_max.default", ends.type, self=ends, max=out.number(left[cut.axis]))
    return replace(piece, operands=(*factors, ends))


def _has_too_few_rows(matmul: Binding) -> bool:
    type = matmul.defines()[0].type
    return layouts.is_on_gpu(type) and sizes.bounds((type.shape or ())[0])[0] <= _TOO_FEW_ROWS


def _padded(matmul: Binding, own: Builder) -> list[Binding]:
    def longer(type: Type) -> Type:
        rows, columns = type.shape or ()
        return type._replace(shape=(rows + _TOO_FEW_ROWS, columns))

    (left, right), (result,) = matmul.uses(), matmul.defines()
    widths = [0, 0, 0, _TOO_FEW_ROWS]
    left = own.call("aten.constant_pad_nd.default", longer(left.type), self=left, pad=widths)
    padded = own.call(matmul.op, longer(result.type), self=left, mat2=right)
    own.call("aten.slice.Tensor", self=padded, dim=0, start=0, end=-_TOO_FEW_ROWS)
    own.bindings[-1].results = [result]
    return own.bindings
