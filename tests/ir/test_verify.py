from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from tensorcse.ir.constants import Const, in_memory
from tensorcse.ir.dialect import Dialect
from tensorcse.ir.parser import parse
from tensorcse.ir.program import Binding, Body, Function, Module, Opaque, Slot, Var
from tensorcse.ir.types import Type
from tensorcse.ir.verify import MalformedError, verify

VALID = """
dialect plain
func @helper(%p, %captured: float32[2]) {
  %q = Add(%p, %captured)
  return %q
}
func @main(%x: float32[2], %flag: bool[]) {
  %a = Neg(%x)
  %b = If(%flag, yes=func() { %inner = Abs(%a) return %inner }, no=func() { return %x })
  %c = call(%b, callee=@helper[%a])
  %d = call(%c, callee=@helper[%x])
  return %d
}
"""


class Parts:
    def __init__(self):
        self.module = parse(VALID, lambda _: Dialect)
        self.main = self.module.main
        self.x, self.flag = self.main.params
        self.neg, self.branch, self.call, self.last = self.main.bindings
        self.yes, self.no = (body.function for body in self.branch.bodies)
        self.helper = self.call.bodies[0].function


def change(part, field, value):
    """A fault that sets one field of one part."""
    return lambda p: setattr(getattr(p, part), field, value(p) if callable(value) else value)


FAULTS = {
    "parameter defined again": (1, change("no", "params", lambda p: [p.x])),
    "variable of two functions": (1, change("last", "results", lambda p: p.helper.results)),
    "never defined": (2, change("neg", "operands", (Var(),))),
    "read too early": (2, change("neg", "operands", lambda p: tuple(p.call.results))),
    "reads itself": (2, change("neg", "operands", lambda p: tuple(p.neg.results))),
    "body reads its own binding": (2, change("no", "results", lambda p: p.branch.results)),
    "read in the other branch": (2, change("no", "results", lambda p: p.yes.results)),
    "read after its branch": (2, change("main", "results", lambda p: p.yes.results)),
    "closed function reads its caller": (3, change("helper", "results", lambda p: [p.x])),
    "caller reads its callee": (3, change("main", "results", lambda p: p.helper.results)),
    "too many captures": (4, change("call", "bodies", lambda p: [Body("b", p.helper, (p.x,) * 3)])),
    "capture's dtype": (4, change("call", "bodies", lambda p: [Body("b", p.helper, (p.flag,))])),
    "too many operands": (4, change("call", "operands", lambda p: (p.x, p.x))),
    "too many results": (4, lambda p: p.call.results.append(Var())),
    "recursion": (5, lambda p: setattr(p.helper.bindings[0], "bodies", [Body("b", p.main, ())])),
    "binding twice": (6, lambda p: p.no.bindings.append(p.neg)),
    "body twice": (6, change("last", "bodies", lambda p: p.call.bodies)),
    "nested function twice": (6, change("last", "bodies", lambda p: [replace(p.branch.bodies[1])])),
    "operands in a list": (7, change("neg", "operands", lambda p: [p.x])),
    "number as operand": (7, change("neg", "operands", (1,))),
    "constant as result": (7, change("neg", "results", [Const.of(1)])),
    "omitted return value": (7, change("main", "results", [None])),
    "shape in a list": (8, change("x", "type", Type("float32", [2]))),
    "NumPy size": (8, change("x", "type", Type("float32", (np.int64(2),)))),
    "NumPy dtype": (8, change("x", "type", Type(np.dtype("float32")))),
    "negative size": (8, change("x", "type", Type("float32", (-1,)))),
    "contents too short": (8, change("x", "type", Type("int64", (2,), (1,)))),
    "data too short": (8, change("no", "results", [Const(Type("int8", (2,)), in_memory(b"1"))])),
    "list attribute": (9, change("neg", "attrs", {"axes": ([0],)})),
    "NumPy attribute": (9, change("helper", "attrs", {"alpha": np.float64(1)})),
    "unhashable text": (9, change("neg", "attrs", {"value": Opaque([])})),
    "slot past the operands": (9, change("neg", "attrs", {"args": (Slot(1),)})),
}


def test_accepts_a_valid_module():
    assert verify(Parts().module) is None


@pytest.mark.parametrize("fault", FAULTS)
def test_names_the_broken_invariant(fault):
    invariant, damage = FAULTS[fault]
    parts = Parts()
    damage(parts)
    with pytest.raises(MalformedError, match=rf"^invariant {invariant}: .*in '\w+'\)$"):
        verify(parts.module)


def test_reaches_the_end_of_a_long_chain():
    values = [Var() for _ in range(20_000)]
    bindings = [Binding("Neg", (a,), [b]) for a, b in pairwise(values)]
    with pytest.raises(MalformedError, match="'stray' is read where it is not defined"):
        verify(Module(Dialect(), Function(values[:1], bindings, [Var(name="stray")])))


def test_visits_a_shared_function_once():
    function = Function([], [], [])
    for _ in range(60):  # 2**60 paths
        calls = [Binding("call", (), [], {}, [Body("callee", function, ())]) for _ in range(2)]
        function = Function([], calls, [])
    assert verify(Module(Dialect(), function)) is None
