"""Stress cases for ONNX optimizers that merge, fold or drop nodes.

Each entry of ``CASES`` builds a small model that passes the full ONNX checker and runs
in onnxruntime. A correct optimizer keeps the interface, keeps the outputs for every
feed, and satisfies the case's ``check``.

Look-alike values usually feed a further node instead of being graph outputs: many
passes leave graph outputs alone, which would hide a bad merge.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper, parser

Feed = dict[str, np.ndarray]
Check = Callable[[onnx.ModelProto], None]


@dataclass(frozen=True)
class Case:
    """A model, inputs for it, and what must hold after it has been optimized.

    Attributes:
        model: The model to optimize.
        feeds: Inputs on which the original and optimized models are compared.
        check: Extra assertions on the optimized model.
        deterministic: If false, only the dtypes and shapes of outputs are comparable.
        external_data: If true, the model is saved with its weights in a side file.
    """

    model: onnx.ModelProto
    feeds: list[Feed]
    check: Check | None = None
    deterministic: bool = True
    external_data: bool = False


CASES: dict[str, Callable[[], Case]] = {}


def _case(function: Callable[[], Case]) -> Callable[[], Case]:
    CASES[function.__name__] = function
    return function


def _f32(values: ArrayLike) -> np.ndarray:
    return np.array(values, dtype=np.float32)


def _i64(values: ArrayLike) -> np.ndarray:
    return np.array(values, dtype=np.int64)


def _ramp(*shape: int) -> np.ndarray:
    """Return distinct non-zero values of both signs that float32 holds exactly."""
    count = int(np.prod(shape))
    return _f32((np.arange(count) - count // 2) * 0.5 + 0.25).reshape(shape)


def _model(
    text: str,
    *,
    opset: int = 18,
    ir_version: int = 9,
    domains: tuple[str, ...] = (),
    **initializers: np.ndarray,
) -> onnx.ModelProto:
    """Parse a model in ONNX text syntax; extra keywords become initializers."""
    imports = ", ".join([f'"" : {opset}', *(f'"{name}" : 1' for name in domains)])
    header = f"<ir_version: {ir_version}, opset_import: [{imports}]>"
    model = parser.parse_model(header + text)
    for name, array in initializers.items():
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def _both_branches(**feed: np.ndarray) -> list[Feed]:
    return [{"flag": np.array(flag), **feed} for flag in (True, False)]


def _nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _nodes(attribute.g)


def _keeps(op_type: str, count: int) -> Check:
    """Return a check that at least ``count`` nodes of one type are left."""

    def check(model: onnx.ModelProto) -> None:
        found = sum(node.op_type == op_type for node in _nodes(model.graph))
        assert found >= count, f"{found} of {count} {op_type} nodes are left"

    return check


def _stays_small(original: onnx.ModelProto) -> Check:
    """Return a check that the model grows by at most a quarter plus 16 KiB."""
    before = original.ByteSize()

    def check(model: onnx.ModelProto) -> None:
        after = model.ByteSize()
        assert after <= before * 1.25 + 16384, f"grew from {before} to {after} bytes"

    return check


def _random_case(model: onnx.ModelProto, feed: Feed) -> Case:
    """Return a case whose outputs are each the difference between two draws."""

    def check(optimized: onnx.ModelProto) -> None:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = 1
        options.log_severity_level = 4
        session = onnxruntime.InferenceSession(
            optimized.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )
        names = [output.name for output in session.get_outputs()]
        first, second = session.run(names, feed), session.run(names, feed)
        rows = list(zip(names, first, second, strict=True))
        merged = [name for name, gap, _ in rows if not gap.any()]
        assert not merged, f"two draws were merged: {merged}"
        frozen = [name for name, a, b in rows if np.array_equal(a, b)]
        assert not frozen, f"draws repeat from run to run: {frozen}"

    return Case(model, [feed], check, deterministic=False)


# Telling constants and attributes apart


@_case
def signed_zero_initializers() -> Case:
    """Tensors of 0.0 and -0.0 compare equal; they must not be merged."""
    model = _model(
        """g (float[2] x) => (float[2] p, float[2] q) {
            a = Div(x, plus)
            b = Div(x, minus)
            p = Neg(a)
            q = Neg(b)
        }""",
        plus=_f32([0.0, 0.0]),
        minus=_f32([-0.0, -0.0]),
    )
    return Case(model, [{"x": _ramp(2)}])


@_case
def constant_type_and_shape() -> Case:
    """Constants with equal bytes or values differ in type or shape; keep them apart."""
    model = _model(
        """g (float[2] x, int32[2] k, int64[2] n) => (
            float[2] p, int32[2] q, float[1,2] r, float[2,2] s, int64[2] t, float[2] u
        ) {
            p = Mul(x, flat)
            q = Add(k, bits)
            r = Mul(x, row)
            s = Mul(x, column)
            whole = Constant<value_int = 3>()
            real = Constant<value_float = 3.0>()
            t = Mul(n, whole)
            u = Mul(x, real)
        }""",
        flat=_f32([2, 3]),
        bits=_f32([2, 3]).view(np.int32),
        row=_f32([[2, 3]]),
        column=_f32([[2], [3]]),
    )
    feed = {"x": _ramp(2), "k": np.array([1, 2], np.int32), "n": _i64([4, 5])}
    return Case(model, [feed])


@_case
def tensor_attributes() -> Case:
    """Nodes that differ only inside a tensor attribute must stay apart."""
    model = _model(
        """g (float[N] x) => (float[N] p, float[N] q, int32[N] r) {
            size = Shape(x)
            a = ConstantOfShape<value = float[1] {2.0}>(size)
            b = ConstantOfShape<value = float[1] {5.0}>(size)
            c = ConstantOfShape<value = int32[1] {2}>(size)
            p = Sub(a, x)
            q = Sub(b, x)
            r = Neg(c)
        }"""
    )
    return Case(model, [{"x": _ramp(n)} for n in (1, 3)])


@_case
def string_tensors() -> Case:
    """Strings have no raw bytes and may join to equal text; compare them one by one."""
    model = _model(
        """g (int64[2] i) => (string[2] p, string[2] q, string[2] r, string[2] s) {
            a = Constant<value = string[2] {"re", "sign"}>()
            b = Constant<value = string[2] {"res", "ign"}>()
            p = Gather(a, i)
            q = Gather(b, i)
            r = Gather(c, i)
            s = Gather(d, i)
        }""",
        c=np.array(["no", "table"], dtype=object),
        d=np.array(["not", "able"], dtype=object),
    )
    return Case(model, [{"i": _i64([1, 0])}])


# Algebra


@_case
def non_finite_algebra() -> Case:
    """x*0, x-x, x/x and x==x look constant; NaN and infinity must still show."""
    model = _model(
        """g (float[4] x) => (
            float[4] y, float[4] z, float[4] w, bool[4] e, bool[4] n
        ) {
            product = Mul(x, zero)
            difference = Sub(x, x)
            ratio = Div(x, x)
            same = Equal(x, x)
            below = Less(x, zero)
            y = Neg(product)
            z = Neg(difference)
            w = Neg(ratio)
            e = Not(same)
            n = Not(below)
        }""",
        zero=_f32(0),
    )
    return Case(model, [{"x": _f32([np.nan, np.inf, -3, 0])}])


@_case
def add_zero_clears_sign() -> Case:
    """Adding 0.0 looks like a no-op; it must still turn -0.0 into 0.0."""
    model = _model(
        """g (float[3] x) => (float[3] y) {
            a = Add(x, zero)
            y = Reciprocal(a)
        }""",
        zero=_f32(0),
    )
    return Case(model, [{"x": _f32([-0.0, 0.0, 2])}])


@_case
def nearly_neutral_constants() -> Case:
    """A tiny epsilon is not 0 and 1.000002 is not 1; both must still be applied."""
    model = _model(
        """g (float[2] x) => (float[2] guarded, float[2] drift) {
            padded = Add(x, epsilon)
            guarded = Log(padded)
            scaled = Mul(x, almost_one)
            drift = Sub(scaled, x)
        }""",
        epsilon=_f32(1e-10),
        almost_one=_f32(1.000002),
    )
    return Case(model, [{"x": _f32([0, 4096])}])


@_case
def neutral_operand_broadcasts() -> Case:
    """Adding zeros or scaling by ones can broadcast; the larger shape must survive."""
    model = _model(
        """g (float[N] x) => (float[3] p, float[1,1,N] q, float[1,N] r) {
            a = Add(x, zeros)
            b = Mul(x, one)
            c = Expand(x, unit)
            p = Neg(a)
            q = Neg(b)
            r = Neg(c)
        }""",
        zeros=_f32([0, 0, 0]),
        one=_f32([[[1]]]),
        unit=_i64([1, 1]),
    )
    return Case(model, [{"x": _ramp(n)} for n in (3, 1)])


@_case
def operand_order() -> Case:
    """Swapped operands of ordered ops differ, and 0-x and 1/x are not x; keep all."""
    model = _model(
        """g (float[2,2] x, float[2,2] y) => (float[20,2] joined) {
            a = Sub(x, y)
            b = Sub(y, x)
            c = MatMul(x, y)
            d = MatMul(y, x)
            e = Concat<axis = 0>(x, y)
            f = Concat<axis = 0>(y, x)
            negated = Sub(zero, x)
            inverse = Div(one, x)
            joined = Concat<axis = 0>(a, b, c, d, e, f, negated, inverse)
        }""",
        zero=_f32(0),
        one=_f32(1),
    )
    return Case(model, [{"x": _ramp(2, 2), "y": _f32([[1, 2], [3, 5]])}])


@_case
def lossy_cast_chains() -> Case:
    """A cast there and back looks redundant; its rounding must still happen."""
    model = _model(
        """g (float[4] x) => (float[4] p, bool[4] q, float[4] r) {
            a = Abs(x)
            whole = Cast<to = 6>(a)
            back = Cast<to = 1>(whole)
            p = Neg(back)
            wide = Cast<to = 7>(a)
            truth = Cast<to = 9>(wide)
            q = Not(truth)
            half = Cast<to = 10>(a)
            widened = Cast<to = 1>(half)
            r = Neg(widened)
        }"""
    )
    return Case(model, [{"x": _f32([0.3, -1.7, 1000.3, 70000])}])


# Randomness


@_case
def random_twins() -> Case:
    """Identical unseeded random nodes are separate draws; both must survive."""
    model = _model(
        """g (float[1,64] x) => (
            float[1,64] normal, float[1,64] coin, int32[1,64] pick
        ) {
            a = RandomNormalLike(x)
            b = RandomNormalLike(x)
            normal = Sub(a, b)
            c = Bernoulli(x)
            d = Bernoulli(x)
            coin = Sub(c, d)
            e = Multinomial<sample_size = 64>(x)
            f = Multinomial<sample_size = 64>(x)
            pick = Sub(e, f)
        }"""
    )
    return _random_case(model, {"x": np.full((1, 64), 0.5, np.float32)})


@_case
def random_without_inputs() -> Case:
    """Random nodes with no or constant inputs look foldable; they must stay random."""
    model = _model(
        """g (float[64] x) => (float[64] uniform, float[64] normal) {
            a = RandomUniform<shape = [64]>()
            b = RandomUniform<shape = [64]>()
            c = RandomNormalLike(template)
            d = RandomNormalLike(template)
            first_gap = Sub(a, b)
            second_gap = Sub(c, d)
            uniform = Mul(first_gap, x)
            normal = Mul(second_gap, x)
        }""",
        template=_ramp(64),
    )
    return _random_case(model, {"x": _ramp(64)})


@_case
def training_dropout() -> Case:
    """Dropout in training mode is random; it must not be removed, merged or folded."""
    model = _model(
        """g (float[64] x, bool mode) => (
            float[64] on, float[64] fed, float[64] fixed
        ) {
            a = Dropout(x, ratio, training)
            b = Dropout(x, ratio, training)
            on = Sub(a, b)
            c = Dropout(x, ratio, mode)
            d = Dropout(x, ratio, mode)
            fed = Sub(c, d)
            e = Dropout(weights, ratio, training)
            f = Dropout(weights, ratio, training)
            fixed = Sub(e, f)
        }""",
        ratio=_f32(0.5),
        training=np.array(True),
        weights=_ramp(64),
    )
    return _random_case(model, {"x": _ramp(64), "mode": np.array(True)})


# Node signatures and the graph interface


@_case
def split_output_count() -> Case:
    """Splits can differ only in their number of outputs; they must stay apart."""
    model = _model(
        """g (float[6] x) => (float[3] p, float[2] q) {
            a, b = Split(x)
            c, d, e = Split(x)
            p = Mul(a, b)
            q = Sum(c, d, e)
        }""",
        opset=13,
    )
    return Case(model, [{"x": _ramp(6)}])


@_case
def optional_outputs() -> Case:
    """Twin nodes ask for different optional outputs; each one used must be produced."""
    model = _model(
        """g (float[2,4] x) => (float[2,4] p, float[2,4] q) {
            a, "", spread = LayerNormalization(x, gain)
            b, mean, "" = LayerNormalization(x, gain)
            p = Mul(a, spread)
            q = Mul(b, mean)
        }""",
        gain=_f32([1, 2, 3, 4]),
    )
    return Case(model, [{"x": _ramp(2, 4)}])


@_case
def duplicate_graph_outputs() -> Case:
    """Several outputs hold one value; every name must remain, in the same order."""
    model = _model(
        """g (float[3] x) => (float[3] z, float[3] a, float[3] m, float[3] later) {
            hidden = Exp(x)
            a = Exp(x)
            z = Exp(x)
            m = Identity(z)
            later = Add(hidden, z)
        }"""
    )
    return Case(model, [{"x": _ramp(3)}])


@_case
def unused_input() -> Case:
    """An input read only by dead code is still fed by callers; it must be kept."""
    model = _model(
        """g (float[2] spare, float[2] x) => (float[2] y) {
            dead = Exp(spare)
            y = Neg(x)
        }"""
    )
    return Case(model, [{"spare": _ramp(2), "x": _ramp(2)}])


@_case
def overridable_initializer() -> Case:
    """An initializer that is also an input is a default; it must stay overridable."""
    model = _model(
        """g (float[2] x, float[2] gain) => (float[2] y) {
            a = Neg(gain)
            b = Neg(fixed)
            scaled = Mul(x, a)
            y = Add(scaled, b)
        }""",
        gain=_f32([2, 3]),
        fixed=_f32([2, 3]),
    )
    return Case(model, [{"x": _ramp(2)}, {"x": _ramp(2), "gain": _f32([7, 9])}])


# Subgraphs and functions


@_case
def subgraph_captures() -> Case:
    """Values read only inside branches look dead; merging must rewire those reads."""
    model = _model(
        """g (bool flag, float[2] x) => (float[2] y) {
            outer = Exp(x)
            twin = Exp(x)
            other = Abs(x)
            a = If(flag) <
                then_branch = t1 () => (float[2] r) { r = Mul(twin, second) },
                else_branch = e1 () => (float[2] r) { r = Identity(twin) }
            >
            b = If(flag) <
                then_branch = t2 () => (float[2] r) { r = Mul(other, second) },
                else_branch = e2 () => (float[2] r) { r = Identity(other) }
            >
            gap = Sub(a, b)
            y = Sum(gap, outer, first)
        }""",
        first=_f32([2, 3]),
        second=_f32([2, 3]),
    )
    return Case(model, _both_branches(x=_ramp(2)))


@_case
def guarded_branch() -> Case:
    """Work valid only under its condition must not be hoisted or shared outside it."""
    model = _model(
        """g (float[N] x) => (float y) {
            size = Size(x)
            long_enough = Greater(size, index)
            a = If(long_enough) <
                then_branch = t1 () => (float r) { r = Gather(x, index) },
                else_branch = e1 () => (float r) { r = ReduceMin<keepdims = 0>(x) }
            >
            b = If(long_enough) <
                then_branch = t2 () => (float r) { r = Gather(x, index) },
                else_branch = e2 () => (float r) { r = ReduceMax<keepdims = 0>(x) }
            >
            y = Mul(a, b)
        }""",
        index=_i64(4),
    )
    return Case(model, [{"x": _ramp(n)} for n in (6, 2)])


@_case
def function_attribute_references() -> Case:
    """Attribute references have no value yet; each must resolve from its own call."""
    model = _model(
        """g (float[4] x) => (float[4] y) {
            a = local.Blend<low = 0.25, high = 0.5, gain = 2.0>(x)
            b = local.Blend<low = 0.5, high = 4.0, gain = 3.0>(x)
            y = Sub(a, b)
        }
        <domain: "local", opset_import: ["" : 18]>
        Blend <low, high, gain> (v) => (w) {
            p = LeakyRelu<alpha: float = @low>(v)
            q = LeakyRelu<alpha: float = @high>(v)
            k = Constant<value_float: float = @gain>()
            squared = Mul(k, k)
            scaled = Mul(p, squared)
            w = Add(scaled, q)
        }""",
        domains=("local",),
    )
    return Case(model, [{"x": _ramp(4)}])


@_case
def custom_domain_namesakes() -> Case:
    """Ops in another domain can reuse standard names; standard rules must not apply."""
    model = _model(
        """g (float[4] x) => (float[16] y) {
            a = Relu(x)
            b = vendor.Relu(x)
            c = vendor.Identity(x)
            d = com.microsoft.Gelu(x)
            y = Concat<axis = 0>(a, b, c, d)
        }
        <domain: "vendor", opset_import: ["" : 18]>
        Relu (v) => (w) { w = Abs(v) }
        <domain: "vendor", opset_import: ["" : 18]>
        Identity (v) => (w) { w = Neg(v) }""",
        domains=("vendor", "com.microsoft"),
    )
    return Case(model, [{"x": _ramp(4)}])


# Quantization


@_case
def quantized_weights() -> Case:
    """Dequantizing a weight looks foldable; the node and the int8 data must stay."""
    model = _model(
        """g (float[1,4] x) => (float[1,4] y) {
            w = DequantizeLinear(packed, scale, zero)
            y = MatMul(x, w)
        }""",
        packed=np.arange(16, dtype=np.int8).reshape(4, 4),
        scale=_f32(0.25),
        zero=np.array(0, np.int8),
    )
    return Case(model, [{"x": _ramp(1, 4)}], _keeps("DequantizeLinear", 1))


@_case
def dequantize_per_consumer() -> Case:
    """Runtimes fuse each op with its own DequantizeLinear; twins must not merge."""
    model = _model(
        """g (float[4] x) => (uint8[4] p, uint8[4] q) {
            packed = QuantizeLinear(x, scale, zero)
            a = DequantizeLinear(packed, scale, zero)
            b = DequantizeLinear(packed, scale, zero)
            gate = Sigmoid(a)
            leaky = LeakyRelu(b)
            p = QuantizeLinear(gate, scale, zero)
            q = QuantizeLinear(leaky, scale, zero)
        }""",
        scale=_f32(0.125),
        zero=np.array(128, np.uint8),
    )
    return Case(model, [{"x": _f32([-1.3, 0.3, 2, 99])}], _keeps("DequantizeLinear", 2))


# Shapes


@_case
def reshape_zero_copies_dimension() -> Case:
    """A 0 in a Reshape copies from its direct input; fusing must not rebind it."""
    model = _model(
        """g (float[N,6] x) => (float[3,?] y) {
            a = Reshape(x, first)
            b = Reshape(a, second)
            y = Neg(b)
        }""",
        first=_i64([3, 2, -1]),
        second=_i64([0, -1]),
    )
    return Case(model, [{"x": _ramp(n, 6)} for n in (2, 3, 4)])


@_case
def dynamic_shapes() -> Case:
    """Shapes are only partly static; unknown sizes must be neither fixed nor tied."""
    model = _model(
        """g (float[N,2,3] x, float[?] u, float[?] v) => (
            float[N,6] flat, float[?] wide
        ) {
            size = Shape(x)
            batch = Gather(size, first)
            target = Concat<axis = 0>(batch, six)
            flat = Reshape(x, target)
            u_size = Shape(u)
            v_size = Shape(v)
            a = Expand(u, u_size)
            b = Expand(u, v_size)
            wide = Add(a, b)
        }""",
        first=_i64([0]),
        six=_i64([6]),
    )
    sizes = ((1, 2, 2), (4, 1, 3), (0, 3, 1))
    feeds = [{"x": _ramp(n, 2, 3), "u": _ramp(a), "v": _ramp(b)} for n, a, b in sizes]
    return Case(model, feeds)


@_case
def same_name_different_size() -> Case:
    """Exports reuse one size name for unrelated inputs; callers feed different sizes."""
    model = _model(
        """g (float[S] source, float[S] target) => (int64[1] gap) {
            a = Shape(source)
            b = Shape(target)
            gap = Sub(a, b)
        }"""
    )
    feeds = [{"source": _ramp(a), "target": _ramp(b)} for a, b in ((3, 3), (5, 2))]
    return Case(model, feeds)


# The file itself


@_case
def folding_blowup() -> Case:
    """Tiny constants expand into large tensors; folding must not inflate the file."""
    model = _model(
        """g (int64[2] i) => (float[2,256] p, float[2,256] q, float[2,256] r) {
            filled = ConstantOfShape<value = float[1] {3.0}>(size)
            tiled = Tile(first, size)
            expanded = Expand(second, size)
            p = Gather(filled, i)
            q = Gather(tiled, i)
            r = Gather(expanded, i)
        }""",
        size=_i64([2048, 256]),
        first=_f32([[5]]),
        second=_f32([[7]]),
    )
    return Case(model, [{"i": _i64([0, 2047])}], _stays_small(model))


@_case
def shared_weight_transposed() -> Case:
    """A weight is used directly and transposed; folding must not store it twice."""
    model = _model(
        """g (int64[2] ids) => (float[2,1024] logits) {
            embedded = Gather(table, ids)
            head = Transpose(table)
            logits = MatMul(embedded, head)
        }""",
        table=_f32(np.arange(1024 * 64) % 13).reshape(1024, 64),
    )
    return Case(model, [{"ids": _i64([3, 500])}], _stays_small(model))


@_case
def external_weights() -> Case:
    """Weights in a side file look empty inline; their real bytes must be compared."""
    model = _model(
        """g (int64[2] i) => (float[6] y) {
            a = Gather(first, i)
            b = Gather(second, i)
            c = Gather(repeat, i)
            y = Concat<axis = 0>(a, b, c)
        }""",
        first=_ramp(1024),
        second=_ramp(1024) * 3,
        repeat=_ramp(1024),
    )
    return Case(model, [{"i": _i64([1, 900])}], external_data=True)


@_case
def metadata_survives() -> Case:
    """Rebuilding a model drops annotations easily; every one must be carried over."""
    model = _model(
        """g (float[2] x) => (float[2] y) {
            a = Exp(x)
            b = Exp(x)
            y = Mul(a, b)
        }""",
        ir_version=10,
    )
    model.doc_string = "model notes"
    model.domain = "org.example"
    model.model_version = 7
    helper.set_model_props(model, {"labels": "cat,dog"})
    model.graph.doc_string = "graph notes"
    model.graph.input[0].doc_string = "input notes"
    model.graph.output[0].doc_string = "output notes"
    model.graph.node[-1].metadata_props.add(key="layer", value="head")

    def annotations(proto: onnx.ModelProto) -> dict[str, object]:
        graph = proto.graph
        tags = itertools.chain.from_iterable(n.metadata_props for n in graph.node)
        return {
            "model doc": proto.doc_string,
            "model domain": proto.domain,
            "model version": proto.model_version,
            "model props": {p.key: p.value for p in proto.metadata_props}.get("labels"),
            "graph doc": graph.doc_string,
            "input doc": graph.input[0].doc_string,
            "output doc": graph.output[0].doc_string,
            "node props": {tag.key: tag.value for tag in tags}.get("layer"),
        }

    want = annotations(model)

    def check(optimized: onnx.ModelProto) -> None:
        lost = [key for key, got in annotations(optimized).items() if got != want[key]]
        assert not lost, f"lost: {', '.join(lost)}"

    return Case(model, [{"x": _ramp(2)}], check)


@_case
def old_ir_initializers() -> Case:
    """IR version 3 lists initializers as inputs; folding must leave a valid model."""
    model = _model(
        """g (float[2,2] x, float[2] w) => (float[2,2] y) {
            column = Unsqueeze<axes = [1]>(w)
            y = Mul(x, column)
        }""",
        opset=8,
        ir_version=3,
        w=_f32([2, 3]),
    )
    return Case(model, [{"x": _ramp(2, 2)}])
