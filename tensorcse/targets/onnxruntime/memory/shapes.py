"""Which shapes ONNX Runtime can see are equal: in the source file, and under our annotations.

It computes in place, reuses a buffer and fuses a residual sum only between shapes that agree in
every number and name. Reuse is mostly a loss: the buffer is held from its first value to its
last, where the arena would have lent it out between them.
"""

import enum
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest

from onnx import GraphProto, ValueInfoProto

from tensorcse.dialects.onnx.operators import BROADCASTING, names
from tensorcse.ir.constants import Const
from tensorcse.ir.program import Atom, Binding, Var
from tensorcse.ir.sizes import Size
from tensorcse.targets.onnxruntime.memory.graph import Graph

SeenShape = tuple[int | str | None, ...]
"""A number or a name for each axis, or None where the runtime has neither."""

IN_PLACE_EVERYWHERE = names(
    """Celu Clip Elu HardSigmoid LeakyRelu Relu Selu Shrink Sigmoid Softplus Softsign Tanh
    ThresholdedRelu Trilu ScatterElements ScatterND"""
)
IN_PLACE_ON_CPU = IN_PLACE_EVERYWHERE | {"Cast", "LogSoftmax", "Softmax"}
"""Kernels that may write their result over their first operand."""

_SIZED_BY_OPERANDS = names(
    """ConstantOfShape Expand OneHot Pad Range Reshape Resize Slice Tile TopK Upsample"""
)


def as_in_source(bindings: Sequence[Binding], source: object = None) -> dict[Atom, SeenShape]:
    """From the file's own annotations and ONNX's inference, which passes names on unchanged.

    A rewritten value keeps only its name, which finds its annotation in the `source` graph.
    """
    notes = (
        {note.name: note for note in source.value_info} if isinstance(source, GraphProto) else {}
    )
    seen: dict[Atom, SeenShape] = {}
    shapes_of: dict[Atom | None, Atom] = {}
    for binding in bindings:
        for atom in binding.uses():
            if atom not in seen:
                seen[atom] = _declared(atom.origin) or _numbers(atom)
        for result in binding.defines():
            declared = _declared(result.origin or notes.get(result.name))
            like = shapes_of.get(binding.operands[-1]) if binding.op == "Reshape" else None
            seen[result] = declared or (seen[like] if like else _inferred(binding, result, seen))
            if binding.op == "Shape" and not binding.attrs:
                shapes_of[result] = next(binding.uses())
    return seen


def is_complete(shape: SeenShape) -> bool:
    return None not in shape


def _numbers(atom: Atom) -> SeenShape:
    shape = atom.type.shape
    return (None,) if shape is None else tuple(s if isinstance(s, int) else None for s in shape)


def _declared(note: object) -> SeenShape | None:
    if not isinstance(note, ValueInfoProto):
        return None
    dims = note.type.tensor_type.shape.dim
    return tuple(dim.dim_param or dim.dim_value or None for dim in dims)


def _inferred(binding: Binding, result: Var, seen: Mapping[Atom, SeenShape]) -> SeenShape:
    shape = result.type.shape
    if shape is None or binding.bodies:
        return (None,)
    if binding.op in _SIZED_BY_OPERANDS and not all(
        atom is None or isinstance(atom, Const) or _has_static_contents(atom)
        for atom in binding.operands[binding.op not in ("ConstantOfShape", "Range") :]
    ):
        return (None,) * len(shape)
    if binding.op in BROADCASTING or binding.op == "Where":
        return _broadcast([seen[atom] for atom in binding.uses()])
    labels: dict[Size, int | str | None] = {}
    for atom in binding.uses():
        for size, label in zip(atom.type.shape or (), seen[atom], strict=False):
            if labels.setdefault(size, label) != label:
                labels[size] = size if isinstance(size, int) else None
    return tuple(labels.get(size, size if isinstance(size, int) else None) for size in shape)


def _broadcast(shapes: Sequence[SeenShape]) -> SeenShape:
    """The runtime trusts that equal names are equal sizes, which our own types do not."""
    labels: list[int | str | None] = []
    for axis in zip_longest(*map(reversed, shapes), fillvalue=1):
        stretched = set(axis) - {1}
        if numbers := [label for label in stretched if isinstance(label, int)]:
            labels.append(max(numbers))
        elif len(stretched) > 1:
            labels.append(None)
        else:
            labels.append(stretched.pop() if stretched else 1)
    return tuple(reversed(labels))


def _has_static_contents(atom: Atom) -> bool:
    contents = atom.type.contents
    return contents is not None and all(isinstance(size, int) for size in contents)


def residual_sums(graph: Graph) -> Iterator[Binding]:
    """The sums that fuse with the layer norm after them if their operands look equal."""
    for binding in graph.bindings:
        if binding.op == "Add" and any(u.op in _NORM_STARTS for u in graph.readers(binding)):
            shapes = [atom.type.shape for atom in binding.uses()]
            if all(len(shape or ()) == 3 for shape in shapes):
                yield binding


_NORM_STARTS = ("LayerNormalization", "ReduceMean")


def worth_overwriting(maker: Binding | None) -> bool:
    """After an elementwise kernel two buffers exist anyway, and taking turns packs them best."""
    return maker is not None and maker.op not in BROADCASTING and maker.op != "Where"


class Naming(enum.Enum):
    """Which further values share size names. Each way gives another layout in the arena."""

    APART = enum.auto()
    """None, which is mostly the leanest."""
    IN_PLACE = enum.auto()
    """The operand and the result of every kernel that can work in place."""
    AS_SOURCE = enum.auto()
    """Those that look equal in the source, if their equality is proven."""


def name_sharing(graph: Graph, source: object, naming: Naming = Naming.APART) -> dict[Atom, Atom]:
    """The values that take their size names from another; every other value gets its own.

    Names are shared across a kernel that can work in place, and among the terms of a residual
    sum that the source let the runtime fuse. That fusion is not offered anew: on the CPU the
    fused kernel is the slower one.
    """
    leader: dict[Atom, Atom] = {}

    def find(atom: Atom) -> Atom:
        root = atom
        while root in leader:
            root = leader[root]
        while atom in leader:
            leader[atom], atom = root, leader[atom]
        return root

    def join(follower: Atom, other: Atom) -> None:
        first, second = find(follower), find(other)
        if first is not second:
            # An input's names are part of the interface, so an input can only lead.
            first, second = (first, second) if first in graph.maker else (second, first)
            if first in graph.maker:
                leader[first] = second

    for binding in graph.bindings:
        if binding.op in IN_PLACE_ON_CPU and binding.operands and binding.results:
            operand, result = binding.operands[0], binding.results[0]
            maker = graph.maker.get(operand)
            wanted = maker is not None if naming is Naming.IN_PLACE else worth_overwriting(maker)
            if operand and result and wanted:
                join(result, operand)
    if naming is Naming.AS_SOURCE:
        first_alike: dict[object, Atom] = {}
        for atom, shape in as_in_source(graph.bindings, source).items():
            if atom in graph.maker and is_complete(shape):
                join(atom, first_alike.setdefault((shape, atom.type.shape), atom))
    if sums := list(residual_sums(graph)):
        seen = as_in_source(graph.bindings, source)
        for binding in sums:
            terms = list(binding.uses())
            look = seen[terms[0]], terms[0].type.shape
            if is_complete(look[0]) and look == (seen[terms[-1]], terms[-1].type.shape):
                # The fused kernel takes in a bias as well, and then looks at what it is added to.
                biased = (m for term in terms if (m := graph.private_maker(term, "Add")))
                for term in (*terms, *(atom for maker in biased for atom in maker.uses())):
                    if isinstance(term, Var) and look == (seen[term], term.type.shape):
                        join(term, terms[0])
    return {atom: find(atom) for atom in list(leader)}
