"""Before and after programs in the text form, compared without names and types."""

from tensorcse.dialects import dialect_by_name
from tensorcse.ir.parser import parse
from tensorcse.ir.printer import to_text
from tensorcse.ir.verify import verify
from tensorcse.passes.lifting import lift
from tensorcse.passes.simplify import simplify
from tensorcse.targets.onnxruntime.rewrites import OnnxRewrites

END = 2**63 - 1


def read(text, opset=18):
    module = parse(f'dialect onnx(opsets=(("", {opset}),)) {text}', dialect_by_name)
    verify(module)
    return module


def plain(module):
    return to_text(module, names=False, types=False)


def simplified(text, opset=18):
    module = read(text, opset)
    simplify(module, OnnxRewrites(module), after_pass=verify)
    return module


def check(before, after, opset=18):
    """`before` simplifies to `after`, and no further. Bodies may be written nested in both."""
    module, expected = read(before, opset), read(after, opset)
    lift(expected)
    for _ in range(2):
        simplify(module, OnnxRewrites(module), after_pass=verify)
        assert plain(module) == plain(expected), f"{plain(module)}\nexpected {plain(expected)}"


def check_body(params, before, after, opset=18):
    """The same for one function, given its parameters and its body before and after."""
    check(f"func @main({params}) {{ {before} }}", f"func @main({params}) {{ {after} }}", opset)


def check_kept(params, body, opset=18):
    check_body(params, body, body, opset)


def ints(*values):
    return f"int64[{len(values)}]{{{', '.join(map(str, values))}}}"


def floats(values, dtype="float32"):
    return f"{dtype}[{len(values)}]{{{', '.join(map(str, values))}}}"
