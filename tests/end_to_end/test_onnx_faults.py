"""Unusual but valid models that simplifying could break, bloat or crash on."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper, parser

from tensorcse.importers.onnx import import_onnx
from tensorcse.onnx_files import reading
from tensorcse.passes.simplify import simplify
from tensorcse.targets.onnxruntime.rewrites import OnnxRewrites
from tests.support.onnx_runs import ops, optimized, parse, run

X = np.arange(6, dtype="f").reshape(2, 3)
LOCAL = '<domain: "local", opset_import: ["": 18]>'


def checked(model, **feeds):
    """The optimized model, once it has given the original's outputs and is seen to be final."""
    result = optimized(model)
    for got, want in zip(run(result, **feeds), run(model, **feeds), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)
    assert optimized(result) == result
    return result


def with_function(graph, function):
    return parse(graph + LOCAL + function, domains=', "local": 1')


def test_a_permutation_that_the_caller_gives():
    model = with_function(
        "g (float[2,3] x) => (float[3,2] y) { y = local.f<p = [0, 2, 1]>(x) }",
        """f <p> (x) => (y) {
            wide = Constant<value_ints = [1, 2, 3]>()
            narrow = Constant<value_ints = [3, 2]>()
            a = Reshape(x, wide)
            b = Transpose<perm: ints = @p>(a)
            y = Reshape(b, narrow)
        }""",
    )
    np.testing.assert_array_equal(run(checked(model, x=X), x=X)[0], X.T)


def test_constants_under_an_attribute_that_the_caller_gives():
    model = with_function(
        "g (float[2,3] x) => (float[2,3] y) { y = local.f<p = 0>(x) }",
        """f <p> (x) => (y) {
            ones = Constant<value = float[2,3] {1, 1, 1, 1, 1, 1}>()
            mask = Trilu<upper: int = @p>(ones)
            y = Mul(mask, x)
        }""",
    )
    np.testing.assert_array_equal(run(checked(model, x=X), x=X)[0], np.tril(X))


def test_branches_that_the_caller_gives_may_be_random():
    model = with_function(
        """g (bool c) => (float[2] y) {
            y = local.f<p = b () => (float[2] r) { r = RandomUniform<shape = [2]>() }>(c)
        }""",
        """f <p> (c) => (y) {
            u = If<then_branch: graph = @p, else_branch: graph = @p>(c)
            v = If<then_branch: graph = @p, else_branch: graph = @p>(c)
            y = Sub(u, v)
        }""",
    )
    assert [node.op_type for node in optimized(model).functions[0].node] == ["If", "If", "Sub"]


def test_a_loop_still_lists_its_omitted_condition():
    model = parse(
        """g (float[2,3] x, int64 n) => (float[?,2,3] y) {
            y = Loop<body = b (int64 i, bool c) => (bool d, float[2,3] each) {
                d = Identity(c)
                each = Neg(x)
            }>(n, "")
        }"""
    )
    assert checked(model, x=X, n=np.array(2)).graph.node[-1].input == ["n", ""]


def test_no_expand_before_its_opset():
    text = """g (float[2,3] x) => (float[2,2,3] y) <int64[2] r = {2, 1}, int64[3] s = {2, 2, 3}> {
        a = Tile(x, r)
        y = Reshape(a, s)
    }"""
    assert ops(checked(parse(text, 7), x=X)) == ["Tile", "Reshape"]
    assert ops(checked(parse(text, 8), x=X)) == ["Expand"]


def test_packed_integers_are_not_reshaped():
    text = f"""g (float[6,1] x) => (float[1,6] y) <float s = {{1.0}}> {{
        q = QuantizeLinear<output_dtype = {TensorProto.INT4}>(x, s)
        t = Transpose(q)
        y = DequantizeLinear(t, s)
    }}"""
    assert "Transpose" in ops(checked(parse(text, 21), x=X.reshape(6, 1)))


def test_regrouping_does_not_reshape_eight_bit_floats():
    text = f"""g (float[2,3,4] a, float[2,3,4] b, float[6,4] c) => (float[2,3,4] y)
        <int64[2] flat = {{6, 4}}, int64[3] split = {{2, 3, 4}}> {{
        p = Reshape(a, flat)
        q = Reshape(b, flat)
        narrow = Cast<to = {TensorProto.FLOAT8E4M3FN}>(c)
        wide = Cast<to = 1>(narrow)
        sum = Sum(p, q, wide)
        y = Reshape(sum, split)
    }}"""
    model = parse(text, 19)
    model.graph.output.append(
        helper.make_tensor_value_info("narrow", TensorProto.FLOAT8E4M3FN, [6, 4])
    )
    assert all(
        node.input[0] != "narrow"
        for node in optimized(model).graph.node
        if node.op_type == "Reshape"
    )


@pytest.mark.parametrize(
    ("imports", "op", "function"),
    [
        ('"ai.onnx.ml": 3', "ai.onnx.ml.Binarizer", ""),
        ('"local": 1', "local.f", LOCAL + "f (x) => (y) { y = Neg(x) }"),
    ],
)
def test_equal_outputs_where_the_default_domain_is_not_imported(imports, op, function):
    model = parser.parse_model(
        f"""<ir_version: 10, opset_import: [{imports}]>
        g (float[2,3] x) => (float[2,3] y, float[2,3] z) {{ y = {op}(x) z = {op}(x) }} {function}"""
    )
    assert ("Identity" in ops(checked(model, x=X))) == bool(function)


def test_hundreds_of_rewrites_of_one_node():
    steps = " ".join(f"a{i + 1} = Sin(a{i}) e{i} = Expand(a{i}, s)" for i in range(300))
    expanded = ", ".join(f"e{i}" for i in range(300))
    model = parse(
        f"""g (float[2,3] x, float a0) => (float[2,3] y) <int64[2] s = {{2, 3}}> {{
            {steps} y = Max(x, {expanded})
        }}"""
    )
    assert "Expand" not in ops(checked(model, x=X, a0=np.array(1.5, "f")))


def test_a_long_chain_of_equal_sizes():
    count = 1200
    inputs = ", ".join(f"float[1,?] x{i}" for i in range(count + 1))
    steps = " ".join(f"p{i} = Gemm<transB = 1>(x{i}, x{i + 1})" for i in reversed(range(count)))
    products = ", ".join(f"p{i}" for i in range(count))
    model = parse(
        f"""g ({inputs}) => (float[1,1] y, float[1,?] z) {{
            {steps} y = Sum({products}) z = Neg(x{count})
        }}"""
    )
    feeds = {f"x{i}": np.ones((1, 2), "f") for i in range(count + 1)}
    assert run(optimized(model), **feeds)[0] == 2 * count


def on_a_weight(body, dtype="float"):
    return parse(f"g ({dtype}[200,200] x) => ({dtype}[200,200] y) {{ {body} }}")


def test_a_long_chain_of_folds_of_a_weight():
    steps = " ".join(f"w{i + 1} = Add(w{i}, one)" for i in range(400))
    model = on_a_weight(f"one = Constant<value_float = 1.0>() {steps} y = Add(x, w400)")
    model.graph.initializer.append(numpy_helper.from_array(np.ones((200, 200), "f"), "w0"))
    assert ops(checked(model, x=np.ones((200, 200), "f"))) == ["Add"]


def test_densely_stored_integers_are_not_folded_into_wide_ones():
    model = on_a_weight("t = Transpose(w) y = Add(x, t)", "int64")
    values = list(range(100)) * 400
    model.graph.initializer.append(helper.make_tensor("w", TensorProto.INT64, [200, 200], values))
    assert checked(model, x=np.ones((200, 200), "i8")).ByteSize() < 1.02 * model.ByteSize()


def test_an_annotated_weight_is_stored_once():
    model = on_a_weight("y = Add(x, w)")
    model.graph.initializer.append(numpy_helper.from_array(np.ones((200, 200), "f"), "w"))
    model.graph.quantization_annotation.add(tensor_name="w")
    result = checked(model, x=np.ones((200, 200), "f"))
    assert [tensor.name for tensor in result.graph.initializer] == ["w"]


def test_new_names_avoid_those_of_a_training_step():
    model = parse(
        """g (float[2,3] x) => (float[6] y) <int64[2] p = {3, 2}, int64[1] q = {-1}> {
            a = Reshape(x, p)
            y = Reshape(a, q)
        }"""
    )
    (invented,) = optimized(model).graph.initializer
    step = onnx.GraphProto(name="step", node=[helper.make_node("Neg", ["y"], [invented.name])])
    model.training_info.add(algorithm=step)
    (renamed,) = checked(model, x=X).graph.initializer
    assert renamed.name != invented.name


def inferred_shape(model):
    module = import_onnx(reading.from_proto(model))
    simplify(module, OnnxRewrites(module))
    return module.main.results[0].type.shape


def first_rows(call, shape, rows, opset=18):
    """The Slice looks needless if axis 2 of the call's result is taken to be `rows` long."""
    text = f"""g (float[{shape}] x) => (float[A,B,C,D] y)
        <float[4] scales = {{1, 1, 1.9, 1}}, int64[2] sizes = {{2, 2}},
         int64[1] start = {{0}}, int64[1] stop = {{{rows}}}, int64[1] axis = {{2}}> {{
        r = {call}
        y = Slice({"r" if opset < 10 else "r, start, stop, axis"})
    }}"""
    bounds = f"Slice<starts = [0], ends = [{rows}], axes = [2]>"
    return parse(text.replace("Slice", bounds) if opset < 10 else text, opset)


@pytest.mark.parametrize(
    ("call", "opset", "rows"),
    [
        ("Upsample<scales = [1.0, 1.0, 1.9, 1.0]>(x)", 7, 18),
        ("Upsample(x, scales)", 9, 18),
        ("Resize(x, scales)", 10, 18),
        ('Resize(x, "", scales)', 18, 18),
        (
            'Resize<axes = [-2, -1], keep_aspect_ratio_policy = "not_larger">(x, "", "", sizes)',
            18,
            2,
        ),
    ],
)
def test_a_resized_size_that_onnx_infers_too_small(call, opset, rows):
    x = np.arange(100, dtype="f").reshape(1, 1, 10, 10)
    result = checked(first_rows(call, "1,1,10,10", rows, opset), x=x)
    assert run(result, x=x)[0].shape[2] == rows


def test_a_resized_size_that_nobody_disputes_is_known():
    assert ops(optimized(first_rows('Resize(x, "", scales)', "1,1,5,5", 9))) == ["Resize"]


def test_output_padding_does_not_lengthen_a_transposed_convolution_of_same_size():
    model = parse(
        """g (float[1,1,4] x, float[1,1,3] w) => (float[N] y) {
            c = ConvTranspose<auto_pad = "SAME_UPPER", strides = [2], output_padding = [1]>(x, w)
            y = Einsum<equation = "bcn->n">(c)
        }"""
    )
    assert run(model, x=np.ones((1, 1, 4), "f"), w=np.ones((1, 1, 3), "f"))[0].shape == (8,)
    assert inferred_shape(model) != (9,)


@pytest.mark.parametrize("sizes", [("N", "M"), (1, 2)])
@pytest.mark.parametrize("equation", ["ij,ij->ij", "ij,ik->ik", "...j,...k->...k"])
def test_einsum_stretches_a_size_of_one(equation, sizes):
    model = parse(
        f"""g (float[{sizes[0]},3] a, float[{sizes[1]},3] b) => (float[K,3] y)
            <int64[1] zero = {{0}}> {{
            e = Einsum<equation = "{equation}">(a, b)
            rows = Shape<end = 1>(a)
            y = Slice(e, zero, rows)
        }}"""
    )
    assert run(checked(model, a=X[:1], b=X), a=X[:1], b=X)[0].shape == (1, 3)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ca,aB", [(2, 3), (3, 4)]),
        ("ii", [(3, 3)]),
        ("i...i", [(3, 2, 5, 3)]),
        ("k...a, ...ab", [(2, 1, 3), (5, 3, 4)]),
        ("...ab->b...", [(2, 3)]),
        (",i->i", [(), (3,)]),
    ],
)
def test_einsum_has_the_shape_that_numpy_gives(equation, shapes):
    names = ", ".join(f"x{i}" for i in range(len(shapes)))
    model = parse(f'g () => (y) {{ y = Einsum<equation = "{equation}">({names}) }}')
    for i, shape in enumerate(shapes):
        model.graph.input.append(helper.make_tensor_value_info(f"x{i}", TensorProto.FLOAT, shape))
    assert inferred_shape(model) == np.einsum(equation, *map(np.ones, shapes)).shape
