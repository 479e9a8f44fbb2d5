"""A dialect of no framework, and a program with all that the text form can say."""

from tensorcse.ir.dialect import Dialect, Permit

EVERYTHING = """\
dialect toy
size k >= -inf
const $weight: float32[512, 3]

func @scale(%p, %factor: float32[], mode="fast") {
  dataflow {
    %q = Mul(%p, %factor)
  }
  return %q
}

func @main(%x: float32[n, 2*n+1] layout "cpu", %"a b": int64[2]{floordiv(n, 2), -k}, %any: ?[1]) {
  dataflow {
    %y, _, %z: float32 = com.example.Norm(%x, _, $weight, axes=(0,), eps=1e-05, flag=true)
    %w = call(%y, callee=@scale[float32[]{-0.0}])
  }
  Print(%w, args=(slot(0), none, opaque("torch.float32")), value=bfloat16[1]{bits "803f"})
  %r = Loop(int64[]{3}, bool[2]{true, false}, body=func(%i) {
    Print(%i, %z)
    return
  })
  return %r, %x
}
"""


class Toy(Dialect):
    name = "toy"

    def permits(self, binding):
        return Permit.NONE if binding.op == "Print" else Permit.PURE
