"""Symbolic shapes of matmuls, convolutions and the other layers of a network."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from tensorcse.dialects.onnx.node import Node, Unproven, known, wrap
from tensorcse.dialects.onnx.shapes import broadcast, rule, shaped
from tensorcse.ir import sizes
from tensorcse.ir.constants import Const
from tensorcse.ir.sizes import Size
from tensorcse.ir.types import Shape, Type, static


@rule("MatMul", "MatMulInteger")
def _matmul(node: Node) -> list[Type]:
    a, b = node.shape(0), node.shape(1)
    node.facts.equate(a[-1], b[-2] if len(b) > 1 else b[0])
    shape = (*known(broadcast([a[:-2], b[:-2]])), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))
    return [Type(node.dtype() if node.op == "MatMul" else "int32", shape)]


@rule("Gemm")
def _gemm(node: Node) -> list[Type]:
    rows, inner = node.shape(0)[:: -1 if node.attr("transA") else 1]
    depth, columns = node.shape(1)[:: -1 if node.attr("transB") else 1]
    node.facts.equate(inner, depth)
    return shaped(node, (rows, columns))


@rule("Einsum")
def _einsum(node: Node) -> list[Type]:
    """Runtimes stretch a size of 1 under any letter, but onnx's inference takes the first size."""
    inputs, arrow, output = node.attr("equation", "").replace(" ", "").partition("->")
    extents: dict[str, list[Shape]] = defaultdict(list)
    for term, atom in zip(inputs.replace("...", ".").split(","), node.operands(), strict=True):
        shape = known(atom.type.shape)
        start, spanned = 0, len(shape) - len(term) + 1
        if spanned < 0 or term.count(".") > 1 or ("." not in term and spanned != 1):
            raise Unproven
        for label in term:
            stop = start + (spanned if label == "." else 1)
            extents[label].append(shape[start:stop])
            start = stop
    if not arrow:
        output = "".join(sorted(x for x in extents if x == "." or len(extents[x]) == 1))
    output = output.replace("...", ".")
    if not set(output) <= extents.keys() or ("." in extents and "." not in output):
        raise Unproven
    result: list[Size] = []
    for label in output:
        first, stretched = extents[label][0], known(broadcast(extents[label]))
        # onnx's checker would reject an annotation with another number than it infers.
        contradicts = label != "." and static(first) and static(stretched) and first != stretched
        result += (sizes.symbol(),) if contradicts else stretched
    return shaped(node, result)


class Window(NamedTuple):
    """A kernel along one spatial axis; `reach` includes its dilation."""

    reach: int
    stride: int
    before: int
    after: int


def windows(node: Node) -> list[Window]:
    if node.attr("auto_pad") not in ("NOTSET", "VALID"):
        raise Unproven
    kernel = node.attr("kernel_shape") or known(static(node.shape(1)[2:]))
    rank = len(kernel)
    pads = (node.attr("auto_pad") == "NOTSET" and node.attr("pads")) or (0,) * 2 * rank
    strides, dilations = node.attr("strides") or (1,) * rank, node.attr("dilations") or (1,) * rank
    columns = zip(kernel, dilations, strides, pads[:rank], pads[rank:], strict=True)
    return [Window((k - 1) * d + 1, stride, a, b) for k, d, stride, a, b in columns]


def _slide(node: Node, *, pooling: bool) -> Shape:
    extents = node.shape()[2:]
    if node.attr("auto_pad") in ("SAME_UPPER", "SAME_LOWER") and not pooling:
        strides = node.attr("strides") or (1,) * len(extents)
        return tuple(sizes.floordiv(n + s - 1, s) for n, s in zip(extents, strides, strict=True))
    result = []
    for size, window in zip(extents, windows(node), strict=True):
        room = size + window.before + window.after - window.reach
        # ONNX Runtime pools an input that is shorter than the kernel, but refuses to convolve it.
        divide = sizes.truncdiv if pooling and not node.facts.nonnegative(room) else sizes.floordiv
        result.append(divide(room, window.stride) + 1)
        if not pooling:
            node.facts.note_positive(result[-1])
    return tuple(result)


@rule("Conv", "ConvInteger")
def _conv(node: Node) -> list[Type]:
    x, weight = node.shape(0), node.shape(1)
    node.facts.equate(x[1], weight[1] * node.attr("group"))
    dtype = node.dtype() if node.op == "Conv" else "int32"
    return [Type(dtype, (x[0], weight[0], *_slide(node, pooling=False)))]


@rule("ConvTranspose")
def _conv_transpose(node: Node) -> list[Type]:
    if node.attr("output_shape"):
        raise Unproven
    x, kernel = node.shape(), windows(node)
    extra = node.attr("output_padding") or (0,) * len(kernel)
    extents = (
        (size - 1) * w.stride + w.reach + more - w.before - w.after
        for size, w, more in zip(x[2:], kernel, extra, strict=True)
    )
    return shaped(node, (x[0], node.shape(1)[1] * node.attr("group"), *extents))


@rule("AveragePool", "LpPool", "MaxPool")
def _pool(node: Node) -> list[Type]:
    if node.attr("ceil_mode"):
        raise Unproven
    shape = (*node.shape()[:2], *_slide(node, pooling=True))
    return [Type(node.dtype(), shape), Type("int64", shape)]


@rule("GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool")
def _global_pool(node: Node) -> list[Type]:
    return shaped(node, (size if axis < 2 else 1 for axis, size in enumerate(node.shape())))


@rule("BatchNormalization", "LayerNormalization", "DequantizeLinear", "RMSNormalization")
def _normalization(node: Node) -> list[Type]:
    if len(node.binding.defines()) > 1 or node.attr("output_dtype"):
        raise Unproven
    like_scale = node.op in ("DequantizeLinear", "RMSNormalization")
    return [Type(node.dtype(int(like_scale)), node.operand().type.shape)]


@rule("Resize")
def _resize(node: Node) -> list[Type]:
    shape = list(node.shape())
    axes = [wrap(axis, len(shape)) for axis in node.attr("axes") or range(len(shape))]
    cropped = node.attr("coordinate_transformation_mode") == "tf_crop_and_resize"
    if node.has(3) and node.shape(3) != (0,):
        if node.attr("keep_aspect_ratio_policy", "stretch") != "stretch":
            raise Unproven
        extents: list[Size] = list(node.as_sizes(3))
    else:
        scales = node.operand(1 if node.opset < 11 else 2)
        if cropped or not (isinstance(scales, Const) and scales.readable):
            raise Unproven
        extents = [
            shape[axis] * int(scale) if scale.is_integer() else sizes.symbol()
            for axis, scale in zip(axes, scales.array().tolist(), strict=True)
        ]
        if static(node.shape()[2:]) and not static(tuple(extents[2:])):
            raise Unproven  # onnx's own inference scales numbers by fractions
    for axis, extent in zip(axes, extents, strict=True):
        shape[axis] = extent
    return shaped(node, shape)


def disputed_axes(node: Node, inferred: Shape) -> list[int]:
    """Those of the result whose size in ONNX Runtime is not the one that onnx has inferred."""
    if node.op == "ConvTranspose" and node.attr("auto_pad") in ("SAME_UPPER", "SAME_LOWER"):
        # onnx adds the output padding on top of the size that SAME asks for.
        return [axis for axis, more in enumerate(node.attr("output_padding") or (), 2) if more]
    if node.op not in ("Resize", "Upsample"):
        return []
    shape = node.shape()
    axes = [wrap(axis, len(shape)) for axis in node.attr("axes") or range(len(shape))]
    if node.has(3) and node.shape(3) != (0,):
        # To keep the aspect ratio, the runtime scales no axis that is counted from the end.
        keeps_ratio = node.attr("keep_aspect_ratio_policy", "stretch") != "stretch"
        return axes if keeps_ratio and min(node.attr("axes") or (0,)) < 0 else []
    # The runtime multiplies in float32, where 10 * 0.7 is 7. In float64 it is a little less.
    return [
        axis
        for axis, scale in zip(axes, _scales(node), strict=True)
        if isinstance(size := shape[axis], int)
        and np.floor(np.float32(size) * np.float32(scale)) != inferred[axis]
    ]


def _scales(node: Node) -> list[float]:
    if (listed := node.attr("scales")) is not None:
        return list(listed)
    scales = node.operand(2 if node.op == "Resize" and node.opset >= 11 else 1)
    if not (isinstance(scales, Const) and scales.readable):
        raise Unproven
    return list(scales.array().ravel().tolist())
