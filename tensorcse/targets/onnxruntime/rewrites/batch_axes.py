"""Removes reshapes that only regroup leading axes around work that does not care about them.

Exports go from [batch, heads, ...] to [batch*heads, ...] and back for each matmul. The
work in between runs as well on the grouping that it starts and ends with.
"""

import heapq
from collections import Counter
from dataclasses import replace

from tensorcse.dialects.onnx import operators
from tensorcse.dialects.onnx.forms import RESHAPED_DTYPES, integers
from tensorcse.ir import sizes
from tensorcse.ir.program import Atom, Attrs, Binding, Function, Var
from tensorcse.ir.types import Shape

_ELEMENTWISE = operators.UNARY | operators.BROADCASTING | operators.COMPARISONS | {"Cast", "Where"}
_OLDEST_OPSET = 15  # for Shape with start and end


def remove_regrouping(function: Function, opset: int) -> list[str]:
    """Return the operators removed. New values are left for the next pass to type."""
    if opset < _OLDEST_OPSET:
        return []
    graph = _Graph(function)
    replaced: dict[Binding, list[Binding]] = {}
    for binding in function.bindings:
        if binding.op == "Reshape" and (region := _Region.before(binding, graph)):
            replaced[binding] = region.rebuilt()
    function.bindings = [new for old in function.bindings for new in replaced.get(old, [old])]
    return [binding.op for binding in replaced]


class _Graph:
    def __init__(self, function: Function) -> None:
        self.bindings = function.bindings
        self.place: dict[Atom, int] = {
            var: i for i, b in enumerate(function.bindings) for var in b.defines()
        }
        self.uses = Counter([*function.results, *(x for b in function.bindings for x in b.uses())])


class _Region:
    """The bindings that only lead to one Reshape, which turns the axes `old` into `new`."""

    def __init__(self, exit: Binding, old: Shape, new: Shape, graph: _Graph) -> None:
        self._exit, self._old, self._new, self._graph = exit, old, new, graph
        self._members: list[tuple[Binding, Attrs]] = []
        self._undone: dict[Atom, Atom] = {}  # entries that were reshaped from the new grouping
        self._others: list[Atom] = []

    @classmethod
    def before(cls, exit: Binding, graph: _Graph) -> _Region | None:
        source, result = exit.operands[0], exit.results[0]
        if source is None or result is None or source not in graph.place:
            return None
        old, new = source.type.shape or (), result.type.shape or ()
        while len(old) > 1 and len(new) > 1 and old[-1] == new[-1]:
            old, new = old[:-1], new[:-1]
        if not old or not new or sizes.product(old) != sizes.product(new):
            return None
        region = cls(exit, old, new, graph)
        return region if region._grow(source) > 0 and region._members and region._undone else None

    def _grow(self, source: Atom) -> int:
        """Walk back from the exit, and return how many reshapes the region saves."""
        graph, saved = self._graph, 1
        inside: Counter[Atom] = Counter([source])
        pending = [(-graph.place.get(source, -1), 0, source)]
        while pending:
            place, _, atom = heapq.heappop(pending)
            binding = graph.bindings[-place] if atom in graph.place else None
            private = inside[atom] == graph.uses[atom]
            if (
                binding
                and binding.op == "Reshape"
                and self._is_regrouped(binding.operands[0], atom)
            ):
                self._undone[atom] = binding.operands[0] or atom
                saved += private
            elif binding and private and (attrs := self._regrouped_attrs(binding)) is not None:
                self._members.append((binding, attrs))
                for operand in filter(self._is_grouped, binding.uses()):
                    if not inside[operand]:
                        heapq.heappush(
                            pending, (-graph.place.get(operand, -1), len(inside), operand)
                        )
                    inside[operand] += 1
            elif atom.type.dtype not in RESHAPED_DTYPES:
                return 0
            else:
                self._others.append(atom)
                saved -= not (binding and binding.op in ("Expand", "Tile"))  # rules absorb these
        return saved

    def _is_grouped(self, atom: Atom) -> bool:
        shape = atom.type.shape or ()
        return shape[: len(self._old)] == self._old and len(shape) == self._rank

    @property
    def _rank(self) -> int:
        return len(next(self._exit.uses()).type.shape or ())

    def _is_regrouped(self, source: Atom | None, atom: Atom) -> bool:
        tail = (atom.type.shape or ())[len(self._old) :]
        return source is not None and source.type.shape == self._new + tail

    def _regrouped_attrs(self, binding: Binding) -> Attrs | None:
        """Its attributes for the new grouping, or None if the grouping matters to it."""
        op, attrs, lead = binding.op, binding.attrs, len(self._old)
        tail = self._rank - lead
        loose = [atom.type.shape for atom in binding.uses() if not self._is_grouped(atom)]
        if None in loose or len(loose) == len(binding.operands):
            return None
        loose_rank = max((len(shape or ()) for shape in loose), default=0)
        if op in _ELEMENTWISE:
            return attrs if loose_rank <= tail else None
        if op == "MatMul":
            weighted = self._is_grouped(next(binding.uses())) and tail >= 1 and loose_rank == 2
            return attrs if weighted or (tail >= 2 and not loose) else None
        if op in operators.SOFTMAXES or (op == "GatherElements" and not loose):
            axis = attrs.get("axis", -1 if op in operators.SOFTMAXES else 0)
            if isinstance(axis, int) and axis % self._rank >= lead:
                return {**attrs, "axis": axis % self._rank - self._rank}
        axes = attrs.get("perm")
        if op == "Transpose" and isinstance(axes, tuple) and axes[:lead] == tuple(range(lead)):
            shift = len(self._new) - lead
            return {"perm": (*range(len(self._new)), *(axis + shift for axis in axes[lead:]))}
        return None

    def rebuilt(self) -> list[Binding]:
        built: list[Binding] = []

        def emit(op: str, operands: list[Atom], attrs: Attrs) -> Var:
            built.append(
                Binding(op, tuple(operands), [result := Var()], attrs, (), self._exit.origin)
            )
            return result

        values = dict(self._undone)
        for atom in self._others:
            lead = emit("Shape", [next(iter(self._undone.values()))], {"end": len(self._new)})
            tail = (atom.type.shape or ())[len(self._old) :]
            numbers = [size for size in tail if isinstance(size, int)]
            known = len(numbers) == len(tail)
            rest = integers(numbers) if known else emit("Shape", [atom], {"start": len(self._old)})
            target = emit("Concat", [lead, rest], {"axis": 0})
            values[atom] = emit("Reshape", [atom, target], {"allowzero": 1})
        for binding, attrs in reversed(self._members):
            (old,) = binding.defines()
            operands = tuple(values.get(atom, atom) for atom in binding.uses())
            values[old] = new = Var(name=old.name)
            built.append(replace(binding, operands=operands, results=[new], attrs=attrs))
        built[-1].results = self._exit.results
        return built
