"""ONNX Runtime as the planner sees it."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import replace
from functools import cache, cached_property

from tensorcse.dialects.onnx import OnnxDialect
from tensorcse.ir.program import Atom, Binding, Function, Module, Var
from tensorcse.ir.sample import Sample
from tensorcse.ir.types import Type
from tensorcse.plan.runtime import Holding, Planned, Runtime, Usage
from tensorcse.targets.onnxruntime.lowering.assumptions import input_sizes
from tensorcse.targets.onnxruntime.lowering.loops import LOOPS_CARRY_SEQUENCES
from tensorcse.targets.onnxruntime.memory import shapes
from tensorcse.targets.onnxruntime.memory.allocations import Allocations
from tensorcse.targets.onnxruntime.memory.arena import Block, after_three_runs
from tensorcse.targets.onnxruntime.memory.buffers import Look, Tracer
from tensorcse.targets.onnxruntime.memory.code_paths import code_paths
from tensorcse.targets.onnxruntime.memory.fusions import find_fusions
from tensorcse.targets.onnxruntime.memory.graph import Graph
from tensorcse.targets.onnxruntime.memory.kernels import folded_bindings, usages_of
from tensorcse.targets.onnxruntime.memory.order import file_order, run_order
from tensorcse.targets.onnxruntime.memory.shapes import Naming

_ANY_SIZE = 4096


class OnnxRuntimeModel(Runtime):
    """A default session on "cpu" or "cuda". A subclass adds `lower`."""

    name = "onnxruntime"

    def __init__(self, module: Module, device: str) -> None:
        super().__init__(module, device)
        self._runs: dict[Function, Planned] = {}
        self._allocations: dict[tuple[Function, Naming | None], Allocations] = {}

    def words(self, binding: Binding, sample: Sample) -> tuple[str, ...]:
        return binding.op, *code_paths(binding, sample)

    def order(self, function: Function) -> list[Binding]:
        graph = Graph(function.bindings, function.results)
        fusions = find_fusions(graph, folded_bindings(function.bindings))
        return run_order(function.bindings, fusions.replaced)

    def usages(self, function: Function, sample: Sample) -> dict[Binding, Usage]:
        graph = Graph(function.bindings, function.results)
        folded = folded_bindings(function.bindings)
        usages = usages_of(graph, folded, find_fusions(graph, folded), sample, self.device)
        for binding, usage in usages.items():
            if usage.holding is Holding.OWN and usage.base == 0 and binding.op != "Add":
                operand = next(binding.uses())
                named_apart = not shapes.worth_overwriting(graph.maker.get(operand))
                if named_apart and operand.type.static_shape is None:
                    usages[binding] = usage._replace(base=None)
        return usages

    def working_memory(self, planned: Planned, sample: Sample) -> int:
        """For the function as tensorcse exports it, annotations included.

        A depth-first walk cannot follow every order, so this goes by the one that it takes.
        """
        written = replace(planned.function, bindings=file_order(planned.function.bindings))
        planned = replace(planned, function=replace(written, bindings=self.order(written)))
        return self._memory(planned, sample, Naming.APART)

    def unplanned_memory(self, function: Function, sample: Sample) -> int:
        """For the function as its source file has it, with only that file's annotations."""
        planned = self._as_it_runs(function, sample)
        return self._memory(planned, sample, None)

    def allocations(self, function: Function, naming: Naming | None) -> Allocations:
        """Of a function that is written in its order. Without a `naming`, as its source has it."""
        if (function, naming) not in self._allocations:
            sample = self._any_sample
            if function not in self._runs:
                self._runs[function] = self._as_it_runs(function, sample)
            trace = self._trace(self._runs[function], sample, naming)
            self._allocations[function, naming] = Allocations(trace, _has_pattern(function))
        return self._allocations[function, naming]

    @cached_property
    def _any_sample(self) -> Sample:
        """At which no tensor is empty, so that every kernel shows its workspace."""
        return Sample(dict.fromkeys(input_sizes(self.module), _ANY_SIZE))

    def _as_it_runs(self, function: Function, sample: Sample) -> Planned:
        graph, folded = (
            Graph(function.bindings, function.results),
            folded_bindings(function.bindings),
        )
        fusions = find_fusions(graph, folded)
        order = run_order(function.bindings, fusions.replaced)
        usages = usages_of(graph, folded, fusions, sample, self.device)
        return Planned(Function(function.params, order, function.results), usages)

    def _memory(self, planned: Planned, sample: Sample, naming: Naming | None) -> int:
        with_pattern = _has_pattern(planned.function)
        trace = self._trace(planned, sample, naming)
        if planned.reserved:  # the enclosing loop copies its results out
            results = planned.function.results
            inside = {var for binding in enclosure(planned)[0] for var in binding.defines()}
            copies = [Block(sample.nbytes(atom)) for atom in results if atom in inside]
            end = len(trace) - len(results)
            trace = [Block(planned.reserved)] * 2 + trace[:end] + copies + trace[end:] + copies
        arena = after_three_runs(trace, with_pattern=with_pattern and not planned.reserved)
        # A device hands out whole regions, whether or not they are written.
        return arena.resident() if self.device == "cpu" else arena.reserved

    def _trace(self, planned: Planned, sample: Sample, naming: Naming | None) -> list[Block]:
        subgraphs: dict[Function, list[Block]] = {}

        def plain_trace(body: Function) -> list[Block]:
            if body not in subgraphs:
                inner = self._as_it_runs(body, sample)
                subgraphs[body] = self._trace(inner, sample, naming and Naming.APART)
                for block in subgraphs[body]:
                    block.patterned = False
            return subgraphs[body]

        function = planned.function
        assert isinstance(self.module.dialect, OnnxDialect)
        in_sequences = self.module.dialect.opset >= LOOPS_CARRY_SEQUENCES
        look = self._as_exported(function, naming) if naming else _as_in_source(function)
        tracer = Tracer(planned.usages, sample, look, plain_trace, in_sequences)
        return tracer.trace(function.bindings, function.results)

    def _as_exported(self, function: Function, naming: Naming) -> Look:
        graph = Graph(function.bindings, function.results)
        leaders = shapes.name_sharing(graph, self.module.main.origin, naming)

        def look(atom: Atom) -> Hashable:
            if atom.type.shape is None:
                return None
            names = leaders.get(atom, atom) if atom.type.static_shape is None else None
            return names, atom.type.shape, _element_bytes(atom.type.dtype)

        return look


def enclosure(planned: Planned) -> tuple[list[Binding], list[Binding]]:
    """The bindings that run within the enclosing loop, and those that stay outside it.

    Those are the constant ones and the last kernel, whose result would otherwise be copied.
    """
    bindings, usages = planned.function.bindings, planned.usages
    kernels = [i for i, binding in enumerate(bindings) if usages[binding].holding is Holding.OWN]
    last = kernels[-1] if kernels else 0
    outside = {
        b for i, b in enumerate(bindings) if i >= last or usages[b].holding is Holding.RESIDENT
    }
    readers = Counter(atom for binding in bindings for atom in binding.uses())
    read_outside = Counter(atom for binding in bindings[last:] for atom in binding.uses())
    for binding in reversed(bindings[:last]):
        only_there = all(read_outside[var] == readers[var] for var in binding.defines())
        if usages[binding].holding is Holding.FUSED and only_there:
            outside.add(binding)
            read_outside.update(binding.uses())
    return [b for b in bindings if b not in outside], [b for b in bindings if b in outside]


def _has_pattern(function: Function) -> bool:
    return all(param.type.shape is not None for param in function.params)


def _as_in_source(function: Function) -> Look:
    seen = shapes.as_in_source(function.bindings)

    def look(atom: Atom) -> Hashable:
        shape = seen[atom]
        return (shape, _element_bytes(atom.type.dtype)) if shapes.is_complete(shape) else None

    return look


@cache
def _element_bytes(dtype: str | None) -> int:
    return Sample({}).nbytes(Var(Type(dtype, ())))
