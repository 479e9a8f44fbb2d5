"""Where each kernel puts its result, and what it needs besides."""

import math
from collections.abc import Sequence, Set
from itertools import zip_longest

from tensorcse.dialects.onnx.operators import RANDOM, RESHAPES, SOFTMAXES
from tensorcse.ir import sizes
from tensorcse.ir.constants import Const
from tensorcse.ir.program import Atom, Binding, Var
from tensorcse.ir.sample import Sample
from tensorcse.ir.types import Type
from tensorcse.plan.runtime import Holding, Usage
from tensorcse.targets.onnxruntime.memory.fusions import Fusions
from tensorcse.targets.onnxruntime.memory.graph import Graph
from tensorcse.targets.onnxruntime.memory.shapes import IN_PLACE_EVERYWHERE, IN_PLACE_ON_CPU

_VIEWS = RESHAPES | {"Dropout", "Identity"}
_NEVER_FOLDED = RANDOM | {"DequantizeLinear"}
_POOLS = ("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool")
_KEEP_BLOCKS = ("Add", "BatchNormalization", "Concat", "Mul", "Relu", "Resize", "Sigmoid", "Tanh")
_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}
_CHANNEL_BLOCK = 8
_CONV_SCRATCH = 128 << 10
_CUDNN_SCRATCH = 32 << 20


def folded_bindings(bindings: Sequence[Binding]) -> set[Binding]:
    """Those that are computed once, when the session loads."""
    folded, constants = set(), set[Atom]()
    for binding in bindings:
        if binding.op in _NEVER_FOLDED or binding.bodies or not binding.operands:
            continue
        known = (
            isinstance(atom, Const)
            or atom in constants
            or (binding.op == "Shape" and atom.type.static_shape is not None)
            for atom in binding.uses()
        )
        if all(known):
            folded.add(binding)
            constants.update(binding.defines())
    return folded


def usages_of(
    graph: Graph, folded: Set[Binding], fusions: Fusions, sample: Sample, device: str
) -> dict[Binding, Usage]:
    usages = {
        binding: Usage(Holding.RESIDENT)
        if binding in folded
        else _usage(binding, fusions, sample, device)
        for binding in graph.bindings
    }
    if device == "cpu":
        _block_channels(graph, usages, fusions, sample)
    return usages


def _usage(binding: Binding, fusions: Fusions, sample: Sample, device: str) -> Usage:
    if binding in fusions.inner:
        return Usage(Holding.FUSED)
    if binding in fusions.epilogues:
        return Usage(Holding.VIEW, fusions.epilogues[binding])
    operand = binding.operands[0] if binding.operands else None
    result = binding.results[0] if binding.results else None
    if operand is None or result is None:
        return Usage()
    if binding.op in _VIEWS or (binding.op == "Cast" and operand.type.dtype == result.type.dtype):
        return Usage(Holding.VIEW, 0)
    if (kept := _beside_neutral(binding)) is not None:
        return Usage(Holding.VIEW, kept)
    in_place = binding.op in (IN_PLACE_ON_CPU if device == "cpu" else IN_PLACE_EVERYWHERE)
    base = 0 if in_place and sample.nbytes(operand) == sample.nbytes(result) else None
    if device == "cpu" and binding in fusions.biased_gelus:
        return Usage(workspace=sample.nbytes(result))
    if binding.op == "QuantizeLinear" and binding in fusions.replaced:
        return Usage(workspace=sample.nbytes(result))  # quantized kernels put channels last
    return Usage(Holding.OWN, base, _workspace(binding, result, sample, device))


def _beside_neutral(binding: Binding) -> int | None:
    """The other operand of a sum with zero or a product with one, which the runtime drops."""
    if (neutral := _NEUTRAL.get(binding.op)) is None:
        return None
    for index, atom in enumerate(binding.operands):
        if (index or binding.op in ("Add", "Mul")) and isinstance(atom, Const):
            single = atom.type.shape in ((), (1,)) and atom.readable
            if single and atom.array().item() == neutral:
                return 1 - index
    return None


def _workspace(binding: Binding, result: Atom, sample: Sample, device: str) -> int:
    nbytes, shape = sample.nbytes(result), sample.shape(result)
    if not nbytes:
        return 0
    match binding.op, device:
        case ("Softmax" | "LogSoftmax", _):  # any other axis is moved to the end and back
            return 0 if binding.attrs.get("axis", -1) in (-1, len(shape) - 1) else 2 * nbytes
        case ("Where", "cpu"):
            return sum(map(sample.nbytes, _selections(binding)))
        case ("ConvTranspose", "cpu"):
            return sample.nbytes(_columns(binding))
        case ("Conv", "cpu"):
            weight = sample.shape(list(binding.uses())[1])
            return _CONV_SCRATCH * (math.prod(weight[2:]) > 1)
        case ("Conv" | "ConvTranspose", _):
            return _CUDNN_SCRATCH
    return 0


def temporaries(binding: Binding, workspace: int, sample: Sample) -> list[Atom]:
    """The tensors that a kernel's workspace consists of, which tell how it grows with the input."""
    if binding.op == "Where":
        return _selections(binding)
    if binding.op in SOFTMAXES:
        return [binding.defines()[0]] * 2
    copies = [*binding.defines()[:1], next(binding.uses())]
    if binding.op == "ConvTranspose":
        copies = [_columns(binding)]
    fixed = Var(Type("uint8", (workspace,)))
    return [next((copy for copy in copies if sample.nbytes(copy) == workspace), fixed)]


def _selections(where: Binding) -> list[Atom]:
    """Where selects from each side apart, before it merges the two."""
    condition, *sides = (atom.type.shape or () for atom in where.uses())
    dtype = where.defines()[0].type.dtype
    pairs = (zip_longest(reversed(condition), reversed(side), fillvalue=1) for side in sides)
    return [Var(Type(dtype, tuple(sizes.broadcast(a, b) for a, b in axes))) for axes in pairs]


def _columns(conv: Binding) -> Atom:
    """Those of one image, in a transposed convolution."""
    image, weight, *_ = (atom.type.shape or () for atom in conv.uses())
    return Var(Type(conv.defines()[0].type.dtype, (*weight[1:], *image[2:])))


def _block_channels(
    graph: Graph, usages: dict[Binding, Usage], fusions: Fusions, sample: Sample
) -> None:
    """Convolutions of images run on blocks of channels, copied to and from the plain layout."""
    blocked: dict[Binding, None] = {}
    for binding in graph.bindings:
        if usages[binding].holding is Holding.RESIDENT or not binding.operands:
            continue
        makers = [graph.maker.get(a) for a in binding.uses() if not isinstance(a, Const)]
        if _starts_blocks(binding) and binding not in fusions.inner:
            source = next(binding.uses())
            channels = sample.shape(source)[1]
            copied = graph.maker.get(source) not in blocked and channels >= _CHANNEL_BLOCK
            usages[binding] = Usage(workspace=copied * sample.nbytes(source))
        elif binding in fusions.epilogues or binding.op in _KEEP_BLOCKS:
            if not all(maker in blocked for maker in makers):
                continue
            if binding.op == "Add" and len(makers) == 2:
                _sum_into(binding, graph, usages)
        else:
            continue
        blocked[binding] = None
    for binding in blocked:
        usage, result = usages[binding], binding.results[0]
        leaves = result in graph.results or not all(u in blocked for u in graph.readers(binding))
        if result is not None and leaves:
            usages[binding] = usage._replace(workspace=max(usage.workspace, sample.nbytes(result)))


def _starts_blocks(binding: Binding) -> bool:
    if binding.op != "Conv" and binding.op not in _POOLS:
        return False
    source, *weights = binding.uses()
    shape = source.type.shape or ()
    if source.type.dtype != "float32" or len(shape) != 4 or not isinstance(shape[1], int):
        return False
    if binding.op == "Conv":
        return all(isinstance(weight, Const) for weight in weights)
    return shape[1] % _CHANNEL_BLOCK == 0


def _sum_into(add: Binding, graph: Graph, usages: dict[Binding, Usage]) -> None:
    """A blocked convolution adds its result onto the other term."""
    first, second = add.uses()
    for other, term in enumerate((second, first)):
        conv = graph.private_maker(term, "Conv")
        if conv and first.type.shape == second.type.shape and not usages[conv].workspace:
            usages[conv], usages[add] = Usage(Holding.FUSED), Usage(base=other)
            return
