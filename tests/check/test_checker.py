"""Inventing inputs and comparing outputs, in the real ONNX Runtime."""

import numpy as np
import pytest

from tensorcse.check.comparing import MismatchError, compare
from tensorcse.check.samples import sample_feeds
from tensorcse.errors import CheckError, InputError
from tests.support.checks import check, shapes_of
from tests.support.small_models import model_of, repeating, weight


def encoder(positions):
    return model_of(
        """g (int64[batch, n] ids, int64[batch, n] types, int64[batch, n] attention_mask,
              int64[batch] lengths) => (float[batch, n, 4] y) {
            zero = Constant<value_ints = [0]>()
            n = Shape<start = 1>(ids)
            places = Slice(position_table, zero, n)
            words = Gather(word_table, ids)
            narrow = Cast<to = 6>(types)
            kinds = Gather(type_table, narrow)
            y = Sum(words, kinds, places)
        }""",
        word_table=weight(50, 4),
        type_table=weight(2, 4),
        position_table=weight(positions, 4),
    )


def test_indices_masks_and_lengths_are_sensible():
    feeds = sample_feeds(encoder(512), {"ids": (3, 60)})
    assert 40 < feeds["ids"].max() < 50
    assert set(feeds["types"].flat) == {0, 1}
    assert feeds["attention_mask"].sum(axis=1).tolist() == feeds["lengths"].tolist() == [60, 50, 40]


def test_sample_feeds_names_the_inputs_without_a_shape():
    with pytest.raises(InputError, match="sizes of 'x' are dynamic"):
        sample_feeds(repeating(), {})


@pytest.mark.parametrize(("positions", "longest"), [(4096, 640), (512, 512), (77, 64)])
def test_the_large_shape_stays_within_a_position_table(positions, longest):
    shapes = shapes_of(check(encoder(positions)), "ids")
    assert shapes == [(1, 16), (3, 37), (1, 1), (1, longest)]


def test_a_mask_covers_past_and_new_tokens():
    runs = check(
        model_of(
            """g (float[b, new] x, float[b, total] mask, float[b, past] cache) => (float[b, ?] y) {
                all = Concat<axis = 1>(cache, x)
                y = Mul(all, mask)
            }"""
        )
    )
    assert len(runs) == 4
    for run in runs:
        (_, new), (_, total), (_, past) = run.input_shapes.values()
        assert total == new + past


def test_channels_and_multiples_of_an_image():
    runs = check(
        model_of(
            """g (float[b, c, h, w] x) => (float[b, 5, h, w] y) {
                down = Conv<strides = [32, 32]>(x, kernel)
                up = ConvTranspose<strides = [32, 32]>(down, kernel)
                y = Add(x, up)
            }""",
            kernel=weight(2, 5, 32, 32),
        )
    )
    assert len(runs) >= 2
    assert all(c == 5 and h % 32 == w % 32 == 0 for _, c, h, w in shapes_of(runs, "x"))


@pytest.mark.parametrize(
    "graph",
    [
        "g (float[n] x) => (float y) { l = Log(x) y = ReduceSum<keepdims = 0>(l) }",
        "g (float[2] x, int64[n] i) => (float[n] y) { y = Gather(x, i) }",
        "g (float[a, b] x, float[c, d] z) => (float[a, d] y) { y = MatMul(x, z) }",
        "g (float[?, ?] x, float[?, ?] z) => (float[?, ?] y) { y = Add(x, z) }",
        "g (float[] x) => (float[] y) { y = Neg(x) }",
        "g (string[n] x) => (string[n] y) { y = Identity(x) }",
        "g (seq(float[n]) x) => (seq(float[n]) y) { y = Identity(x) }",
        "g (optional(float[n]) x) => (float[n] y) { y = OptionalGetElement(x) }",
        "g (uint8[n] x, bool[n] c, float16[n] h) => (uint8[n] y) { y = Where(c, x, x) }",
        "g () => (float[1] y) { y = Constant<value_floats = [1.0]>() }",
    ],
)
def test_every_run_compares_something(graph):
    runs = check(model_of(graph))
    assert len(runs) >= 2
    assert all(run.values_compared for run in runs)


def test_a_fault_that_shows_only_at_a_large_shape():
    header = "g (float[b, n] x) => (float[b, n] y)"
    clamped = model_of(
        header + "{ y = Slice(x, starts, ends, axes) }",
        starts=np.array([0]),
        ends=np.array([512]),
        axes=np.array([1]),
    )
    with pytest.raises(CheckError, match=r"'y' has shape \[1,512\], not \[1,640\]"):
        check(model_of(header + "{ y = Identity(x) }"), clamped)


def test_both_branches_of_a_static_model_run():
    graph = """g (bool c, float[3] x) => (float[3] y) {
        y = If(c) <then_branch = t () => (float[3] a) { a = %s(x) },
                   else_branch = e () => (float[3] b) { b = %s(x) }>
    }"""
    for wrong in (("Sin", "Neg"), ("Exp", "Sin")):
        with pytest.raises(CheckError):
            check(model_of(graph % ("Exp", "Neg")), model_of(graph % wrong))


def test_a_result_that_does_not_load_fails():
    with pytest.raises(CheckError, match="rejects the result"):
        check(repeating(), model_of("g (float[n, 32] x) => (float[n, 32] y) { y = Unheard(x) }"))


NOISY = """g (float[n] x) => (float[n] y) {
    %s
    a = RandomNormalLike(x)
    b = %s
    noise = Sub(a, b)
    y = %s(x, noise)
}"""


def test_random_outputs_are_really_compared():
    original = model_of(NOISY % ("", "RandomNormalLike(x)", "Add"))
    shifted = model_of(NOISY % ("unused = Neg(x)", "RandomNormalLike(x)", "Add"))
    assert all(run.values_compared for run in check(original, shifted))
    for wrong in (("", "RandomNormalLike(x)", "Mul"), ("", "Identity(a)", "Add")):
        with pytest.raises(CheckError):
            check(original, model_of(NOISY % wrong))


def test_a_model_that_rejects_every_invented_input():
    model = model_of(
        "g (float[n] x) => (float[7, 11] y) { y = Reshape(x, to) }", to=np.array([7, 11])
    )
    with pytest.raises(InputError, match=r"rejects every invented input.*--inputs"):
        check(model)
    assert set(shapes_of(check(model, shapes={"x": (77,)}), "x")) == {(77,)}
    assert shapes_of(check(model, inputs={"x": weight(77)}), "x") == [(77,)]
    with pytest.raises(InputError, match=r"rejects invented inputs at x \[78\]"):
        check(model, shapes={"x": (78,)})
    with pytest.raises(InputError, match="rejects the original"):
        check(model, inputs={"x": weight(78)})


def test_comparing_nothing_is_no_pass():
    with pytest.raises(InputError, match="all empty or NaN"):
        check(model_of("g (float[n] x) => (float[n] y) { z = Sub(x, x) y = Div(z, z) }"))


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({}, "no array for the model's input 'x'"),
        ({"z": weight(2, 32)}, "no input 'z'; its inputs are 'x'"),
        ({"x": np.zeros((2, 32))}, "is float64, but the model takes float32"),
        ({"x": weight(2, 31)}, r"has shape \[2,31\], but the model takes \[n,32\]"),
        ({"x": np.array([{}], object)}, "other than plain arrays"),
    ],
)
def test_bad_inputs(tmp_path, arrays, cause):
    np.savez(path := tmp_path / "inputs.npz", **arrays)
    with pytest.raises(InputError, match=rf"inputs\.npz: .*{cause}"):
        check(repeating(), inputs=path)


def f32(*values):
    return np.array(values, np.float32)


@pytest.mark.parametrize(
    ("got", "want"),
    [
        (f32(1, np.nan), f32(1, 2)),
        (f32(1, 2), f32(1, np.nan)),
        (f32(1, np.inf), f32(1, -np.inf)),
        (f32(1, -3e38), f32(1, -np.inf)),
        (f32(1.001), f32(1)),
        (f32(-1e9, 1, 1, 2), f32(-1e9, 1, 1, 1)),
        (np.array([2**60 + 1]), np.array([2**60])),
        (np.ones(2), f32(1, 1)),
        (f32(1), f32(1, 1)),
        ([f32(1)], [f32(1), f32(1)]),
        (None, f32(1)),
    ],
)
def test_differences(got, want):
    with pytest.raises(MismatchError, match="output 'y'"):
        compare({"y": got}, {"y": want})


def test_rounding_is_forgiven():
    count, error = compare(
        {"y": f32(1.000001, np.nan, np.inf, 0)}, {"y": f32(1, np.nan, np.inf, 1e-9)}
    )
    assert count == 3
    assert 0 < error < 1e-5
