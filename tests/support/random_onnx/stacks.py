"""Seeded stacks of convolution and attention layers, long enough to be cut into pieces."""

import random

import numpy as np
import onnx

OPSETS = (11, 12, 13, 15, 18, 21)
# The batch and length of x, and those of the mask. The first is the sample.
SIZES = [
    (2, 96, 2, 96),
    (1, 1, 1, 1),
    (3, 7, 3, 7),
    (1, 53, 1, 53),
    (5, 130, 5, 130),
    (2, 95, 1, 95),
    (1, 97, 3, 97),
    (2, 64, 2, 1),
    (2, 1, 2, 64),
]


class Stack:
    """Each layer maps [batch, 4, length] to the same with some other length."""

    def __init__(self, seed):
        self.rng, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.opset, self.lines, self.constants = OPSETS[seed % len(OPSETS)], [], []

    def op(self, op, *operands, **attrs):
        name = f"v{len(self.lines)}"
        listed = ", ".join(f"{key} = {value!r}" for key, value in attrs.items()).replace("'", '"')
        self.lines.append(f"{name} = {op}{f'<{listed}>' * bool(attrs)}({', '.join(operands)})")
        return name

    def constant(self, array):
        self.constants.append(onnx.numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def weight(self, *shape):
        return self.constant(self.numbers.uniform(-0.5, 0.5, shape).astype("f"))

    def window(self):
        size = self.rng.randint(1, 5)
        attrs = {"kernel_shape": [size], "strides": [self.rng.choice([1, 1, 2, 3])]}
        if self.rng.random() < 0.2:
            return size, {**attrs, "auto_pad": self.rng.choice(["SAME_UPPER", "VALID"])}
        return size, {**attrs, "pads": [self.rng.randrange(size), self.rng.randrange(size)]}

    def convolution(self, x):
        size, attrs = self.window()
        if "pads" in attrs:
            attrs["dilations"] = [self.rng.choice([1, 1, 2])]
        op = self.rng.choice(["Conv", "Conv", "ConvTranspose"])
        if op == "ConvTranspose":
            attrs["output_padding"] = [self.rng.randrange(attrs["strides"][0])]
        return self.op(op, x, self.weight(4, 4, size), self.weight(4), **attrs)

    def pooling(self, x):
        attrs = {**self.window()[1], "ceil_mode": self.rng.randrange(2)}
        if self.rng.random() < 0.5:
            return self.op("MaxPool", x, **attrs)
        return self.op("AveragePool", x, count_include_pad=self.rng.randrange(2), **attrs)

    def padding(self, x):
        pads = np.int64([0, 0, self.rng.randrange(6), 0, 0, self.rng.randrange(6)])
        mode = self.rng.choice(["constant", "edge", "reflect"])
        return self.op("Pad", x, self.constant(pads), mode=mode)

    def resizing(self, x):
        transforms = ["asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"]
        return self.op(
            "Resize",
            x,
            self.constant(np.float32([])),
            self.constant(np.float32([1, 1, self.rng.choice([2, 2, 4, 0.5])])),
            mode=self.rng.choice(["nearest", "linear"]),
            nearest_mode=self.rng.choice(["floor", "ceil", "round_prefer_floor"]),
            coordinate_transformation_mode=self.rng.choice(transforms),
        )

    def residual(self, x):
        pads = self.rng.choice([[1, 1], [2, 0], [0, 2]])
        return self.op(
            "Add", x, self.op("Conv", self.op("Tanh", x), self.weight(4, 4, 3), pads=pads)
        )

    def attention(self, x):
        tokens = self.op("MatMul", self.op("Transpose", x, perm=[0, 2, 1]), self.weight(4, 4))
        heads = self.op("Reshape", tokens, self.constant(np.int64([0, -1, 2, 2])))
        queries = self.op("Transpose", heads, perm=[0, 2, 1, 3])
        scores = self.op("MatMul", queries, self.op("Transpose", heads, perm=[0, 2, 3, 1]))
        if x == "x":
            scores = self.op("Add", scores, "mask")
        mixed = self.op("MatMul", self.op("Softmax", scores, axis=3), queries)
        mixed = self.op("Transpose", mixed, perm=[0, 1, 3, 2])
        return self.op("Reshape", mixed, self.constant(np.int64([0, 4, -1])))

    def feed_forward(self, x):
        tokens = self.op("Transpose", x, perm=[0, 2, 1])
        rows = self.op("Reshape", tokens, self.constant(np.int64([-1, 4])))
        hidden = self.op("Relu", self.op("Gemm", rows, self.weight(4, 8), self.weight(8)))
        rows = self.op("MatMul", hidden, self.weight(8, 4))
        return self.op(
            "Transpose", self.op("Reshape", rows, self.op("Shape", tokens)), perm=[0, 2, 1]
        )


def generate_stack(seed):
    """A model and its feeds."""
    s, values = Stack(seed), ["x"]
    layers = [s.convolution, s.convolution, s.pooling, s.padding, s.resizing, s.residual]
    for layer in s.rng.choices([*layers, s.attention, s.attention, s.feed_forward], k=3):
        values.append(layer(values[-1]))
    outputs = ", ".join(dict.fromkeys([values[-1], s.rng.choice(values * 2 + values[-1:] * 8)]))
    inputs = s.rng.choice(
        ["float[b,4,n] x, float[b,1,1,n] mask"] * 3 + ["float[2,4,96] x, float[2,1,1,96] mask"]
    )
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : {s.opset}]>'
        f"g ({inputs}) => ({outputs}) {{ {' '.join(s.lines)} }}"
    )
    model.graph.initializer.extend(s.constants)
    for output in model.graph.output:
        output.type.CopyFrom(onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [None] * 3))
    feeds = {
        key: {
            "x": s.numbers.normal(size=(batch, 4, length)).astype("f"),
            "mask": s.numbers.normal(size=(masks, 1, 1, width)).astype("f"),
        }
        for key, (batch, length, masks, width) in enumerate(SIZES)
    }
    return model, feeds
