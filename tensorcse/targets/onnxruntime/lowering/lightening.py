"""Rewrites that cost a few nodes and save memory, so they are no part of simplifying.

n = Shape(scores)[2]    ->    n = Shape(tokens)[1], so that scores need not exist whole
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

from tensorcse.dialects.onnx.code import Code, Sources
from tensorcse.dialects.onnx.operators import COMPARISONS
from tensorcse.dialects.onnx.protos import DTYPE_CODES
from tensorcse.ir import sizes
from tensorcse.ir.program import Atom, Binding, Function, Var
from tensorcse.ir.types import Type

_MAX_REBUILT_COMPLEXITY = 24


def with_sizes_from_inputs(
    main: Function, sources: Sources, proven: Mapping[Atom, Type], is_large: Callable[[Atom], bool]
) -> Function:
    """A large value whose shape is read has to exist whole until then, so compute that shape."""
    code = Code(sources)
    for binding in main.bindings:
        source = binding.operands[0] if binding.op == "Shape" else None
        if source is not None and source not in main.params and is_large(source):
            result = binding.defines()[0]
            contents = proven.get(result, result.type).contents or ()
            complexity = sum(size.complexity for size in contents if not isinstance(size, int))
            simple = contents and complexity <= _MAX_REBUILT_COMPLEXITY
            if simple and all(map(code.can_compute, contents)):
                start = len(code.bindings)
                parts = tuple(code.atom(code.size(size)) for size in contents)
                for new in code.bindings[start:]:  # a loop has to declare what it hands on
                    new.defines()[0].type = Type("bool" if new.op in COMPARISONS else "int64")
                binding = Binding("Concat", parts, binding.results, {"axis": 0}, (), binding.origin)
        code.bindings.append(binding)
    return replace(main, bindings=code.bindings)


def with_narrow_indices(main: Function) -> Function:
    """GatherElements(x, Expand(indices, shape)) expands int32, where that can index the axis.

    The expanded indices are as many as the result, and in int64 twice as large.
    """
    indices = _only_indexing(main)
    code, narrowed = Code({}), dict[Atom | None, Atom]()
    for binding in main.bindings:
        operands = tuple(atom and narrowed.get(atom, atom) for atom in binding.operands)
        wide = binding.results[0] if binding.op in ("Expand", "Reshape") else None
        expanded = binding.op == "Expand" or not narrowed.keys().isdisjoint(binding.operands)
        if wide is not None and wide in indices and expanded:
            source = next(binding.uses())
            if source not in narrowed:
                type = Type("int32", source.type.shape)
                cast = code.emit("Cast", source, type=type, to=DTYPE_CODES["int32"])
                operands = (cast, *operands[1:])
            narrowed[wide] = narrow = Var(Type("int32", wide.type.shape), wide.name)
            binding = replace(binding, operands=operands, results=[narrow])
        elif operands != binding.operands:
            binding = replace(binding, operands=operands)
        code.bindings.append(binding)
    return replace(main, bindings=code.bindings)


def _only_indexing(main: Function) -> set[Var]:
    """The int64 values that serve as nothing but indices into short axes, reshaped or not."""
    found: set[Var] = set()
    needed_wide = set(main.results)
    for binding in reversed(main.bindings):
        results = binding.defines()
        found.update(v for v in results if v.type.dtype == "int64" and v not in needed_wide)
        if binding.op == "Reshape" and results[0] in found:
            needed_wide.update(filter(None, binding.operands[1:]))
        elif binding.op == "GatherElements" and _has_short_axis(binding):
            needed_wide.add(next(binding.uses()))
        else:
            needed_wide.update(binding.uses())
    return found


def _has_short_axis(gather: Binding) -> bool:
    shape, axis = next(gather.uses()).type.shape or (), gather.attrs.get("axis", 0)
    return bool(-len(shape) <= axis < len(shape) and sizes.bounds(shape[axis])[1] < 1 << 31)
