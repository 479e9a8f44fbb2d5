"""Lambda lifting, and merging across module-level functions."""

from tensorcse.ir.printer import to_text
from tensorcse.ir.verify import verify
from tensorcse.passes.lifting import lift, nest
from tests.support.programs import check, plain, read, simplified

NESTED = """
func @main(%x: float32[n], %y: float32[m]) {
  %r = my.Map(%x, body=func(%item) {
    %a = Mul(%item, %y)
    %b = my.Map(%a, body=func(%inner) {
      %c = Sum(%inner, %x, %a, %y, float32[]{1})
      return %c
    })
    return %b, %y
  })
  return %r
}
"""
LIFTED = """
func @inner(%inner, %x, %a, %y) {
  %c = Sum(%inner, %x, %a, %y, float32[]{1})
  return %c
}
func @outer(%item, %y, %x) {
  %a = Mul(%item, %y)
  %b = my.Map(%a, body=@inner[%x, %a, %y])
  return %b, %y
}
func @main(%x, %y) {
  %r = my.Map(%x, body=@outer[%y, %x])
  return %r
}
"""


def lifted(text):
    module = read(text)
    lift(module)
    verify(module)
    return module


def test_captures_become_parameters_at_every_level():
    assert plain(lifted(NESTED)) == plain(read(LIFTED))


def test_closed_functions_are_left_alone():
    assert to_text(lifted(LIFTED)) == to_text(read(LIFTED))


def test_captures_keep_their_symbolic_sizes():
    inner, _, main = lifted(NESTED).functions()
    assert [inner.params[1].type, inner.params[3].type] == [param.type for param in main.params]


def test_nesting_again_makes_a_private_copy():
    module = lifted(NESTED)
    (binding,) = module.main.bindings
    (closed,) = binding.bodies
    binding.bodies = [nest(closed), closed]
    verify(module)
    del binding.bodies[1]
    lift(module)
    assert plain(module) == plain(read(LIFTED))


def test_lifted_functions_take_no_name_that_is_in_use():
    module = lifted("""
        func @f0() { return }
        func @main() { my.Run(a=func() { return }, b=@f0, c=func() { return })  return }""")
    assert len(read(to_text(module).split("\n", 1)[1]).functions()) == 4


def test_functions_equal_up_to_renaming_merge_and_then_their_calls():
    check(
        """func @f(%a, %b) { %c = Add(%a, %b)  %d = Exp(%c)  return %d }
           func @g(%p, %q) { %r = Add(%q, %p)  %s = Identity(%r)  %t = Exp(%s)  return %t }
           func @main(%x, %y) {
             %u = call(%x, %y, callee=@f)  %v = call(%x, %y, callee=@g)
             %w = call(%u, %x, callee=@g)  %z = call(%v, %x, callee=@f)
             return %w, %z
           }""",
        """func @f(%a, %b) { %c = Add(%a, %b)  %d = Exp(%c)  return %d }
           func @main(%x, %y) {
             %u = call(%x, %y, callee=@f)  %w = call(%u, %x, callee=@f)  return %w, %w
           }""",
    )


def test_merging_cascades_through_callers():
    check(
        """func @f(%a) { %b = Exp(%a)  %c = Exp(%a)  %d = Mul(%b, %c)  return %d }
           func @g(%a) { %b = Exp(%a)  %d = Mul(%b, %b)  return %d }
           func @calls_f(%a) { %b = call(%a, callee=@f)  return %b }
           func @calls_g(%a) { %b = call(%a, callee=@g)  return %b }
           func @main(%x) {
             %u = call(%x, callee=@calls_f)  %v = call(%x, callee=@calls_g)  return %u, %v
           }""",
        """func @g(%a) { %b = Exp(%a)  %d = Mul(%b, %b)  return %d }
           func @calls_g(%a) { %b = call(%a, callee=@g)  return %b }
           func @main(%x) { %u = call(%x, callee=@calls_g)  return %u, %u }""",
    )


def test_functions_that_differ_stay_apart():
    program = """
        func @f(%a, %b) { %c = Sub(%a, %b)  return %c }
        func @swapped(%a, %b) { %c = Sub(%b, %a)  return %c }
        func @other_result(%a, %b) { return %a }
        func @other_default(%a, %b, "@alpha"=1.0) { return %a }
        func @main(%x, %y) {
          %p = call(%x, %y, callee=@f)             %q = call(%x, %y, callee=@swapped)
          %r = call(%x, %y, callee=@other_result)  %s = call(%x, %y, callee=@other_default)
          return %p, %q, %r, %s
        }"""
    check(program, program)


def test_an_impure_function_makes_its_calls_impure():
    check(
        """func @f(%a) { my.Log(%a)  return %a }
           func @g(%a) { my.Log(%a)  return %a }
           func @main(%x) { %u = call(%x, callee=@f)  %v = call(%x, callee=@g)  return %x }""",
        """func @f(%a) { my.Log(%a)  return %a }
           func @main(%x) { %u = call(%x, callee=@f)  %v = call(%x, callee=@f)  return %x }""",
    )


def test_an_uncalled_function_goes():
    check(
        """func @f(%a) { %b = Exp(%a)  return %b }
           func @main(%x) { %u = call(%x, callee=@f)  return %x }""",
        "func @main(%x) { return %x }",
    )


def test_each_call_has_its_own_sizes():
    main = simplified("""
        func @f(%a) { %b = Transpose(%a)  return %b }
        func @main(%x: float32[n, 2], %y: float32[3, m]) {
          %u = call(%x, callee=@f)  %v = call(%y, callee=@f)  return %u, %v
        }""").main
    assert [r.type.shape for r in main.results] == [p.type.shape[::-1] for p in main.params]


def test_a_call_with_known_contents_is_a_constant():
    check(
        """func @f(%a) { %b = Shape(%a)  return %b }
           func @main(%x: float32[5]) { %u = call(%x, callee=@f)  return %u }""",
        "func @main(%x) { return int64[1]{5} }",
    )
