"""Which operand axes each result axis follows."""

import math
import sys
from collections.abc import Callable, Iterable
from fractions import Fraction

from tensorcse.dialects.aten import calls, layouts, tables
from tensorcse.dialects.aten.operators import Schema
from tensorcse.ir.axes import REGROUPED, Follow, Follows, through_broadcast
from tensorcse.ir.program import Binding, Slot
from tensorcse.ir.types import Shape

Found = dict[int, Follow | None] | None
"""By the index of an operand; those that are left out are read whole."""
Rule = Callable[["Call", int], Found]

_RULES: dict[str, Rule] = {}

SCALED_MULTIPLE = 16
"""Of the depth and the columns of a float8 matmul."""
_MULTIPLE = 8  # of columns: cuBLAS takes no others in int8, and grouped rows start at 16 bytes
_LOGSUMEXP_ROWS = 32  # efficient attention pads it to a multiple of these


class Call:
    """A binding's arguments by name. `result` is the shape of its first result."""

    def __init__(self, binding: Binding, schema: Schema) -> None:
        self.binding, self.name = binding, schema.name
        self.arguments = calls.with_defaults(binding, schema)
        self.result = binding.defines()[0].type.shape or ()
        self.source = self.shape(Slot(0)) if binding.operands else ()

    def shape(self, slot: Slot) -> Shape:
        atom = self.binding.operands[slot.index]
        return (atom and atom.type.shape) or ()

    def numbers(self, *names: str, count: int = 1) -> tuple[int, ...] | None:
        """The first of these arguments that is given, if it is static. One stands for `count`."""
        given = (self.arguments.get(name) for name in names)
        value = next((each for each in given if each not in (None, ())), ())
        items = value if isinstance(value, tuple) else (value,)
        if not all(isinstance(item, int) for item in items):
            return None
        return items * count if len(items) == 1 else items

    def axes(self, rank: int) -> list[int] | None:
        named = self.numbers("dim", "dims")
        return [axis % rank for axis in named] if named and rank else None

    def broadcast(self, indices: Iterable[int], axis: int, result: Shape | None = None) -> Found:
        chosen = list(indices)
        shapes = [self.shape(Slot(index)) for index in chosen]
        found = through_broadcast(shapes, self.result if result is None else result, axis)
        return None if found is None else dict(zip(chosen, found, strict=True))

    def slots(self, *names: str) -> list[int]:
        return list(calls.slots(tuple(map(self.arguments.get, names))))


def follows(binding: Binding, schema: Schema, axis: int) -> Follows | None:
    results = binding.defines()
    # Statistics and random state come in other shapes or as None. That is fine unless it is taken.
    taken = [*results[:1], *(var for var in results if var.origin is not None)]
    if not results or any(atom.type.shape is None for atom in (*binding.uses(), *taken)):
        return None
    extents = [(var.type.shape or ())[axis : axis + 1] for var in results]
    for var, extent in zip(results[1:], extents[1:], strict=True):
        if var.origin is not None and (extent != extents[0] or "batch_norm" in schema.name):
            return None
    rule = _pointwise if tables.is_pointwise(schema) else _RULES.get(schema.name)
    found = rule(Call(binding, schema), axis) if rule and extents[0] else None
    return None if found is None else [found.get(i) for i in range(len(binding.operands))]


def _rule(*groups: Iterable[str]) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update((name, rule) for group in groups for name in group)
        return rule

    return register


def _aten(names: str) -> frozenset[str]:
    return tables.names("aten", names)


def _pointwise(call: Call, axis: int) -> Found:
    found = call.broadcast(range(len(call.binding.operands)), axis)
    return found if found and any(found.values()) else None


@_rule(tables.FILLS)
def _fill(call: Call, axis: int) -> Found:
    return {}


@_rule(_aten("expand"))
def _expand(call: Call, axis: int) -> Found:
    return call.broadcast([0], axis)


@_rule(tables.RESHAPES, _aten("flatten"))
def _reshape(call: Call, axis: int) -> Found:
    return None if "dtype" in call.arguments else {0: REGROUPED}


@_rule(_aten("permute t transpose"))
def _permute(call: Call, axis: int) -> Found:
    rank = len(call.result)
    if call.name == "aten.permute":
        order = call.axes(rank)
        return None if order is None else {0: Follow(order[axis])}
    a, b = (call.arguments.get(name, default) % rank for name, default in _TRANSPOSED)
    return {0: Follow({a: b, b: a}.get(axis, axis))}


_TRANSPOSED = ("dim0", 0), ("dim1", -1)


@_rule(_aten("stack unsqueeze"))
def _new_axis(call: Call, axis: int) -> Found:
    added = call.axes(len(call.result))
    if added is None or axis in added:
        return None
    return dict.fromkeys(call.slots("self", "tensors"), Follow(axis - (axis > added[0])))


@_rule(tables.REDUCTIONS, _aten("select squeeze unbind"))
def _dropped_axes(call: Call, axis: int) -> Found:
    rank = len(call.source)
    if (dropped := call.axes(rank)) is None:
        return None
    if len(call.result) == rank:
        return None if axis in dropped else {0: Follow(axis)}
    kept = [each for each in range(rank) if each not in dropped]
    return {0: Follow(kept[axis])} if len(kept) == len(call.result) else None


@_rule(
    _aten("_log_softmax _safe_softmax _softmax log_softmax softmax cumprod cumsum logcumsumexp"),
    _aten("cat chunk flip glu narrow slice split split_with_sizes"),
)
def _along_other_axes(call: Call, axis: int) -> Found:
    tensors, rank = call.slots("self", "tensors"), len(call.result)
    busy = call.axes(rank)
    if busy is None or any(len(call.shape(Slot(index))) != rank for index in tensors):
        return None
    ends = [call.arguments.get(name) for name in ("start", "end", "step")]
    takes_all = ends[0] in (None, 0) and ends[1] in (None, sys.maxsize) and ends[2] == 1
    return dict.fromkeys(tensors, Follow(axis)) if takes_all or axis not in busy else None


@_rule(_aten("tril triu"))
def _per_matrix(call: Call, axis: int) -> Found:
    return {0: Follow(axis)} if axis < len(call.result) - 2 else None


@_rule(_aten("_fused_rms_norm layer_norm native_layer_norm rms_norm"))
def _layer_norm(call: Call, axis: int) -> Found:
    leading = len(call.result) - len(call.arguments["normalized_shape"])
    return {0: Follow(axis)} if axis < leading else None


@_rule(_aten("_native_batch_norm_legit_no_training batch_norm native_batch_norm"))
def _batch_norm(call: Call, axis: int) -> Found:
    return None if axis == 1 or call.arguments.get("training") else {0: Follow(axis)}


@_rule(_aten("group_norm native_group_norm"))
def _per_sample(call: Call, axis: int) -> Found:
    return {0: Follow(0)} if axis == 0 else None


@_rule(tables.MATMULS)
def _matmul(call: Call, axis: int) -> Found:
    left, right = call.slots(*tables.MATMULS[call.name])
    ranks, back = [len(call.shape(Slot(i))) for i in (left, right)], len(call.result) - axis
    found = call.broadcast(set(range(len(call.binding.operands))) - {left, right}, axis)
    if found is None or min(ranks) < 2:
        return None
    if call.name == "aten.linear":
        return found | ({right: Follow(0)} if back == 1 else {left: Follow(axis)})
    if back <= 2:
        return found | (
            {right: Follow(ranks[1] - 1)} if back == 1 else {left: Follow(ranks[0] - 2)}
        )
    batches = call.broadcast([left, right], axis)
    return batches and found | batches


@_rule(_aten("_int_mm"))
def _integer_matmul(call: Call, axis: int) -> Found:
    multiple = _MULTIPLE if layouts.is_on_gpu(call.binding.defines()[0].type) else 1
    return {0: Follow(0)} if axis == 0 else {1: Follow(1, multiple=multiple)}


@_rule(tables.PACKED_MATMULS)
def _packed_matmul(call: Call, axis: int) -> Found:
    return {0: Follow(0)} if (axis, len(call.source)) == (0, 2) else None


@_rule(tables.SCALED_MATMULS)
def _scaled_matmul(call: Call, axis: int) -> Found:
    if not has_plain_scales(call):
        return None
    if axis == 0:
        found = call.broadcast(call.slots("self", "scale_a"), axis, (call.result[0], 1))
    else:
        found = call.broadcast(call.slots("scale_b", "bias"), axis)
    if found is None or any(len(call.shape(Slot(i))) > 1 for i in call.slots("bias")):
        return None
    return found | ({1: Follow(1, multiple=SCALED_MULTIPLE)} if axis else {})


def has_plain_scales(call: Call) -> bool:
    """One for each tensor, or for each row and column. Those of blocks are padded and swizzled."""
    scales = calls.atoms_in(call.binding, (call.arguments["scale_a"], call.arguments["scale_b"]))
    if [atom.type.dtype for atom in scales] != ["float32"] * 2:
        return False
    rows, columns = call.result
    shapes = [atom.type.shape or () for atom in scales]
    is_single = all(size == 1 for shape in shapes for size in shape)
    # A recipe is given as the number of a `ScalingType`: 0 for a tensor, 1 for rows.
    recipes = {*call.arguments.get("recipe_a", ()), *call.arguments.get("recipe_b", ())}
    is_plain = recipes <= {0, 1} and not call.arguments.get("contraction_dim")
    return is_plain and (is_single or shapes == [(rows, 1), (1, columns)])


@_rule(_aten("_grouped_mm"))
def _grouped_matmul(call: Call, axis: int) -> Found:
    left, right = (len(call.shape(Slot(index))) for index in (0, 1))
    back = len(call.result) - axis
    if call.slots("bias"):
        return None
    if back == 3:
        return dict.fromkeys((0, 1), Follow(0)) if left == 3 else None
    if back == 1:
        return None if left > right else {1: Follow(right - 1, multiple=_MULTIPLE)}
    if left < right:
        return {0: Follow(0, unbroken=True)} if may_split_groups(call, 0, 0) else None
    return {0: Follow(left - 2, multiple=_MULTIPLE)}


def may_split_groups(call: Call, index: int, axis: int) -> bool:
    """Along the axis that is innermost in memory, each group has to be a multiple of 16 bytes."""
    atom = call.binding.operands[index]
    layout = atom and atom.type.layout
    return isinstance(layout, layouts.Strided) and layout.strides[axis] != 1


@_rule(tables.ATTENTION)
def _attention(call: Call, axis: int) -> Found:
    back, masks = len(call.result) - axis, call.slots("attn_mask", "attn_bias")
    if back == 1 or (back == 2 and call.arguments["is_causal"]):  # its mask counts from row 0
        return None
    output, *extras = call.binding.defines()
    taken = {var.type.dtype for var in extras if var.origin is not None}
    if output.type.dtype == "float64" and "float32" in taken:
        return None  # PyTorch 2.11 traces the logsumexp as float32, and its kernel gives float64
    if call.slots("q_descale", "k_descale", "v_descale"):
        return None
    if any(var.origin is not None for var in extras[1:]):
        return None  # random state and lengths describe the whole call
    query, *others = call.slots("query", "key", "value")
    # With fewer key heads than query heads, one key head would serve all those of a piece.
    if back > 2 and any(call.shape(Slot(i))[:-2] != call.result[:-2] for i in (query, *others)):
        return call.broadcast([query, *others, *masks], axis) if back > 3 else None
    found = call.broadcast([query, *masks, *(others if back > 2 else ())], axis)
    if found and back == 2 and "efficient" in call.name and call.arguments["compute_log_sumexp"]:
        found[query] = Follow(axis, multiple=_LOGSUMEXP_ROWS)
    return found


@_rule(tables.ATTENTION_GRADIENTS)
def _attention_gradient(call: Call, axis: int) -> Found:
    if call.arguments["dropout_p"] != 0:  # the mask is drawn again, by each element's position
        return None
    if call.slots("cum_seq_q", "cum_seq_k"):  # sequences of several lengths, packed in one
        return None
    rows = call.slots("grad_out", "grad_out_", "query", "key", "value", "out", "logsumexp")
    if axis > 1 or len({call.shape(Slot(i))[axis : axis + 1] for i in rows}) != 1:
        return None
    masks = call.broadcast(call.slots("attn_mask", "attn_bias"), axis)
    return None if masks is None else dict.fromkeys(rows, Follow(axis)) | masks


@_rule(_aten("_log_softmax_backward_data _softmax_backward_data"))
def _softmax_gradient(call: Call, axis: int) -> Found:
    busy = call.axes(len(call.result))
    return None if busy is None or axis in busy else dict.fromkeys((0, 1), Follow(axis))


@_rule(_aten("nll_loss_backward"))
def _loss_gradient(call: Call, axis: int) -> Found:
    per_row = ["self", "target"]
    if call.arguments["reduction"] == 0:
        per_row.append("grad_output")
    return (
        dict.fromkeys(call.slots(*per_row), Follow(0))
        if (axis, len(call.result)) == (0, 2)
        else None
    )


@_rule(_aten("scatter scatter_add"))
def _scatter(call: Call, axis: int) -> Found:
    tensors, busy = call.slots("self", "index", "src"), call.axes(len(call.result))
    alike = all(call.shape(Slot(i))[axis : axis + 1] == (call.result[axis],) for i in tensors)
    return dict.fromkeys(tensors, Follow(axis)) if busy and alike and axis not in busy else None


@_rule(_aten("select_scatter slice_scatter"))
def _overlay(call: Call, axis: int) -> Found:
    busy, (source,) = call.axes(len(call.result)), call.slots("src")
    if busy is None or axis in busy:
        return None
    dropped = call.name == "aten.select_scatter" and axis > busy[0]
    return {0: Follow(axis), source: Follow(axis - dropped)}


@_rule(_aten("embedding"))
def _embedding(call: Call, axis: int) -> Found:
    return {1: Follow(axis)} if axis < len(call.result) - 1 else {0: Follow(1)}


@_rule(_aten("gather index_select"))
def _gather(call: Call, axis: int) -> Found:
    (index,), looked_up = call.slots("index"), call.axes(len(call.source))
    if looked_up is None or not call.shape(Slot(index)):
        return None
    if call.name == "aten.index_select":
        return {index: Follow(0)} if axis in looked_up else {0: Follow(axis)}
    if axis in looked_up:
        return {index: Follow(axis)}
    return (
        dict.fromkeys((0, index), Follow(axis)) if call.source[axis] == call.result[axis] else None
    )


@_rule(_aten("_unsafe_index index"))
def _index(call: Call, axis: int) -> Found:
    indices, places = call.slots("indices"), call.arguments["indices"]
    indexed = [place for place, index in enumerate(places) if index is not None]
    dtypes = {atom.type.dtype for atom in calls.atoms_in(call.binding, places)}
    if not indexed or indexed[-1] - indexed[0] >= len(indexed) or dtypes - {"int32", "int64"}:
        return None
    end = len(call.result) - len(call.source) + indexed[-1] + 1
    if indexed[0] <= axis < end:
        return call.broadcast(indices, axis, call.result[:end])
    return {0: Follow(axis if axis < end else axis - end + indexed[-1] + 1)}


@_rule(_aten("constant_pad_nd pad"))
def _pad(call: Call, axis: int) -> Found:
    widths, place = call.numbers("pad"), 2 * (len(call.result) - 1 - axis)
    if widths is None or call.arguments.get("mode", "constant") != "constant":
        return None
    own = widths[place : place + 2] or (0,)
    return {0: Follow(axis, margin=max(own))} if min(own) >= 0 else None


@_rule(tables.CONVOLUTIONS)
def _convolution(call: Call, axis: int) -> Found:
    kernel = call.shape(Slot(1))[2:]
    place = axis - len(call.result) + len(kernel)
    if place < 0:
        return {0: Follow(0)} if place == -2 else None
    if not call.arguments.get("transposed"):
        return _window(call, axis, len(kernel), "stride")
    names = ("stride", "padding", "dilation", "output_padding")
    given = [each[place] for name in names if (each := call.numbers(name, count=len(kernel)))]
    if len(given) < len(names) or not isinstance(extent := kernel[place], int):
        return None
    stride, padding, dilation, extra = given
    reach = max(dilation * (extent - 1) - padding + extra, 0)
    return {0: Follow(axis, Fraction(1, stride), math.ceil(reach / stride))}


@_rule(tables.POOLS)
def _pool(call: Call, axis: int) -> Found:
    count = tables.POOLS[call.name] or len(call.arguments["kernel_size"])
    if any(var.origin is not None for var in call.binding.defines()[1:]):
        return None  # positions count from the start of a piece
    if axis < len(call.result) - count:
        return {0: Follow(axis)}
    return _window(call, axis, count, "stride", "kernel_size")


def _window(call: Call, axis: int, count: int, *stride_names: str) -> Found:
    strides, padding = (
        call.numbers(*stride_names, count=count),
        call.numbers("padding", count=count),
    )
    if not strides or not padding:
        return None
    place = axis - len(call.result)
    overhang = strides[place] - 1 if call.arguments.get("ceil_mode") else 0
    return {0: Follow(axis, Fraction(strides[place]), padding[place] + overhang)}


@_rule(_aten("_adaptive_avg_pool2d adaptive_avg_pool2d"))
def _per_plane(call: Call, axis: int) -> Found:
    return {0: Follow(axis)} if axis < len(call.result) - 2 else None


@_rule(tables.UPSAMPLING)
def _upsample(call: Call, axis: int) -> Found:
    if _kernels_disagree(call):
        return None
    if axis < 2:
        return {0: Follow(axis)}
    factors = call.arguments.get("scale_factors")
    if not factors or call.arguments.get("align_corners"):
        return None
    # Only a power of two gives source positions that round alike in every piece.
    if (factor := factors[axis - 2]) not in (1, 2, 4, 8, 16):
        return None
    return {0: Follow(axis, Fraction(1, int(factor)), tables.UPSAMPLING[call.name])}


def _kernels_disagree(call: Call) -> bool:
    """Some kernels ignore a factor that rounds to the same or the double size; others apply it.

    Which one runs depends on shape and strides, so a piece may get another than the whole.
    """
    singly = (value for name, value in call.arguments.items() if name.startswith("scales"))
    factors = call.arguments.get("scale_factors") or tuple(singly)
    for factor, before, after in zip(factors, call.source[2:], call.result[2:], strict=False):
        if factor is None:
            continue
        if not isinstance(factor, int | float):
            return True
        if isinstance(before, int) and isinstance(after, int):
            if after in (before, 2 * before) and after != before * factor:
                return True
        elif factor > 1 and factor % 1:
            return True
    return False
