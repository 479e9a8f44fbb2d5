"""Ways to add a few nodes to a graph, most of them spelled as exporters spell them."""

import copy
import math

import numpy as np
from onnx import TensorProto, helper

from tests.support.random_onnx.builder import FAR, LOCAL, MAX_ELEMENTS, RejectedError

CAST_TARGETS = ["FLOAT", "FLOAT", "DOUBLE", "INT64", "INT64", "INT32", "INT8", "BOOL"]
COMMUTATIVE = {"Add", "Mul", "Equal"}


def is_float(array):
    return array.dtype == np.float32


def is_number(array):
    return array.dtype in (np.float32, np.int64)


def is_size(array):
    return array.dtype == np.int64 and array.size == 1 and array.ndim <= 1


def tensor(b):
    return b.pick(lambda array: array.ndim > 0)


def axis_of(b, value, extra=0):
    rank = value.sample.ndim + extra
    if rank == 0:
        raise RejectedError
    return b.rng.randrange(-rank if b.opset >= 11 else 0, rank)


def with_axes(b, op, value, axes, since=13, **attrs):
    if b.opset < since:
        return b.op(op, value, axes=axes, **attrs)
    return b.op(op, value, b.constant(axes), **attrs)


def sliced(b, value, start, stop, axis=0, step=1):
    """`start` and `stop` are numbers or values."""
    if b.opset < 10 and isinstance(start, int) and isinstance(stop, int):
        return b.op("Slice", value, starts=[start], ends=[stop], axes=[axis])
    operands = (start, stop, axis, step)
    return b.op("Slice", value, *(b.constant([x]) if isinstance(x, int) else x for x in operands))


def extent(b, value, axis):
    """One size of `value` as a vector, in one of its spellings."""
    spelling, first = b.rng.randrange(4), axis % value.sample.ndim
    if spelling == 0 and b.opset >= 15:
        return b.op("Shape", value, start=axis, end=first + 1)
    shape = b.op("Shape", value)
    if spelling == 1:
        return sliced(b, shape, axis, first + 1)
    if spelling == 2:
        return b.op("Gather", shape, b.constant([axis]))
    return with_axes(b, "Unsqueeze", b.op("Gather", shape, b.constant(axis)), [0])


def some_size(b):
    if b.rng.random() < 0.5:
        value = b.pick(is_size)
        return value if value.sample.ndim else with_axes(b, "Unsqueeze", value, [0])
    value = tensor(b)
    return extent(b, value, axis_of(b, value))


def size_equal_to(b, number):
    """Equal on the first feed, and perhaps on no other."""
    places = [(v, i) for v in b.values for i, n in enumerate(v.sample.shape) if n == number]
    if places and b.rng.random() < 0.7:
        return extent(b, *b.rng.choice(places))
    return b.constant([number])


def bounded(value):
    """Refuse a size before the runtime tries to allocate it."""
    for array in value.arrays.values():
        if math.prod(max(abs(n), 1) for n in array.ravel().tolist()) > MAX_ELEMENTS:
            raise RejectedError
    return value


def joined(b, parts):
    if not parts:
        return b.constant([])
    return bounded(b.op("Concat", *parts, axis=0))


def size_arithmetic(b):
    op = b.rng.choice(["Add", "Sub", "Sub", "Mul", "Div", "Mod", "Min", "Max", "Less", "Equal"])
    left = some_size(b)
    if op in ("Div", "Mod"):
        right = b.constant([b.rng.choice([-2, 1, 2, 3])])
    else:
        right = b.constant([b.rng.randint(-2, 3)]) if b.rng.random() < 0.5 else some_size(b)
    attrs = {"fmod": b.rng.randrange(2)} if op == "Mod" else {}
    result = b.op(op, left, right, **attrs)
    if op in ("Less", "Equal"):
        b.op("Where", result, some_size(b), left)


def reshape(b):
    value = b.pick()
    shape, rng = value.sample.shape, b.rng
    parts = [
        rng.choice([extent, extent, lambda *_: b.constant([0])])(b, value, axis)
        if rng.random() < 0.7
        else size_equal_to(b, size)
        for axis, size in enumerate(shape)
    ]
    change, place = rng.randrange(5), rng.randrange(max(len(parts), 1))
    if change == 0:
        rng.shuffle(parts)
    elif change == 1 and place + 1 < len(parts):
        parts[place : place + 2] = [b.op("Mul", *parts[place : place + 2])]
    elif change == 2:
        parts.insert(place, b.constant([rng.choice([1, 1, 2])]))
    if change == 2 or rng.random() < 0.4:
        parts[place + 1 : place + rng.randint(2, 3)] = [b.constant([-1])]
    attrs = {"allowzero": 1} if b.opset >= 14 and rng.random() < 0.3 else {}
    b.op("Reshape", value, joined(b, parts), **attrs)


def regroup(b):
    """Work on merged leading axes, between two reshapes."""
    value = b.pick(lambda array: is_float(array) and array.ndim >= 3)
    parts = [extent(b, value, axis) for axis in range(value.sample.ndim)]
    merged = b.rng.choice([b.op("Mul", *parts[:2]), b.constant([-1])])
    attrs = {"allowzero": 1} if b.opset >= 14 and b.rng.random() < 0.5 else {}
    work = b.op("Reshape", value, joined(b, [merged, *parts[2:]]), **attrs)
    for _ in range(b.rng.randint(1, 2)):
        other = b.pick(
            lambda array: is_float(array) and array.shape[-1:] == value.sample.shape[-1:]
        )
        work = b.op(b.rng.choice(["Add", "Sub"]), work, b.rng.choice([work, other]))
    b.op("Reshape", work, joined(b, parts), **attrs)


def reshape_like(b):
    value = b.pick()
    b.op("Reshape", value, b.op("Shape", b.pick(lambda array: array.size == value.sample.size)))


def squeeze(b):
    value = b.pick()
    ones = [axis for axis, size in enumerate(value.sample.shape) if size == 1]
    if ones and b.rng.random() < 0.8:
        with_axes(b, "Squeeze", value, [b.rng.choice(ones)])
    elif b.rng.random() < 0.2:
        b.op("Flatten", value, axis=axis_of(b, value))
    else:
        with_axes(b, "Unsqueeze", value, [axis_of(b, value, extra=1)])


def expand(b):
    value = b.pick()
    parts = [
        some_size(b) if size == 1 else b.rng.choice([b.constant([1]), size_equal_to(b, size)])
        for size in (1,) * b.rng.randrange(2) + value.sample.shape
    ]
    target = joined(b, parts)
    if b.rng.random() < 0.3:
        kept = b.op("Equal", target, b.constant([-1] * len(parts)))
        target = b.op("Where", kept, b.constant([1] * len(parts)), target)
    expanded = b.op("Expand", value, target)
    if b.rng.random() < 0.5:
        like = expanded.sample
        b.op("Sub", expanded, b.pick(lambda a: (a.dtype, a.shape) == (like.dtype, like.shape)))


def tile(b):
    value = tensor(b) if b.rng.random() < 0.5 else b.constant([[[1, 2], [3, 4]]], "float32")
    repeats = [b.constant([1]) for _ in value.sample.shape]
    repeats[b.rng.choice([0, axis_of(b, value)])] = some_size(b)
    tiled = b.op("Tile", value, joined(b, repeats))
    if b.rng.random() < 0.3:
        b.op("Transpose", tiled, perm=[0, *range(value.sample.ndim - 1, 0, -1)])
    elif b.rng.random() < 0.5:
        b.op("Reshape", tiled, joined(b, [repeats[0], b.op("Shape", value)]))


def transpose(b):
    value = tensor(b)
    rank = value.sample.ndim
    b.op("Transpose", value, **b.rng.choice([{}, {"perm": b.rng.sample(range(rank), rank)}]))


def cast(b):
    value = b.pick()
    for _ in range(b.rng.randint(1, 2)):
        value = b.op("Cast", value, to=getattr(TensorProto, b.rng.choice(CAST_TARGETS)))


def slice_(b):
    def end():
        numbers = [0, 0, 1, 2, 3, -1, -2, FAR, FAR, -FAR]
        return some_size(b) if b.rng.random() < 0.3 else b.rng.choice(numbers)

    value = tensor(b)
    sliced(b, value, end(), end(), axis_of(b, value), b.rng.choice([1, 1, 1, 1, 2, -1, -2]))


def concat(b):
    first = tensor(b)
    axis, like = axis_of(b, first), first.sample
    second = b.pick(lambda array: (array.dtype, array.ndim) == (like.dtype, like.ndim))
    whole = b.op("Concat", first, second, axis=axis)
    if b.rng.random() < 0.5:
        seam = extent(b, b.rng.choice([first, first, second]), axis)
        sliced(b, whole, *b.rng.choice([(0, seam), (seam, FAR)]), axis)


def cut_and_join(b):
    value = tensor(b)
    axis, seam = axis_of(b, value), b.rng.choice([1, 2, -1])
    if b.rng.random() < 0.4:
        attrs = {"num_outputs": 2} if b.opset >= 18 else {}
        parts = b.ops("Split", value, results=2, axis=axis, **attrs)
    else:
        parts = [sliced(b, value, 0, seam, axis), sliced(b, value, seam, FAR, axis)]
    b.op("Concat", *parts[:: b.rng.choice([1, 1, -1])], axis=axis)


def from_sizes(b):
    size = bounded(some_size(b))
    if b.rng.random() < 0.4:
        fill = helper.make_tensor(
            "", b.rng.choice([TensorProto.FLOAT, TensorProto.INT64]), [1], [1]
        )
        b.op("ConstantOfShape", size, value=fill)
    else:
        ends = [b.constant(b.rng.choice([0, 0, 1, 3])), with_axes(b, "Squeeze", size, [0])]
        step = b.rng.choice([1, 1, 2, -1])
        b.op("Range", *ends[:: 1 if step > 0 else -1], b.constant(step))


def gather(b):
    value = tensor(b)
    indices = b.constant(b.rng.choice([0, -1, [0], [1, 0]]))
    b.op("Gather", value, b.rng.choice([indices, b.pick(is_size)]), axis=axis_of(b, value))


def elementwise(b):
    left = b.pick(is_number)
    if b.rng.random() < 0.3:
        b.op(b.rng.choice(["Neg", "Abs", "Identity", "Relu", "Floor", "Size", "NonZero"]), left)
        return
    right = b.pick(lambda array: array.dtype == left.sample.dtype)
    if b.rng.random() < 0.3:
        right = b.constant(b.rng.choice([0.0, -0.0, 1, [1], [[2]]]), left.sample.dtype)
    b.op(b.rng.choice(["Add", "Add", "Sub", "Mul", "Less", "Greater", "Equal"]), left, right)


def reduce(b):
    value = b.pick(is_float)
    axis = axis_of(b, value)
    if b.rng.random() < 0.6:
        with_axes(b, "ReduceSum", value, [axis], keepdims=b.rng.randrange(2))
    else:
        b.op(
            "MatMul",
            value,
            b.pick(lambda a: is_float(a) and value.sample.shape[-1] in a.shape[-2:][:1]),
        )


def window(b):
    """Padding, then a convolution or pooling, along a dynamic axis."""
    value = b.pick(lambda array: is_float(array) and array.ndim == 3 and array.size)
    value, rng = b.op("Transpose", value, perm=[0, 2, 1]), b.rng
    pads = [0, 0, rng.randint(-1, 2), 0, 0, rng.randrange(2)]
    value = b.op("Pad", value, pads=pads) if b.opset < 11 else b.op("Pad", value, b.constant(pads))
    kernel, attrs = rng.randint(1, 3), {"strides": [rng.randint(1, 2)]}
    attrs |= rng.choice([{}, {"pads": [0, kernel - 1]}, {"auto_pad": "SAME_UPPER"}])
    if rng.random() < 0.4:
        b.op("MaxPool", value, kernel_shape=[kernel], **attrs)
    else:
        weight = b.constant(np.ones((2, value.sample.shape[1], kernel)), "float32")
        b.op("Conv", value, weight, **attrs)


def on_constants(b):
    dtype = b.rng.choice(["int64", "float32"])
    b.values.append(b.constant(np.reshape(b.rng.choices([-7, -1, 0, 2.5, 3], k=4), (2, 2)), dtype))
    b.rng.choice([elementwise, cast, slice_, transpose, gather])(b)


def two_draws(b):
    """All false, unless the draws were merged."""
    like = b.pick(is_float)
    draws = [b.op("RandomUniformLike", like) for _ in range(2)]
    del b.values[-2:]
    b.op("Equal", *draws)


def repeat(b, nodes):
    """Repeat one of `nodes` under new names, and return the pairs of equal results."""
    known = {value.name for value in b.values}
    nodes = [node for node in nodes if node.op_type != "Constant" and node.output[0] in known]
    if not nodes:
        raise RejectedError
    twin = copy.deepcopy(original := b.rng.choice(nodes))
    if twin.op_type in COMMUTATIVE:
        twin.input.reverse()
    if twin.domain == LOCAL:
        function = copy.deepcopy(next(f for f in b.functions if f.name == twin.op_type))
        twin.op_type = function.name = f"f{next(b.serials)}"
        b.functions.append(function)
    return list(zip(original.output, [value.name for value in b.add(twin)], strict=True))


def near_repeat(b):
    """An earlier node with one operand or attribute changed."""
    nodes = [
        node for node in b.nodes if node.op_type in ("Sub", "Less", "Concat", "Gather", "Cast")
    ]
    if not nodes:
        raise RejectedError
    twin = copy.deepcopy(b.rng.choice(nodes))
    if twin.op_type == "Cast":
        twin.attribute[0].i = getattr(TensorProto, b.rng.choice(CAST_TARGETS))
    elif twin.attribute and b.rng.random() < 0.5:
        twin.attribute[0].i = -1 - twin.attribute[0].i
    else:
        twin.input.reverse()
    b.add(twin)


def finish(body, like):
    """A result of the body's own, with the dtype of `like`."""
    grow(body, body.rng.randint(1, 3))
    return body.op("Cast", body.pick(), to=like.element_type)


def branch(b):
    if b.opset < 11:  # there, both branches must give one shape
        raise RejectedError
    conditions = [b.constant(b.rng.random() < 0.5, "bool")]
    conditions += [v for v in b.values if v.sample.dtype == bool and v.sample.size == 1] * 2
    like, seed, graphs = b.pick(), b.rng.random(), {}
    for role in ("then_branch", "else_branch"):
        body = b.child()
        body.rng = type(b.rng)(seed)  # both branches start with the same work
        grow(body, 1)
        body.rng = b.rng
        result = finish(body, like)
        graphs[role] = helper.make_graph(body.nodes, role, [], [result.info()])
    b.op("If", b.rng.choice(conditions), **graphs)


def loop(b):
    trips = b.rng.choice([b.constant(b.rng.randrange(3)), *b.values[:1]])
    if (
        not is_size(trips.sample)
        or max(array.max(initial=0) for array in trips.arrays.values()) > 3
    ):
        raise RejectedError
    start, body = b.pick(), b.child()
    index = body.define(dict.fromkeys(b.feeds, np.array(0, np.int64)))
    going = body.define(dict.fromkeys(b.feeds, np.array(True)), listed=False)
    carried = body.define(start.arrays)
    outputs = [body.op("Identity", going).info(), finish(body, start).info()]
    inputs = [index.info([]), going.info([]), carried.info()]
    graph = helper.make_graph(body.nodes, "body", inputs, outputs)
    b.op("Loop", trips, b.constant(True, "bool"), start, body=graph)


def call(b):
    operands, body = [b.pick(), b.pick()], b.child(closed=True)
    params = [body.define(operand.arrays).name for operand in operands]
    result, name = finish(body, operands[0]), f"f{next(b.serials)}"
    b.functions.append(
        helper.make_function(LOCAL, name, params, [result.name], body.nodes, b.opsets())
    )
    b.op(name, *operands, domain=LOCAL)
    if b.rng.random() < 0.5:  # the same function on other shapes
        other = b.pick(lambda array: array.dtype == operands[0].sample.dtype)
        b.op(name, other, operands[1], domain=LOCAL)


FLAT = [size_arithmetic, reshape, slice_, elementwise, transpose] * 2
FLAT += [reshape_like, squeeze, squeeze, expand, tile, cast, concat, cut_and_join, from_sizes]
FLAT += [regroup, window, gather, reduce, on_constants, two_draws, near_repeat]
NESTED = [branch, loop, call]


def grow(b, steps):
    for _ in range(steps):
        try:
            b.rng.choice(FLAT + NESTED * (b.depth < 2))(b)
        except RejectedError:
            continue
