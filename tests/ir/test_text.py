import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorcse.dialects import dialect_by_name
from tensorcse.errors import InputError
from tensorcse.ir import sizes
from tensorcse.ir.constants import NUMPY_DTYPES, Computed, Const, in_memory
from tensorcse.ir.parser import MAX_DEPTH, parse
from tensorcse.ir.printer import to_text
from tensorcse.ir.program import Binding, Body, Function, Module, Opaque, Var
from tensorcse.ir.syntax import KEYWORDS
from tensorcse.ir.types import Type
from tensorcse.ir.verify import verify
from tests.support.toy_dialect import EVERYTHING, Toy

seeded = settings(max_examples=100, derandomize=True, database=None, deadline=None)


def read(text):
    return parse(text, lambda _: Toy)


def round_trip(function):
    text = to_text(Module(Toy(), function))
    assert all(line.isascii() and line.isprintable() for line in text.split("\n"))
    module = read(text)
    verify(module)
    assert to_text(module) == text
    return module.main


def test_prints_what_it_read():
    module = read(EVERYTHING)
    verify(module)
    assert to_text(module) == EVERYTHING


def test_blocks_come_from_effects_not_from_the_text():
    module = read("dialect toy func @f(%x) { dataflow { Print(%x) } %y = Neg(%x) # why\n return }")
    assert "  Print(%x)\n  dataflow {\n    %y = Neg(%x)\n  }\n" in to_text(module)


def test_dialect_settings_survive():
    text = 'dialect onnx(opsets=(("", 13), ("com.microsoft", 1)))\n\nfunc @main() {\n  return\n}\n'
    assert to_text(parse(text, dialect_by_name)) == text


@seeded
@given(st.text(min_size=1) | st.sampled_from([*sorted(KEYWORDS), "\x1b[2J", "\u202e", "\udc80"]))
def test_any_name_stays_text(name):
    x = Var(Type(name, (sizes.symbol(name, low=1),), None, name), name)
    callee = Function([], [], [], name=name)
    attrs = {name: (name, Opaque(name))}
    handle = Const(Type(name), None, name)
    binding = Binding(name, (x, handle), [], attrs, [Body(name, callee, ())])
    main = round_trip(Function([x], [binding], [x]))
    (copy,) = main.bindings
    assert (copy.op, copy.attrs, copy.bodies[0].role) == (name, attrs, name)
    assert [atom.name for atom in copy.operands] == [name, name]


def test_equal_names_stay_different_things():
    params = [
        Var(Type("float32", (sizes.symbol("n"),)), name) for name in ("x", "x", "x.1", "", "0")
    ]
    main = round_trip(Function(params, [], params[::-1]))
    assert main.results == main.params[::-1]
    assert len({param.type for param in main.params}) == len(params)


@seeded
@given(st.sampled_from(sorted(NUMPY_DTYPES)), st.binary(min_size=16, max_size=16))
def test_small_constants_keep_their_bits(dtype, data):
    const = Const(Type(dtype, (16 // np.dtype(dtype).itemsize,)), in_memory(data))
    (copy,) = round_trip(Function([], [], [const])).results
    assert (copy.type, copy.array().tobytes()) == (const.type, data)


@pytest.mark.parametrize("bits", [0, 1, 1 << 63, 0x7FF << 52, 0xFFF << 52, 0x7FF8 << 48, 2**64 - 1])
def test_floats_keep_their_bits(bits):
    data = struct.pack("<Q", bits)
    (value,) = struct.unpack("<d", data)
    main = round_trip(Function([], [], [Const.of(value)], {"alpha": value}))
    assert struct.pack("<d", main.attrs["alpha"]) == main.results[0].array().tobytes() == data


def test_a_large_constant_is_not_read():
    weight = Const(Type("float32", (1000,)), Computed(4000, lambda: pytest.fail("read")), "w")
    first, second = round_trip(Function([], [], [weight, weight])).results
    assert first is second
    assert (first.type, first.data) == (weight.type, None)


def test_comparison_ignores_names_but_not_wiring():
    def plain(function):
        return to_text(read(f"dialect toy func {function}"), names=False)

    original = plain("@f(%a: int8[n], %b: int8[m]) { %c = Sub(%a, %b) return %c }")
    assert original == plain("@g(%b: int8[m], %a: int8[k]) { %d = Sub(%b, %a) return %d }")
    assert original != plain("@f(%a: int8[n], %b: int8[m]) { %c = Sub(%b, %a) return %c }")
    assert original != plain("@f(%a: int8[n], %b: int8[n]) { %c = Sub(%a, %b) return %c }")


def test_a_long_chain():
    steps = "\n".join(f"%{i + 1} = Neg(%{i})" for i in range(3000))
    main = read(f"dialect toy func @f(%0) {{ {steps} return %3000 }}").main
    assert len(round_trip(main).bindings) == 3000


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("%y = Neg(%z)", "%z is not defined here"),
        ("%y = Neg(%y)", "%y is not defined here"),
        ("%x = Neg(%x)", "%x is defined twice"),
        ("If(b=func() { %y = F() return }) Neg(%y)", "%y is not defined here"),
        ("call(callee=@main)", "@main is not defined here"),
        ("Neg($w)", r"\$w is not defined here"),
        ("Neg(%x %x)", r'expected "\)", found "x"'),
        ("Neg(a=1, a=2)", "a is defined twice"),
        ('Neg(a="open)', "a string is not closed"),
        (r'Neg(a="\q")', "a string has a bad escape"),
        ("Neg(\x1b)", r'stray "\\u001b"'),
        ("Neg(int8[1]{300})", "an element is no int8"),
        ("Neg(int8[1]{0.5})", "an element is no int8"),
        ("Neg(int8[2]{1})", r"the elements do not fill the shape \[2\]"),
        ("Neg(int8[n]{1})", "the sizes of a constant must be numbers"),
        ("Neg(int4[1]{1})", 'the elements of "int4" must be given as bits'),
        ('Neg(int4[1]{bits "x"})', "bits must be pairs"),
        ('Neg(a=bits "00")', "a float has 8 bytes"),
        ("Neg(a=slot())", "expected one argument"),
        ("%y: int8[sqrt(n)] = F()", '"sqrt" is no function of sizes'),
        ("%y: int8[floordiv(n)] = F()", "floordiv cannot take 1 arguments"),
        ("%y: int8[1.5] = F()", "expected an integer"),
        pytest.param(f"%y: int8[n*{'9' * 400}] = F()", "a size is too large", id="large"),
        pytest.param(f"F(a={'9' * 5000})", "a number is too long", id="long"),
        pytest.param("F(a=" + "(" * 5000, "nested more than", id="deep tuple"),
        pytest.param("%y: int8[" + "min(" * 5000, "nested more than", id="deep size"),
        pytest.param("F(b=func() {" * 5000, "nested more than", id="deep function"),
    ],
)
def test_errors_give_line_and_cause(line, cause):
    with pytest.raises(InputError, match=f"^line 3: {cause}"):
        read(f"dialect toy\nfunc @main(%x) {{\n{line}\nreturn %x }}")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", 'expected "dialect", found the end'),
        ("dialect tflite", "unknown dialect 'tflite'"),
        ("dialect onnx(colour=1)", 'these are not the settings of dialect "onnx"'),
    ],
)
def test_a_bad_header(text, cause):
    with pytest.raises(InputError, match=f"^line 1: {cause}"):
        parse(text, dialect_by_name)


def test_calls_count_as_nesting():
    def chain(depth):
        calls = (f"func @{i + 1}() {{ call(callee=@{i}) return }}" for i in range(depth - 1))
        return read("dialect toy func @0() { return } " + " ".join(calls))

    assert round_trip(chain(MAX_DEPTH).main).name == str(MAX_DEPTH - 1)
    with pytest.raises(InputError, match="nested more than"):
        chain(MAX_DEPTH + 1)


def test_text_that_is_cut_off_is_refused():
    for end in range(EVERYTHING.index("@main"), len(EVERYTHING) - 1):
        with pytest.raises(InputError, match=r"^line \d+: "):
            read(EVERYTHING[:end])
