"""The groups of nodes that a default session replaces by one kernel, as far as memory shows it."""

from collections.abc import Callable, Set
from dataclasses import dataclass, field

from tensorcse.dialects.onnx.operators import names
from tensorcse.ir.constants import Const
from tensorcse.ir.program import Atom, Binding, Var
from tensorcse.targets.onnxruntime.memory.graph import Graph

_ACTIVATIONS = ("Clip", "HardSigmoid", "LeakyRelu", "Relu", "Sigmoid", "Tanh")
_QUANTIZED_KERNELS = names(
    """Add AveragePool Concat Conv Gemm GlobalAveragePool LeakyRelu MatMul MaxPool Mul Reshape
    Resize Sigmoid Softmax Transpose"""
)

_KEEP_SCALE = ("MaxPool", "Reshape", "Resize", "Transpose")


@dataclass
class Fusions:
    """Attributes:

    inner: Bindings whose results never exist, because the kernel of their user computes them.
    epilogues: Bindings that the kernel before them applies, with the operand that it gives them.
    replaced: Bindings that become part of a new node.
    biased_gelus: The last bindings of GELUs that take a bias in.
    """

    inner: set[Binding] = field(default_factory=set)
    epilogues: dict[Binding, int] = field(default_factory=dict)
    replaced: set[Binding] = field(default_factory=set)
    biased_gelus: set[Binding] = field(default_factory=set)


def find_fusions(graph: Graph, folded: Set[Binding]) -> Fusions:
    finder = _Finder(graph, folded)
    for binding in graph.bindings:
        rule = _RULES.get(binding.op)
        if rule and binding not in folded and binding.operands and binding.results:
            rule(finder, binding)
    return finder.found


class _Finder:
    def __init__(self, graph: Graph, folded: Set[Binding]) -> None:
        self._graph, self._folded, self.found = graph, folded, Fusions()

    def _is_constant(self, atom: Atom | None) -> bool:
        return isinstance(atom, Const) or self._graph.maker.get(atom) in self._folded

    def _variable(self, binding: Binding) -> Atom | None:
        """Its one operand that is no constant."""
        found = {atom for atom in binding.uses() if not self._is_constant(atom)}
        return found.pop() if len(found) == 1 else None

    def _scales(self, binding: Binding) -> bool:
        if binding in self.found.replaced:
            return False
        constants = [atom for atom in binding.uses() if self._is_constant(atom)]
        return len(constants) == 1 and constants[0].type.shape in ((), (1,))

    def _fuse(self, group: list[Binding]) -> None:
        self.found.inner.update(group[:-1])
        self.found.replaced.update(group)

    def _append(self, kernel: Binding, epilogue: Binding) -> Binding:
        self.found.epilogues[epilogue] = epilogue.operands.index(kernel.results[0])
        return epilogue

    def _leading_to(self, group: list[Binding], *ops: str) -> list[Binding]:
        """The private makers among `ops` that compute the group's operands from one value."""
        makers = (self._graph.private_maker(a, *ops) for b in group for a in b.uses())
        return [m for m in makers if m and m not in group and self._variable(m)]

    def gelu(self, core: Binding) -> None:
        """x * (1 + core(...)) / 2, with the half applied to x or to the whole product."""
        group = [core] if core.op == "Gelu" else self._graph.chain(core, "Add", "Mul")
        if not group or (core.op == "Erf" and self._scales(group[-1])):
            return
        source = core.operands[0]
        if core.op != "Gelu":
            half = self._graph.sole_user(group[-1], "Mul")
            group += [half] if half else []
            group[:0] = self._leading_to(group[1:], "Mul")
            argument = self._argument_of(core)
            if not argument:
                return
            group[:0] = argument
            source = self._variable(argument[0])
        self._fuse(group)
        bias = self._graph.maker.get(source)
        if (
            bias
            and bias.op == "Add"
            and any(self._is_constant(a) and len(a.type.shape or ()) == 1 for a in bias.uses())
            and all(user in group for user in self._graph.readers(bias))
        ):
            self._fuse([bias, group[-1]])
            if core.op != "Tanh":
                self.found.biased_gelus.add(group[-1])

    def _argument_of(self, core: Binding) -> list[Binding]:
        """The scaling before Erf, or the cubic before Tanh, from first to last."""
        scale = self._graph.private_maker(core.operands[0], "Div", "Mul")
        if scale is None or core.op == "Erf":
            return [scale] if scale else []
        found = [scale]
        for _ in range(4):
            makers = (self._graph.private_maker(a, "Add", "Mul", "Pow") for a in found[0].uses())
            if (maker := next(filter(None, makers), None)) is None:
                break
            found.insert(0, maker)
        return found if len(found) > 2 else []

    def swish(self, sigmoid: Binding) -> None:
        if group := self._graph.chain(sigmoid, "Mul"):
            scale = self._graph.private_maker(sigmoid.operands[0], "Mul")
            if sigmoid.operands[0] in group[-1].operands:
                self._fuse(group)
            elif scale and self._scales(scale) and self._variable(scale) in group[-1].operands:
                self._fuse([scale, *group])

    def norm(self, square: Binding) -> None:
        """Layer norm and RMS norm over the last axis, found from their square."""
        group = self._graph.chain(square, "ReduceMean", "Add", "Sqrt", "Div")
        if not group or not _reduces_last_axis(group[1]):
            return
        if self._scales(group[-1]) and (product := self._graph.sole_user(group[-1], "Mul")):
            group.append(product)
        if (weighted := self._graph.sole_user(group[-1], "Mul")) is None:
            return
        group.append(weighted)
        centred = self._graph.maker.get(square.operands[0])
        if centred and centred.op == "Sub" and (shifted := self._graph.sole_user(weighted, "Add")):
            mean = self._graph.private_maker(centred.operands[-1], "ReduceMean")
            group = [mean, centred, *group, shifted] if mean else group
        self._fuse(group)

    def matmul(self, matmul: Binding) -> None:
        for atom in matmul.uses():
            if (scale := self._graph.private_maker(atom, "Div", "Mul")) and self._scales(scale):
                self._fuse([scale, matmul])
                atom = self._variable(scale) or atom
            if (swap := self._graph.private_maker(atom, "Transpose")) and _swaps_matrix(swap):
                self._fuse([swap, matmul])
        if (scale := self._graph.sole_user(matmul, "Div", "Mul")) and self._scales(scale):
            self.found.replaced.update((matmul, self._append(matmul, scale)))
        bias = self._graph.sole_user(matmul, "Add")
        if bias and all(len(atom.type.shape or ()) == 2 for atom in matmul.uses()):
            self.found.replaced.update((matmul, self._append(matmul, bias)))
            self.activated(bias)

    def negated_condition(self, negation: Binding) -> None:
        """The runtime drops a Not that only Where reads, and swaps the sides."""
        cast = self._graph.sole_user(negation, "Cast")
        last = cast if cast and cast.defines()[0].type.dtype == "bool" else negation
        result, readers = last.results[0], self._graph.readers(last)
        selecting = all(r.op == "Where" and result not in r.operands[1:] for r in readers)
        if selecting and result not in self._graph.results:
            self.found.epilogues[negation] = 0

    def integer_matmul(self, matmul: Binding) -> None:
        if group := self._graph.chain(matmul, "Cast", "Mul"):
            bias = self._graph.sole_user(group[-1], "Add")
            self._fuse([*group, bias] if bias and self._variable(bias) else group)

    def convolution(self, conv: Binding) -> None:
        if (pad := self._graph.private_maker(conv.operands[0], "Pad")) and self._variable(pad):
            self.found.inner.add(pad)
        last = conv
        while self._variable(conv) and (
            affine := self._graph.sole_user(last, "Add", "BatchNormalization", "Mul")
        ):
            if not self._variable(affine):
                break
            last = self._append(last, affine)
        self.activated(last)

    def activated(self, kernel: Binding) -> None:
        if activation := self._graph.sole_user(kernel, *_ACTIVATIONS):
            self.found.replaced.update((kernel, self._append(kernel, activation)))

    def quantized(self, quantize: Binding) -> None:
        kernel = self._graph.private_maker(quantize.operands[0], *_QUANTIZED_KERNELS)
        if kernel is None:
            return
        makers = [self._graph.maker.get(atom) for atom in kernel.uses() if isinstance(atom, Var)]
        sources = [m for m in makers if m and m.op == "DequantizeLinear"]
        if kernel.op in _KEEP_SCALE and any(
            s.operands[1:] != quantize.operands[1:] for s in sources
        ):
            return
        ends = [quantize, *(self._graph.maker.get(s.operands[0]) for s in sources)]
        if len(sources) == len(makers) and all(map(self._is_unsigned, filter(None, ends))):
            self._fuse([*filter(self._graph.sole_user, sources), kernel, quantize])

    def _is_unsigned(self, quantize: Binding) -> bool:
        """Kernels take unsigned activations. A signed one is converted if it has one reader."""
        if quantize.defines()[0].type.dtype != "int8":
            return True
        reader = self._graph.sole_user(quantize, "DequantizeLinear")
        return reader is not None and self._graph.sole_user(reader) is not None


def _reduces_last_axis(reduction: Binding) -> bool:
    source, *rest = reduction.uses()
    axes = rest[0].type.contents if rest else reduction.attrs.get("axes")
    return axes in ((-1,), (len(source.type.shape or ()) - 1,))


def _swaps_matrix(transpose: Binding) -> bool:
    perm = transpose.attrs.get("perm", ())
    rank = len(perm)
    return bool(perm == (*range(rank - 2), rank - 1, rank - 2))


_RULES: dict[str, Callable[[_Finder, Binding], None]] = {
    "Conv": _Finder.convolution,
    "Erf": _Finder.gelu,
    "Gelu": _Finder.gelu,
    "Gemm": _Finder.activated,
    "MatMul": _Finder.matmul,
    "MatMulInteger": _Finder.integer_matmul,
    "Not": _Finder.negated_condition,
    "Pow": _Finder.norm,
    "QuantizeLinear": _Finder.quantized,
    "Sigmoid": _Finder.swish,
    "Tanh": _Finder.gelu,
}
