"""Turns a plan into a graph that a default ONNX Runtime session cannot undo."""

from __future__ import annotations

from dataclasses import replace

from tensorcse.dialects.onnx import OnnxDialect, axes, fences, loops
from tensorcse.dialects.onnx.assumptions import Assumptions
from tensorcse.dialects.onnx.code import Code
from tensorcse.dialects.onnx.protos import DTYPE_CODES
from tensorcse.ir import sizes
from tensorcse.ir.axes import CHUNKED, Region
from tensorcse.ir.program import Atom, Binding, Function, Module, Var
from tensorcse.ir.types import Type
from tensorcse.passes.dead_code import remove_dead_code
from tensorcse.passes.lifting import rewire
from tensorcse.plan.runtime import Holding, Planned
from tensorcse.plan.sample import Sample
from tensorcse.runtimes.onnxruntime_memory import OnnxRuntimeModel

_RESERVE_DOWN_TO = 3  # inputs this many times smaller than the sample fit without a reservation


class OnnxRuntime(OnnxRuntimeModel):
    """Without `assumptions`, plans may reorder and recompute but not chunk."""

    merges_twins = True

    def __init__(self, module: Module, assumptions: Assumptions | None = None) -> None:
        super().__init__(module, "cpu")
        self.assumptions = assumptions
        self._dequantized = {
            var for b in module.main.bindings if b.op == "DequantizeLinear" for var in b.defines()
        }

    def may_slice(self, atom: Atom) -> bool:
        """A quantized kernel is fused only with a DequantizeLinear right before it."""
        return atom not in self._dequantized and atom.type.dtype is not None

    def reservations(self, working_memory: int) -> list[int]:
        """The arena rounds a region up to a power of two, and keeps it for all later runs."""
        assert isinstance(self.module.dialect, OnnxDialect)
        if self.module.dialect.opset < axes.OLDEST_OPSET:
            return []
        top = working_memory.bit_length()
        return [(1 << bits) + 1 for bits in range(max(top - 3, 20), top)]

    def realize(self, planned: Planned) -> Function:
        return _Writer(self.module, planned, self.assumptions).function()


class _Writer:
    """Writes new variables with their proven types, so that planning can go on with the old."""

    def __init__(self, module: Module, planned: Planned, assumptions: Assumptions | None) -> None:
        assert isinstance(module.dialect, OnnxDialect)
        self._module, self._dialect, self._planned = module, module.dialect, planned
        self._assumptions = assumptions
        self._code = Code(assumptions.sources if assumptions else {})
        self._values: dict[Atom, Atom] = {}
        self._producers: dict[Atom | None, Binding] = {}
        self._latest: Atom | None = None

    def function(self) -> Function:
        planned = self._planned
        if planned.reserved:
            self._reserve_first()
        for binding in planned.function.bindings:
            results = [
                var and Var(self._proven(var), var.name, var.origin) for var in binding.results
            ]
            if binding.op == CHUNKED:
                self._write_loop(binding.origin, results[0] or Var())
            else:
                self._write(binding, results)
            for old, new in zip(binding.results, results, strict=True):
                if old is not None and new is not None:
                    self._values[old], self._producers[old] = new, binding
                    own = planned.usages[binding].holding is Holding.OWN
                    if (
                        own
                        and new.type.shape
                        and new.type.contents is None
                        and binding not in planned.recomputed
                    ):
                        self._latest = new
        returned = [self._value(atom) for atom in planned.function.results]
        function = replace(self._module.main, bindings=self._code.bindings, results=returned)
        remove_dead_code(function, self._dialect, {})
        return function

    def _reserve_first(self) -> None:
        """Every input waits for the reservation, which small inputs do without."""
        assert self._assumptions is not None
        code, sample = self._code, Sample(self._assumptions.values)
        params = [param for param in self._module.main.params if fences.can_fence(param)]
        elements = sum(sizes.product(self._proven(param).shape or ()) for param in params)
        few = sample.size(elements) // _RESERVE_DOWN_TO
        wanted = code.emit(
            "Cast", code.emit("Less", few, code.size(elements)), to=DTYPE_CODES["int64"]
        )
        token = fences.token_after_allocating(self._planned.reserved, wanted, code)
        for param in params:
            self._values[param] = fenced = fences.fenced(param, token, code)
            fenced.type = self._proven(param)

    def _value(self, atom: Atom) -> Atom:
        return self._values.get(atom, atom)

    def _proven(self, atom: Atom) -> Type:
        proven = self._assumptions.proven if self._assumptions else {}
        return proven.get(self._planned.originals.get(atom, atom), atom.type)

    def _write(self, binding: Binding, results: list[Var | None]) -> None:
        twin = replace(binding, results=results, bodies=[replace(body) for body in binding.bodies])
        rewire(twin, self._value)
        starts_chain = self._planned.originals.keys().isdisjoint(binding.uses())
        typed = list(filter(fences.can_fence, twin.uses()))
        if binding in self._planned.recomputed and starts_chain and typed and self._latest:
            held = min(typed, key=lambda atom: len(atom.type.shape or ()) or 99)
            token = fences.token_after(self._latest, self._code, self._dialect.opset)
            fenced = fences.fenced(held, token, self._code)
            rewire(twin, lambda atom: fenced if atom is held else atom)
        self._code.bindings.append(twin)

    def _write_loop(self, region: Region, result: Var) -> None:
        assert self._assumptions is not None
        sample = Sample(self._assumptions.values)
        read = (self._producers.get(atom) for atom, _ in region.inputs())
        dequantizing = list(dict.fromkeys(b for b in read if b and b.op == "DequantizeLinear"))
        loop = loops.RegionLoop(region, self._code, self._value, self._proven, self._dialect.opset)
        guard = self._assumptions.guard(self._code)
        loop.write(result, guard, lambda atom, axis: sample.shape(atom)[axis], dequantizing)
