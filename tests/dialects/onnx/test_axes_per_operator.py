"""Each operator with an axis rule, alone: trimmed operands give that part of the whole result.

`test_onnx_axes.py` follows each kind of rule into a loop. Here the facts themselves are held
against the runtime, for every operator, at every opset that changed it.
"""

import itertools

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.reference import ReferenceEvaluator

from tensorcse.dialects.onnx import axes, operators
from tensorcse.importers.onnx import import_onnx
from tensorcse.ir.axes import Cut
from tensorcse.ir.facts import Facts
from tensorcse.onnx_files import reading
from tensorcse.plan.regions.slicing import _through
from tests.support.onnx_runs import parse

NEWEST = onnx.defs.onnx_opset_version()
RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.uniform(0.1, 0.9, shape).astype("f")


def small(*shape):
    return RANDOM.integers(0, 4, shape).astype("u1")


INPUTS = {
    "x": floats(3, 4, 5) - 0.5,
    "positive": floats(3, 4, 5),
    "above_one": floats(3, 4, 5) + 1,
    "odd": RANDOM.choice(np.float32([1, np.inf, np.nan]), (3, 4, 5)),
    "column": floats(4, 1),
    "plane": floats(4, 5),
    "row": floats(5),
    "channels": floats(4),
    "groups": floats(2),
    "matrix": floats(5, 6),
    "stack": floats(3, 5, 6),
    "six": floats(6),
    "square": floats(5, 5),
    "tall": floats(5, 1),
    "cube": floats(5, 5, 5),
    "image": floats(3, 4, 24, 26),
    "filters": floats(4, 4, 3, 2),
    "halves": floats(4, 2, 3, 3),
    "bytes": small(3, 4, 5),
    "byte_column": small(4, 1),
    "byte_matrix": small(5, 6),
    "byte_six": small(6),
    "byte": small(),
    "byte_image": small(3, 4, 24, 26),
    "byte_filters": small(4, 4, 3, 2),
    "truths": small(3, 4, 5) > 1,
    "truth_column": np.bool_([[0], [1], [1], [0]]),
    "places": small(3, 4, 5).astype("i8"),
    "few_places": small(2, 3, 5).astype("i8"),
}
CONSTANTS = {
    "half": np.float32(0.5),
    "axis": np.int64(-2),
    "none": np.int64([]),
    "nothing": np.float32([]),
    "double": np.float32([1, 1, 2, 4]),
    "last_two": np.float32([2, 1]),
    "uneven": np.float32([1, 1, 0.5, 2]),
    **{name: np.int64([n]) for name, n in {"one": 1, "two": 2, "last": -1, "far": 9}.items()},
    "parts": np.int64([1, 3]),
    "pair": np.int64([2, 1]),
    "pads": np.int64([0, 0, 2, 0, 0, 0, 1, 3]),
    "twice": np.int64([1, 2, 1]),
    "wider": np.int64([2, 3, 4, 5]),
    "copying": np.int64([0, -1]),
    "merged": np.int64([12, 5]),
}

WINDOWS = [
    "",
    ", strides = [2, 3], pads = [1, 0, 2, 1]",
    ", dilations = [2, 3], pads = [2, 1, 0, 1]",
    ', auto_pad = "VALID", strides = [4, 2]',
    ', auto_pad = "SAME_LOWER", strides = [2, 2]',
]
CEIL = ", ceil_mode = 1, strides = [2, 4], pads = [1, 0, 1, 1]"
TRANSFORMS = "align_corners asymmetric half_pixel half_pixel_symmetric pytorch_half_pixel"


def each(ops, *calls):
    return {op: list(calls) for op in (ops.split() if isinstance(ops, str) else sorted(ops))}


def windowed(operands, *more):
    return [f"<kernel_shape = [3, 2]{window}>({operands})" for window in (*WINDOWS, *more)]


# A call is tried at each version of its operator that takes it. Later entries replace earlier ones.
CALLS = {
    **each(operators.UNARY, "(x)"),
    **each("Log Sqrt", "(positive)"),
    **each(operators.BROADCASTING | operators.COMPARISONS, "(positive, column)", "(positive, row)"),
    **each("Max Mean Min Sum", "(column, x, row)"),
    **each("And Or Xor", "(truths, truth_column)"),
    **each("BitwiseAnd BitwiseOr BitwiseXor", "(bytes, byte_column)"),
    **each("IsInf IsNaN", "(odd)"),
    **each(operators.SOFTMAXES | {"LpNormalization"}, "(x)", "<axis = 1>(x)", "<axis = -1>(x)"),
    **each(
        operators.REDUCTIONS,
        "<axes = [-2]>(positive)",
        "<axes = [0], keepdims = 0>(positive)",
        "(positive, last)",
        "<keepdims = 0>(positive, one)",
        "<noop_with_empty_axes = 1, keepdims = 0>(positive, none)",
        "<noop_with_empty_axes = 1>(positive)",
    ),
    **each("ArgMax ArgMin", "(x)", "<axis = -2, keepdims = 0, select_last_index = 1>(x)"),
    **each("GlobalAveragePool GlobalLpPool GlobalMaxPool", "(x)"),
    **each("LayerNormalization RMSNormalization", "(x, row)", "(x, positive)", "(cube, tall)"),
    **each("DepthToSpace SpaceToDepth", "<blocksize = 2>(image)"),
    **each("LpPool MaxPool", *windowed("image", CEIL)),
    "Acosh": ["(above_one)"],
    "AveragePool": windowed("image", CEIL, f"{CEIL}, count_include_pad = 1"),
    "BatchNormalization": ["(x, channels, channels, channels, channels)"],
    "BitShift": ['<direction = "LEFT">(bytes, byte_column)'],
    "BitwiseNot": ["(bytes)"],
    "Cast": ["<to = 11>(x)"],
    "Clip": ["(positive, half)", '(positive, "", half)'],
    "Concat": ["<axis = -2>(x, positive)"],
    "ConstantOfShape": ["(wider)"],
    "Conv": [*windowed("image, filters, channels"), "<group = 2>(image, halves)"],
    "ConvInteger": windowed("byte_image, byte_filters, byte"),
    "ConvTranspose": windowed("image, filters", ", strides = [3, 3], output_padding = [2, 1]"),
    "CumSum": ["(x, axis)", "<reverse = 1, exclusive = 1>(x, axis)"],
    "Einsum": [
        '<equation = "bij, bjk -> kbi">(x, stack)',
        '<equation = "iij,kj->ik">(cube, plane)',
        '<equation = "ij,ij->ji">(column, plane)',
        '<equation = "...j,jk">(x, matrix)',
    ],
    "Expand": ["(x, wider)", "(column, wider)", "(x, one)"],
    "Flatten": ["(x)", "<axis = -1>(x)"],
    "Gather": ["<axis = -2>(x, places)", "<axis = 1>(x, axis)"],
    "GatherElements": ["<axis = 1>(x, places)", "<axis = -1>(x, few_places)"],
    "Gemm": [
        "(plane, matrix, six)",
        '(plane, matrix, "")',
        "(plane, matrix, column)",
        "<transA = 1>(square, matrix)",
        "<transB = 1>(square, square, square)",
        "(cube, square, row)",
        "<transA = 1>(cube, square)",
        "(row, square)",
    ],
    "GroupNormalization": [
        "<num_groups = 2>(x, channels, channels)",
        "<num_groups = 2>(x, groups, groups)",
    ],
    "InstanceNormalization": ["(x, channels, channels)"],
    "LRN": ["<size = 3>(image)"],
    "MatMul": ["(x, matrix)", "(plane, stack)", "(x, stack)", "(x, row)"],
    "MatMulInteger": [
        "(bytes, byte_matrix)",
        "(bytes, byte_matrix, byte, byte_six)",
        '(bytes, byte_matrix, "", byte)',
    ],
    "Mod": ["<fmod = 1>(x, column)", "(x, column)"],
    "Not": ["(truths)"],
    "Pad": [
        *(f'<mode = "{mode}">(image, pads)' for mode in ("constant", "edge", "reflect", "wrap")),
        "(image, pair, half, last)",
    ],
    "Reshape": ["(x, copying)", "(x, merged)", "<allowzero = 1>(x, merged)"],
    "Resize": [
        *(
            f'<mode = "{mode}", coordinate_transformation_mode = "{transform}">'
            "(image, nothing, double)"
            for mode in ("nearest", "linear", "cubic")
            for transform in TRANSFORMS.split()
        ),
        '<nearest_mode = "ceil">(image, nothing, uneven)',
        '<mode = "cubic", exclude_outside = 1>(image, nothing, double)',
        '<mode = "linear", antialias = 1>(image, "", uneven)',
        '<mode = "cubic", antialias = 1>(image, "", uneven)',
        '<axes = [-1, 2]>(image, "", last_two)',
    ],
    "Slice": ["(x, one, far)", "(x, far, one, last, last)"],
    "Split": [
        "<axis = 1>(x)",
        "<axis = -2, split = [1, 3]>(x)",
        "<axis = 1>(x, parts)",
        "<axis = -1, num_outputs = 2>(x)",
    ],
    "Squeeze": ["<axes = [-1]>(column)", "(column, last)", "(column)"],
    "Tile": ["(x, twice)"],
    "TopK": ["(x, two)", "<axis = 1, largest = 0>(x, two)"],
    "Transpose": ["(x)", "<perm = [1, 2, 0]>(x)"],
    "Trilu": ["(x)", "<upper = 0>(x, axis)"],
    "Unsqueeze": ["<axes = [-1]>(x)", "(x, pair)"],
    "Where": ["(truth_column, x, row)"],
}
RESULTS = {"Split": "y, z", "TopK": "y, z"}
BY_THE_REFERENCE = {("Expm1", 29), ("Gemm", 29), ("Log1p", 29)}
"""ONNX Runtime does not run these versions, so onnx's own evaluator stands in."""


def opsets_of(op):
    schemas = onnx.defs.get_all_schemas_with_history()
    versions = {s.since_version for s in schemas if s.name == op and not s.domain} or {18}
    return sorted({max(version, axes.OLDEST_OPSET) for version in versions})


def model_of(op, call, opset):
    names = RESULTS.get(op, "y")
    model = parse(f"g () => ({names}) {{ {names} = {op}{call} }}", opset, ', "com.microsoft": 1')
    for name in filter(None, dict.fromkeys(model.graph.node[0].input)):
        if name in CONSTANTS:
            model.graph.initializer.append(onnx.numpy_helper.from_array(CONSTANTS[name], name))
        else:
            dtype = onnx.helper.np_dtype_to_tensor_dtype(INPUTS[name].dtype)
            model.graph.input.append(
                onnx.helper.make_tensor_value_info(name, dtype, INPUTS[name].shape)
            )
    return model


def runner(model, reference):
    """Takes every operand as an input of its own, in any shape."""
    loose = onnx.ModelProto.FromString(model.SerializeToString())
    del loose.graph.input[:], loose.graph.initializer[:]
    (node,) = loose.graph.node
    for index, value in enumerate(operands_of(model)):
        if value is not None:
            node.input[index] = f"x{index}"
            dtype = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
            loose.graph.input.append(onnx.helper.make_tensor_value_info(f"x{index}", dtype, None))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if reference:
        session = ReferenceEvaluator(loose)
    else:
        session = onnxruntime.InferenceSession(loose.SerializeToString(), options)
    return lambda values: session.run(
        None, {f"x{i}": np.array(value) for i, value in enumerate(values) if value is not None}
    )


def operands_of(model):
    return [{**INPUTS, **CONSTANTS}.get(name) for name in model.graph.node[0].input]


def typed_binding(model, wholes):
    """Its results take the shapes that came out, once no inferred size has contradicted them."""
    module = import_onnx(reading.from_proto(model))
    (binding,) = module.main.bindings
    types = module.dialect.infer(binding, Facts())
    for var, type, whole in zip(binding.results, types, wholes, strict=False):
        for size, real in zip(type.shape or whole.shape, whole.shape, strict=True):
            assert size == real or not isinstance(size, int)
        var.type = type._replace(shape=whole.shape)
    return module.dialect, binding


def trimmed(array, axis, lead, trail, runs=1):
    before, after = array.shape[:axis], array.shape[axis + 1 :]
    grouped = array.reshape(*before, runs, -1, *after)
    rows = range(int(lead), grouped.shape[axis + 1] - int(trail))
    return grouped.take(rows, axis + 1).reshape(*before, -1, *after)


def check_axis(binding, follows, axis, values, wholes, run):
    """Returns how many pieces it compared."""
    pairs = list(zip(binding.operands, follows, strict=True))
    cuts = [f and atom and _through(f, Cut(axis), atom, binding.results[0]) for atom, f in pairs]
    if any(f and atom and cut is None for (atom, f), cut in zip(pairs, cuts, strict=True)):
        return 0
    step = max((cut.scale.denominator for cut in cuts if cut), default=1)
    halo = max((-(-f.margin // f.scale) for f in follows if f), default=0)
    count = 0
    for lead, trail in ((0, step), (step, 0), (step, 2 * step)):
        front, back = halo * bool(lead), halo * bool(trail)
        if lead + front + back + trail >= wholes[0].shape[axis]:
            continue
        pieces = [
            trimmed(value, cut.axis, lead * cut.scale, trail * cut.scale, cut.outer)
            if cut
            else value
            for value, cut in itertools.zip_longest(values, cuts)
        ]
        if place := axes.size_argument(binding, axis):
            index, entry = place
            pieces[index] = pieces[index].copy()
            pieces[index][entry] -= lead + trail
        for got, whole in zip(run(pieces), wholes, strict=True):
            want = trimmed(whole, axis, lead + front, trail + back)
            np.testing.assert_allclose(
                trimmed(got, axis, front, back), want, 1e-5, 1e-5, strict=True
            )
        count += 1
    return count


@pytest.mark.parametrize("op", sorted(axes.RULES))
def test_pieces_equal_the_whole(op):
    compared, accepted = 0, set()
    for call, opset in itertools.product(CALLS[op], opsets_of(op)):
        model = model_of(op, call, opset)
        values = operands_of(model)
        try:
            run = runner(model, (op, opset) in BY_THE_REFERENCE)
            wholes = run(values)
        except Exception:  # this version does not take the call
            continue
        accepted.add(call)
        dialect, binding = typed_binding(model, wholes)
        for axis in range(wholes[0].ndim):
            if (follows := dialect.follows(binding, axis)) is not None:
                try:
                    compared += check_axis(binding, follows, axis, values, wholes, run)
                except Exception as error:
                    error.add_note(f"{op}{call} at opset {opset}, along axis {axis}")
                    raise
    assert accepted == set(CALLS[op])
    assert compared


def test_every_operator_with_a_rule_has_a_call():
    assert CALLS.keys() == axes.RULES.keys()
