"""Import and export lose nothing, and refuse what is no graph."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import tensorcse
from tensorcse.errors import InputError
from tests.support.onnx_runs import ops, optimized, parse, run


@pytest.mark.parametrize("opset", range(7, onnx.defs.onnx_opset_version() + 1))
def test_every_opset_is_optimized_and_kept(opset):
    model = parse("g (float[N] x) => (float[N] y) { a = Exp(x) b = Exp(x) y = Mul(a, b) }", opset)
    result = optimized(model)
    assert ops(result) == ["Exp", "Mul"]
    assert result.opset_import == model.opset_import


def test_scan_with_a_capture():
    model = parse(
        """g (float[2] s, float[N,2] xs, float[2] w) => (float[2] total, float[N,2] each) {
            total, each = Scan<num_scan_inputs = 1, body = b (float[2] c, float[2] x)
                => (float[2] next, float[2] out) {
                    k = Exp(w)
                    out = Mul(x, k)
                    next = Add(c, out)
                }>(s, xs)
        }"""
    )
    result = optimized(model)
    feeds = {"s": np.ones(2, "f"), "xs": np.ones((3, 2), "f"), "w": np.float32([1, 2])}
    assert ops(result) == ["Exp", "Scan"]
    for got, want in zip(run(result, **feeds), run(model, **feeds), strict=True):
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("opset", [12, 18])
def test_equal_sequences_as_two_outputs(opset):
    text = """g (float[2] x) => (seq(float[2]) p, seq(float[2]) q) {
        p = SequenceConstruct(x, x)
        q = SequenceConstruct(x, x)
    }"""
    p, q = run(optimized(parse(text, opset)), x=np.float32([1, 2]))
    assert np.array(p).tolist() == np.array(q).tolist() == [[1, 2], [1, 2]]


def test_sparse_initializer():
    model = parse("g (float[4] x) => (float[4] y) { y = Add(x, w) }")
    values = numpy_helper.from_array(np.float32([5]), "w")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64([2])), [4])
    model.graph.sparse_initializer.append(sparse)
    result, _ = tensorcse.optimize(model)
    assert list(result.graph.sparse_initializer) == [sparse]
    assert run(result, x=np.zeros(4, "f"))[0].tolist() == [0, 0, 5, 0]


def test_sub_byte_tensors_are_compared_by_value():
    model = parse(
        """g (float s) => (float[9] y) {
            a = DequantizeLinear(p, s)
            b = DequantizeLinear(q, s)
            c = DequantizeLinear(r, s)
            y = Concat<axis = 0>(a, b, c)
        }""",
        opset=21,
    )
    for name, values in {"p": [1, -2, 3], "q": [1, -2, 3], "r": [1, -2, 4]}.items():
        model.graph.initializer.append(helper.make_tensor(name, TensorProto.INT4, [3], values))
    result = optimized(model)
    assert len(result.graph.initializer) == 2
    assert run(result, s=np.array(1, "f"))[0].tolist() == [1, -2, 3, 1, -2, 3, 1, -2, 4]


def test_unknown_operators_stay_with_their_attributes_and_types():
    model = parse(
        """g (float[2] x) => (float[2] y) <float[2] a> {
            unused = acme.Log<level = "all", weights = [0.5, 1.5]>(x)
            a = acme.Draw(x)
            b = acme.Draw(x)
            y = Add(a, b)
        }""",
        domains=', "acme" : 3',
    )
    result = optimized(model)
    assert result.graph.node[:3] == model.graph.node[:3]
    assert result.graph.value_info == model.graph.value_info


def test_quantization_annotations_keep_what_they_name():
    model = parse(
        """g (float[2] x) => (float[2] y) <float scale = {0.5}> {
            a = Exp(x)
            b = Exp(x)
            y = Add(a, b)
        }"""
    )
    annotation = model.graph.quantization_annotation.add(tensor_name="b")
    annotation.quant_parameter_tensor_names.add(key="SCALE_TENSOR", value="scale")
    result = optimized(model)
    assert list(result.graph.quantization_annotation) == [annotation]
    assert [tensor.name for tensor in result.graph.initializer] == ["scale"]
    assert result.graph.node[0].output == ["b"]


def test_wrong_annotations_are_replaced_by_proven_ones():
    model = parse(
        """g (float[S] u, float[S] v) => (float[?] y) <float[7] a> {
            a = Exp(u)
            b = Exp(v)
            c = Relu(a)
            y = Concat<axis = 0>(b, c)
        }"""
    )
    sizes = {v.name: v.type.tensor_type.shape.dim[0] for v in optimized(model).graph.value_info}
    assert sizes["a"] == sizes["c"] != sizes["b"]
    assert sizes["a"].dim_param not in ("", "S")


def test_nodes_in_any_order():
    model = parse("g (float[2] x) => (float[2] y) { y = Neg(a) a = Exp(x) }")
    assert ops(optimized(model)) == ["Exp", "Neg"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("y = Neg(a) a = Exp(y)", "cycle"),
        ("y = Neg(ghost)", "'ghost' is used but never defined"),
        ("y = Neg(x) y = Exp(x)", "'y' is defined twice"),
    ],
)
def test_invalid_graphs(body, cause):
    with pytest.raises(InputError, match=cause):
        tensorcse.optimize(parse(f"g (float[2] x) => (float[2] y) {{ {body} }}"))


def test_recursive_function():
    text = """g (float[2] x) => (float[2] y) { y = local.F(x) }
        <domain: "local", opset_import: ["local" : 1]> F (v) => (w) { w = local.F(v) }"""
    with pytest.raises(InputError, match="calls itself"):
        tensorcse.optimize(parse(text, domains=', "local" : 1'))


@pytest.mark.parametrize("word", [b"Exp", b"inner"])
def test_names_that_are_not_utf8(word):
    data = parse("g (float x) => (float y) { inner = Exp(x) y = Neg(inner) }").SerializeToString()
    with pytest.raises(InputError, match="not UTF-8"):
        tensorcse.optimize(onnx.ModelProto.FromString(data.replace(word, b"\xff" + word[1:])))
