"""Slices that share out one axis of a tensor become one Split.

q = x[..., :64]; k = x[..., 64:]    ->    q, k = Split(x, [64, 64], axis=-1)
"""

from collections import defaultdict
from collections.abc import Callable

from tensorcse.dialects.onnx.forms import integers
from tensorcse.ir.forms import Form, Slice
from tensorcse.ir.program import Binding, Function, Var


def join_slices(
    function: Function, form: Callable[[Binding], Form | None], opset: int
) -> list[str]:
    """Return the operators removed."""
    groups: dict[tuple[Var, int], dict[int, tuple[int, Binding]]] = defaultdict(dict)
    for binding in function.bindings:
        match form(binding) if binding.op == "Slice" else None:
            case Slice(Var() as source, axis, int(start), int(stop)) if start < stop:
                groups[source, axis].setdefault(start, (stop, binding))
    splits: dict[Binding, Binding] = {}
    for (source, axis), pieces in groups.items():
        parts, lengths, position = [], [], 0
        while position in pieces:
            stop, binding = pieces[position]
            parts.append(binding)
            lengths.append(stop - position)
            position = stop
        if len(parts) > 1 and position == (source.type.shape or ())[axis] and _splittable(source):
            results = [part.results[0] for part in parts]
            split = Binding("Split", (source,), results, {"axis": axis}, (), parts[0].origin)
            if opset < 13:
                split.attrs = {"axis": axis, "split": tuple(lengths)}
            else:
                split.operands = (source, integers(lengths))
            splits.update(dict.fromkeys(parts, split))
    before = len(function.bindings)
    function.bindings = list(dict.fromkeys(splits.get(b, b) for b in function.bindings))
    return ["Slice"] * (before - len(function.bindings))


def _splittable(source: Var) -> bool:
    """Older runtimes have fewer Split kernels than Slice kernels."""
    return source.type.dtype in ("float16", "float32", "int32", "int64")
