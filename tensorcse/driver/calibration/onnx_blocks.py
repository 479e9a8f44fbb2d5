"""Random ONNX programs: single operators of every common kind, and layers that combine them."""

import math
import random
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tensorcse.driver.calibration.random_plans import log_uniform

_FLOPS, _ELEMENTS = 1.5e11, 1e9  # roughly, in a second; they only set the sizes
_MOST_ELEMENTS = 48 << 20
_FLOAT, _INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64


class Free(int):
    """A size that a model would leave dynamic."""


@cache
def _noise() -> np.typing.NDArray[np.float32]:
    return np.random.default_rng(0).standard_normal(1 << 20, np.float32)


class Block:
    """`seconds` is about how long the program should run."""

    def __init__(self, rng: random.Random, seconds: float) -> None:
        self.rng, self.seconds, self._dynamic = rng, seconds, rng.random() < 0.8
        self.graph = helper.make_graph([], "probe", [], [])
        self.feeds: dict[str, Any] = {}

    def op(self, op: str, *operands: Any, count: int = 1, **attrs: Any) -> Any:
        names = [each if isinstance(each, str) else self.constant(each) for each in operands]
        results = [f"v{len(self.graph.node)}_{index}" for index in range(count)]
        self.graph.node.append(helper.make_node(op, names, results, **attrs))
        return results if count > 1 else results[0]

    def constant(self, value: Any) -> str:
        array = np.float32(value) if isinstance(value, float) else np.asarray(value)
        name = f"c{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
        return name

    def weight(self, *shape: int, fan_in: int = 1) -> str:
        start = len(self.graph.initializer)  # equal weights would be stored once
        return self.constant(np.resize(_noise()[start:], shape) * np.float32(fan_in**-0.5))

    def input(self, *shape: int, below: int | None = None) -> str:
        """Normal values, or indices `below` a bound. Real masks and indices come in runs."""
        array: Any = np.resize(_noise(), shape)
        if below is not None:
            row = np.sort((np.abs(_noise()[: shape[-1]]) * 1e6).astype(np.int64) % below)
            array = np.resize(row, shape)
        self.feeds[name := f"x{len(self.feeds)}"] = array
        dims = [f"n{n}" if isinstance(n, Free) and self._dynamic else int(n) for n in shape]
        dtype = _FLOAT if below is None else _INT64
        self.graph.input.append(helper.make_tensor_value_info(name, dtype, dims))
        return name

    def width(self, low: int, high: int) -> int:
        step = self.rng.choice([1, 8, 16, 32, 64, 64, 64])
        step = min(step, 1 << int(math.log2(size := log_uniform(self.rng, low, high))))
        return round(size / step) * step

    def rows(self, flops_per_row: float = 0, elements_per_row: float = 1) -> int:
        each = flops_per_row / _FLOPS + elements_per_row / _ELEMENTS
        return max(1, int(min(self.seconds / each, _MOST_ELEMENTS / elements_per_row)))

    def split(self, rows: int) -> tuple[Free, Free]:
        batch = min(rows, self.rng.choice([1, 1, 1, 2, 3, 8, 16]))
        return Free(batch), Free(rows // batch)

    def shape(self, rank: int = 0) -> tuple[int, ...]:
        """Like tokens, like attention's scores or an image, or like heads."""
        kind, elements = 0 if rank == 3 else self.rng.choice([0, 0, 1, 1, 2]), self.rows()
        if kind == 1:
            planes = self.rng.choice([1, 4, 8, 12, 64, 256])
            side = Free(max(2, int((elements / planes) ** 0.5)))
            return Free(1), planes, side, side
        last = (
            self.width(4, 256) if kind else self.width(16 if self.rng.random() < 0.9 else 2, 8192)
        )
        batch, rows = self.split(self.rows(0, last))
        if kind == 0:
            return (batch, rows, last) if self.rng.random() < 0.8 else (batch, last, rows)
        middle = min(rows, self.width(2, 64))
        return batch, middle, Free(rows // middle), last

    def linear(self, x: str, depth: int, width: int) -> str:
        y: str = self.op("MatMul", x, self.weight(depth, width, fan_in=depth))
        return y if self.rng.random() < 0.3 else self.op("Add", self.weight(width), y)

    def activation(self, x: str) -> Any:
        kind, op = self.rng.randrange(6), self.op
        if kind == 0:
            curve = op("Erf", op("Div", x, 2**0.5))
            return op("Mul", op("Mul", x, op("Add", curve, 1.0)), 0.5)
        if kind == 1:
            cubic = op("Add", x, op("Mul", op("Pow", x, 3.0), 0.044715))
            curve = op("Tanh", op("Mul", cubic, math.sqrt(2 / math.pi)))
            return op("Mul", op("Mul", x, 0.5), op("Add", curve, 1.0))
        if kind == 2:
            return op("Mul", x, op("Sigmoid", x))
        return op(self.rng.choice(["Relu", "Relu", "Relu", "LeakyRelu", "Tanh", "Gelu"]), x)

    def norm(self, x: str, width: int) -> Any:
        kind, op = self.rng.randrange(5), self.op
        if kind < 2:
            return op("LayerNormalization", x, self.weight(width), self.weight(width))
        x = op("Sub", x, op("ReduceMean", x, [-1])) if kind == 2 else x
        root = op("Sqrt", op("Add", op("ReduceMean", op("Pow", x, 2.0), [-1]), 1e-5))
        if kind == 2:
            return op("Add", op("Mul", op("Div", x, root), self.weight(width)), self.weight(width))
        inverse = op("Div", 1.0, root) if kind == 3 else op("Reciprocal", root)
        return op("Mul", self.weight(width), op("Mul", x, inverse))

    def convolution(self, x: str, depth: int, width: int, window: list[int], **attrs: Any) -> Any:
        depth //= attrs.get("group", 1)
        weight = self.weight(width, depth, *window, fan_in=depth * math.prod(window))
        pads = [size // 2 * attrs.get("dilations", [1])[0] for size in window] * 2
        return self.op("Conv", x, weight, self.weight(width), pads=pads, **attrs)

    def image(
        self, channels: int, flops_per_pixel: float, elements_per_pixel: int, rank: int
    ) -> str:
        batch, pixels = self.split(self.rows(flops_per_pixel, elements_per_pixel))
        side = Free(max(4, int(pixels ** (1 / rank))))
        return self.input(batch, channels, *[side] * rank)


def _unary(b: Block) -> Any:
    x = b.input(*b.shape())
    plain = "Abs Clip Cos Erf Exp Floor Gelu HardSigmoid HardSwish LeakyRelu Neg Relu Sigmoid Sign"
    op = b.rng.choice([*plain.split(), "Sin", "Softplus", "Tanh", "Log", "Sqrt", "Reciprocal"])
    return b.op(op, b.op("Abs", x) if op in ("Log", "Sqrt") else x)


def _stretched(b: Block, shape: tuple[int, ...]) -> list[int]:
    keep = b.rng.choice([0.0, 0.5, 0.5, 1.0, 1.0, None])
    if keep is None:  # a mask for all heads
        return [1 if axis == 1 else size for axis, size in enumerate(shape)]
    return [size if b.rng.random() < keep else 1 for size in shape]


def _binary(b: Block) -> Any:
    shape, below = b.shape(), b.rng.choice([None, None, None, 100])
    op = b.rng.choice("Add Add Add Mul Mul Sub Div Max Min Less Equal Greater Pow".split())  # noqa: SIM905
    x, y = b.input(*shape, below=below), b.input(*_stretched(b, shape), below=below)
    if op in ("Div", "Pow"):
        y = (
            b.input(*_stretched(b, shape))
            if op == "Div"
            else b.constant(b.rng.choice([2.0, 3.0, 1.5]))
        )
        x = b.op("Cast", x, to=_FLOAT) if below else x
    result = b.op(op, x, y)
    if op in ("Less", "Equal", "Greater") and b.rng.random() < 0.5:
        return b.op(b.rng.choice(["And", "Or"]), result, b.op("Not", result))
    return result


def _mask(b: Block, *shape: int) -> Any:
    return b.op(
        "Cast", b.input(*shape, below=b.rng.choice([2, 1000, 1000])), to=onnx.TensorProto.BOOL
    )


def _select(b: Block) -> Any:
    shape, below = b.shape(), b.rng.choice([None, None, 100])
    other = b.rng.choice([b.input(*_stretched(b, shape), below=below), 7 if below else -1e4])
    sides = [b.input(*shape, below=below), other]
    return b.op("Where", _mask(b, *_stretched(b, shape)), *b.rng.sample(sides, 2))


def _cast(b: Block) -> Any:
    below = b.rng.choice([None, 100])
    kinds = [onnx.TensorProto.BOOL, onnx.TensorProto.INT32, _FLOAT if below else _INT64]
    return b.op("Cast", b.input(*b.shape(), below=below), to=b.rng.choice(kinds))


def _reduction(b: Block) -> Any:
    shape = b.shape()
    x, axis = b.input(*shape), b.rng.choice([-1] * 7 + [1])
    match b.rng.randrange(8):
        case 0 | 1 | 6:
            return b.op(b.rng.choice(["Softmax", "Softmax", "Softmax", "LogSoftmax"]), x, axis=axis)
        case 2:
            return b.norm(x, shape[-1])
        case 3:
            return b.op("InstanceNormalization", x, b.weight(shape[1]), b.weight(shape[1]))
        case 4:
            return b.op("CumSum", x, axis) if b.rng.random() < 0.5 else b.op("ArgMax", x, axis=axis)
        case 5:
            return b.activation(x)
    return b.op(b.rng.choice(["ReduceMean", "ReduceSum", "ReduceMax", "ReduceL2"]), x, [axis])


def _transpose(b: Block) -> Any:
    shape, below = b.shape(), b.rng.choice([None] * 7 + [100])
    orders = [[0, 2, 1], [1, 0, 2], [2, 0, 1]] if len(shape) == 3 else []
    orders = orders or [[0, 2, 1, 3], [0, 2, 3, 1], [0, 1, 3, 2], [0, 3, 1, 2], [1, 0, 3, 2]]
    return b.op("Transpose", b.input(*shape, below=below), perm=b.rng.choice(orders))


def _movement(b: Block) -> Any:
    shape, below = b.shape(), b.rng.choice([None, None, None, 100])
    axis, small = b.rng.randrange(1, len(shape)), _stretched(b, shape)
    match b.rng.randrange(8):
        case 0:
            return b.op("Expand", b.input(*small, below=below), shape)
        case 1:
            return b.op(
                "Tile", b.input(*small), [n // k for n, k in zip(shape, small, strict=True)]
            )
        case 2:
            return b.op("Concat", *(b.input(*shape) for _ in range(2)), axis=axis)
        case 3:
            return b.op("Slice", b.input(*shape), [0], [max(1, shape[axis] // 2)], [axis])
        case 4 if shape[axis] > 8:
            return b.op("Split", b.input(*shape), count=3, axis=axis, num_outputs=3)
        case 5:
            return b.op("Pad", b.input(*shape), [int(i == axis) for i in range(len(shape))] * 2)
        case 6:
            return b.op("Trilu", b.input(*shape, below=below))
    return b.op("ConstantOfShape", b.op("Shape", b.input(*shape)))


def _lookup(b: Block) -> Any:
    shape = b.shape(3)
    entries, axis = (
        b.width(8, max(9, min(30000, 2_000_000 // shape[-1]))),
        b.rng.choice([1, 2, 2, 2]),
    )
    match b.rng.randrange(4):
        case 0:
            return b.op("Gather", b.weight(entries, shape[-1]), b.input(*shape[:2], below=entries))
        case 1:
            return b.op(
                "Gather", b.input(*shape), b.input(shape[axis], below=shape[axis]), axis=axis
            )
        case 2:
            return b.op("Gather", b.input(entries), b.input(*shape, below=entries))
    return b.op("GatherElements", b.input(*shape), b.input(*shape, below=shape[axis]), axis=axis)


def _sizes(b: Block) -> Any:
    """Operators on a few integers, which cost only their launch."""
    x = b.input(Free(2), Free(b.width(2, 64)), 8)
    y = b.input(2, below=9)
    for _ in range(b.rng.randint(1, 40)):
        part = b.op("Unsqueeze", b.op("Gather", y, 1), [0])
        y = b.op("Concat", b.op("Slice", b.op("Shape", x), [0], [1]), part, axis=0)
        y = b.op(b.rng.choice(["Add", "Mul", "Sub", "Max"]), y, b.input(2, below=2))
        x = b.op("Reshape", b.op("Neg", x), [0, 0, 2, -1] if len(b.graph.node) % 2 else [0, 0, -1])
    return [x, b.op("Range", 0, b.op("Gather", b.op("Shape", x), 1), 1), y]


def _matmul(b: Block) -> Any:
    depth, width = b.width(16, 3072), b.width(16, 4096)
    if b.rng.random() < 0.1:
        depth, width = b.width(64, 512), b.width(4096, 32000)
    shape = b.split(b.rows(2 * depth * width, depth + width))
    match b.rng.randrange(8):
        case 0:
            weight, x = b.weight(width, depth, fan_in=depth), b.input(Free(math.prod(shape)), depth)
            return b.op("Gemm", x, weight, b.weight(width), transB=1)
        case 1:
            x, scale, zero = b.op("DynamicQuantizeLinear", b.input(*shape, depth), count=3)
            table = np.resize(_noise() * 30, (depth, width)).astype(np.int8)
            product = b.op("Cast", b.op("MatMulInteger", x, table, zero, np.int8(0)), to=_FLOAT)
            return b.op("Mul", product, b.op("Mul", scale, 0.01))
    x = b.input(*shape, depth)
    return b.linear(b.op("Mul", x, 0.5) if b.rng.random() < 0.15 else x, depth, width)


def _batched_matmul(b: Block) -> Any:
    head, keys, heads = b.width(8, 128), b.width(16, 8192), b.rng.choice([1, 4, 8, 12])
    depth, width = (head, keys) if b.rng.random() < 0.5 else (keys, head)
    rows = b.rows(2 * depth * width * heads, (depth + width) * heads)
    batch = Free(max(1, min(rows // keys, 64)))
    x, y = b.input(batch, heads, Free(rows // batch), depth), b.input(batch, heads, depth, width)
    return b.op("MatMul", b.op("Mul", x, 0.5) if b.rng.random() < 0.3 else x, y)


def _convolution(b: Block) -> Any:
    rank, size = b.rng.choice([1, 2, 2]), b.rng.choice([1, 1, 3, 3, 3, 5, 7])
    depth, width, attrs = b.width(8, 1024 // size), b.width(8, 1024 // size), dict[str, Any]()
    match b.rng.randrange(8):
        case 0:
            width, attrs = depth, {"group": depth}
        case 1:
            attrs = {"strides": [2] * rank}
        case 2:
            depth, size = b.rng.choice([1, 3, 4]), b.rng.choice([3, 4, 7, 10, 16])
            attrs = {"strides": [b.rng.choice([1, 2, size])] * rank}
        case 3 if rank == 1:
            size = b.rng.choice([3, 7, 31, 128])
            depth = width = 16 * b.width(4, 48)
            attrs = {"dilations": [3]} if size < 8 and depth < 300 else {"group": 16}
        case 4 if size > 1:
            x = b.image(depth, 2 * depth * width * size**rank, depth + width * 2**rank, rank)
            weight = b.weight(depth, width, *[size] * rank, fan_in=depth)
            return b.op("ConvTranspose", x, weight, strides=[2] * rank)
    outputs = 1 / math.prod(attrs.get("strides", [1]))
    flops = 2 * depth * width * size**rank / attrs.get("group", 1) * outputs
    x = b.image(depth, flops, depth + int(width * outputs), rank)
    return b.convolution(x, depth, width, [size] * rank, **attrs)


def _resampling(b: Block) -> Any:
    x = b.image(channels := b.width(8, 512), 0, 3 * channels, 2)
    match b.rng.randrange(5):
        case 0 | 1:
            mode = b.rng.choice(["nearest", "nearest", "linear"])
            attrs: dict[str, Any] = {"coordinate_transformation_mode": "asymmetric", "mode": mode}
            return b.op("Resize", x, "", np.array([1, 1, 2, 2], "f"), nearest_mode="floor", **attrs)
        case 2:
            return b.op("GlobalAveragePool", x)
    op = b.rng.choice(["MaxPool", "AveragePool"])
    return b.op(op, x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)


def _feed_forward(b: Block, x: str, width: int, inner: int) -> Any:
    normed = b.norm(x, width)
    hidden = b.activation(b.linear(normed, width, inner))
    if b.rng.random() < 0.25:
        hidden = b.op("Mul", hidden, b.linear(normed, width, inner))
    return b.op("Add", x, b.linear(hidden, inner, width))


def _perceptrons(b: Block, layers: int) -> Any:
    width = b.width(32, 1024)
    inner = width * b.rng.choice([2, 4, 4, 8])
    x = b.input(*b.split(b.rows(4 * width * inner, 2 * inner)), width)
    for _ in range(layers):
        x = _feed_forward(b, x, width, inner)
    return x


def _encoder(b: Block, layers: int) -> Any:
    heads, head = b.rng.choice([1, 2, 4, 6, 8, 12]), b.rng.choice([8, 16, 32, 64, 64, 64])
    width, batch = heads * head, Free(b.rng.choice([1, 1, 2, 8]))
    per_pair, per_row = heads * (4 * head / _FLOPS + 1 / _ELEMENTS), 24 * width**2 / _FLOPS
    root = math.sqrt(per_row**2 + 4 * per_pair * b.seconds / batch)
    length = Free(max(2, int((root - per_row) / 2 / per_pair)))
    x = b.input(batch, length, width)
    for _ in range(layers):
        x = _feed_forward(b, _attention(b, x, batch, length, heads, head), width, 4 * width)
    return x


def _attention(b: Block, x: str, batch: int, length: int, heads: int, head: int) -> Any:
    width, op = heads * head, b.op
    normed = b.norm(x, width)
    q, k, v = (op("Reshape", b.linear(normed, width, width), [0, 0, heads, head]) for _ in "qkv")
    q, v = (op("Transpose", each, perm=[0, 2, 1, 3]) for each in (q, v))
    k = op("Transpose", k, perm=[0, 2, 3, 1])
    if b.rng.random() < 0.5:
        scores = op("MatMul", op("Mul", q, head**-0.25), op("Mul", k, head**-0.25))
    else:
        scores = op("Div", op("MatMul", q, k), head**0.5)
    masks = [(batch, 1, 1, length), (batch, 1, length, length), (1, heads, length, length)]
    if (kind := b.rng.randrange(4)) < 2:
        scores = op("Add", scores, b.input(*b.rng.choice(masks)))
    elif kind == 2:
        scores = op("Where", _mask(b, *b.rng.choice(masks[:2])), scores, -1e4)
    weights = op("Softmax", scores)
    if b.rng.random() < 0.25:
        weights = op("Where", op("IsNaN", weights), 0.0, weights)
    mixed = op("Transpose", op("MatMul", weights, v), perm=[0, 2, 1, 3])
    return op("Add", x, b.linear(op("Reshape", mixed, [0, 0, width]), width, width))


def _convolutional(b: Block, layers: int) -> Any:
    width, rank, kind = 8 * b.width(2, 40), b.rng.choice([1, 2, 2, 2]), b.rng.randrange(4)
    wide, one = [3] * rank, [1] * rank
    x = b.image(width, 5 * 3**rank * width**2, 8 * width, rank)
    for _ in range(layers):
        if kind == 0:
            y = b.op("Relu", b.convolution(x, width, 4 * width, one))
            y = b.convolution(y, 4 * width, 4 * width, wide, group=4 * width)
            y = b.convolution(b.activation(y), 4 * width, width, one)
        elif kind == 1:
            y = x
            for _ in range(2):
                groups = b.op("Reshape", y, [0, 8, -1])
                groups = b.op("InstanceNormalization", groups, b.weight(8), b.weight(8))
                y = b.op("Mul", b.op("Reshape", groups, b.op("Shape", y)), b.weight(width, *one))
                y = b.activation(b.op("Add", y, b.weight(width, *one)))
                y = b.convolution(y, width, width, wide)
        else:
            y = b.activation(b.convolution(x, width, 2 * width, wide))
            y = b.convolution(y, 2 * width, width, b.rng.choice([one, wide]))
        x = b.op("Relu", b.op("Add", x, y))
    return x


_SINGLE: dict[Callable[[Block], Any], int] = {
    _unary: 5,
    _binary: 8,
    _select: 3,
    _cast: 2,
    _reduction: 9,
    _transpose: 4,
    _movement: 7,
    _lookup: 4,
    _sizes: 1,
    _matmul: 10,
    _batched_matmul: 7,
    _convolution: 9,
    _resampling: 2,
}
_LAYERS_SHARE = 0.16


Program = tuple[onnx.ModelProto, dict[str, Any]]


def generate(rng: random.Random) -> tuple[Program, int]:
    """A model with its inputs, and how many plans for it are worth timing."""
    if rng.random() < _LAYERS_SHARE:
        seconds = log_uniform(rng, 3e-4, 6e-2)
        return layers(rng, seconds, rng.choice([1, 1, 2])), 3 * (seconds > 2e-3)
    (recipe,) = rng.choices(list(_SINGLE), list(_SINGLE.values()))
    block = Block(rng, log_uniform(rng, 5e-6 if rng.random() < 0.3 else 2e-4, 4e-2))
    return _program(block, recipe(block)), 0


def layers(rng: random.Random, seconds: float, count: int) -> Program:
    recipe = rng.choice(
        [_perceptrons, _encoder, _encoder, _encoder, _convolutional, _convolutional]
    )
    block = Block(rng, seconds / count)
    return _program(block, recipe(block, count))


def _program(block: Block, results: str | list[str]) -> Program:
    names = results if isinstance(results, list) else [results]
    block.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    model = helper.make_model(
        block.graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9
    )
    return model, block.feeds
