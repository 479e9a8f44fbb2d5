"""A region is printed, parsed and verified like any other operator."""

from dataclasses import replace

import pytest

from tensorcse.dialects import dialect_by_name
from tensorcse.ir.parser import parse
from tensorcse.ir.printer import to_text
from tensorcse.ir.verify import MalformedError, verify
from tensorcse.plan.moves import apply_region
from tests.support.programs import read
from tests.support.region_cases import CASES, heads, start_of
from tests.support.regions import around, in_pieces
from tests.support.small_models import weight

TEXT = """
func @body(%x: float32[n, 8] cut(0)) {
  %h: float32[n, 8] cut(0) = Relu(%x)
  %y: float32[n, 8] cut(0) = Neg(%h)
  %s: float32[1, 1] = ReduceSum(%h)
  return %y, %s
}
func @main(%x: float32[n, 8]) {
  %y: float32[n, 8], %s: float32[1, 1] = chunked(%x,
    alignment=1, halo=0, length=64, rows=size(n), piece=16, body=@body)
  return %y, %s
}"""


@pytest.mark.parametrize("case", CASES)
def test_a_planned_program_survives_its_text(case):
    state, values = start_of(heads(CASES[case]), x=weight(64, 8))
    state = apply_region(state, in_pieces(around(state, values["h"], 0)[-1], 4))
    text = to_text(replace(state.problem.runtime.module, main=state.planned().function))
    verify(parsed := parse(text, dialect_by_name))
    assert "chunked(" in text
    assert to_text(parsed) == text


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("piece=16", "piece=0", "out of range"),
        ("alignment=1", "alignment=3", "not aligned"),
        ("length=64, ", "", "attributes of a tiling"),
        ("halo=0", "halo=1", "has a halo"),
        ("rows=size(n)", "rows=size(n + 2)", "leaves rows out"),
        ("rows=size(n)", "rows=size(n - 2)", "adds some twice"),
        ("%h: float32[n, 8] cut(0)", "%h: float32[n, 8]", "before it is complete"),
        ("%h: float32[n, 8] cut(0)", "%h: float32[n, 8] cut(2)", "not there"),
        ("[n, 8] cut(0)) {", "[n, 8] cut(0, 1, 1, 4)) {", "cannot slice"),
        ("return %y, %s\n}\nfunc", "return %s, %y\n}\nfunc", "types of its body"),
    ],
)
def test_a_malformed_region_is_named(old, new, fault):
    read(TEXT)
    with pytest.raises(MalformedError, match=fault):
        read(TEXT.replace(old, new))
