"""Turns a plan into a graph that a default ONNX Runtime session cannot undo."""

from collections.abc import Iterable
from dataclasses import replace

from tensorcse.dialects.onnx import OnnxDialect, axes
from tensorcse.dialects.onnx.code import Code
from tensorcse.dialects.onnx.protos import DTYPE_CODES
from tensorcse.ir import sizes
from tensorcse.ir.axes import Cut
from tensorcse.ir.program import Atom, Binding, Function, Module, Var
from tensorcse.ir.regions import Region
from tensorcse.ir.sample import Sample
from tensorcse.ir.types import Type
from tensorcse.passes.dead_code import remove_dead_code
from tensorcse.passes.lifting import rewire
from tensorcse.plan.runtime import Holding, Planned
from tensorcse.targets.onnxruntime.lowering import fences, loops
from tensorcse.targets.onnxruntime.lowering.assumptions import Assumptions
from tensorcse.targets.onnxruntime.memory import OnnxRuntimeModel
from tensorcse.targets.onnxruntime.memory.model import enclosure

_SMALLEST_RESERVATION = 1 << 20  # the arena's first region
_RESERVE_DOWN_TO = 3  # inputs this many times smaller than the sample fit without a reservation


class OnnxRuntime(OnnxRuntimeModel):
    """Without `assumptions`, plans may reorder and recompute but not chunk."""

    merges_duplicates = True

    def __init__(
        self, module: Module, assumptions: Assumptions | None = None, device: str = "cpu"
    ) -> None:
        super().__init__(module, device)
        self.assumptions = assumptions
        self._quantized: set[Atom] = set()  # just dequantized, or about to be quantized
        for binding in module.main.bindings:
            if binding.op == "DequantizeLinear":
                self._quantized.update(binding.defines())
            elif binding.op == "QuantizeLinear":
                self._quantized.update(list(binding.uses())[:1])

    def may_repeat(self, binding: Binding) -> bool:
        """Which quantized kernels are fused depends on their neighbours, and changes results."""
        return self._quantized.isdisjoint([*binding.uses(), *binding.defines()])

    def may_cut(self, binding: Binding, cut: Cut) -> bool:
        """A size argument is trimmed once for each run, and only the inputs' sizes count those."""
        if cut.outer == 1 or not self.assumptions or not axes.size_argument(binding, cut.axis):
            return True
        sizes_of_inputs = {f: self.assumptions.values[f] for f in self.assumptions.sources}
        return isinstance(sizes.substitute(cut.outer, sizes_of_inputs), int)

    def may_slice(self, atom: Atom) -> bool:
        return atom.type.dtype in loops.CARRIED_DTYPES

    def reservations(self, working_memory: int) -> list[int]:
        """Any reservation encloses the run in a loop, so one byte asks for nothing but that.

        The arena rounds a region up to a power of two, and keeps it for all later runs.
        """
        assert isinstance(self.module.dialect, OnnxDialect)
        typed = self.assumptions and all(map(self.may_slice, self.assumptions.proven))
        # A loop within the enclosing one gets a pattern after all, unless it carries a sequence.
        if self.module.dialect.opset < loops.LOOPS_CARRY_SEQUENCES or self._quantized or not typed:
            return []
        sizes = ((1 << working_memory.bit_length() >> halvings) + 1 for halvings in (3, 2, 1))
        return [1, *(nbytes for nbytes in sizes if nbytes >= _SMALLEST_RESERVATION)]

    def lower(self, planned: Planned) -> Function:
        return _Writer(self.module, planned, self.assumptions).function()


def _around_enclosure(planned: Planned) -> tuple[list[Binding], list[Binding], list[Binding]]:
    """The bindings before the enclosing loop, in it and after it."""
    bindings = planned.function.bindings
    enclosed = set(enclosure(planned)[0] if planned.reserved else ())
    if not enclosed:
        return [], [], bindings
    before: list[Binding] = []
    inside: list[Binding] = []
    after: list[Binding] = []
    later: set[Atom] = set()
    for binding in bindings:
        resident = planned.usages[binding].holding is Holding.RESIDENT
        # The runtime may fold a binding that reads a computed value, such as its static shape.
        if resident and later.isdisjoint(binding.uses()):
            before.append(binding)
            continue
        later.update(binding.defines())
        (inside if binding in enclosed or (resident and enclosed) else after).append(binding)
        enclosed.discard(binding)
    return before, inside, after


class _Writer:
    """Writes new variables with their proven types, so that planning can go on with the old."""

    def __init__(self, module: Module, planned: Planned, assumptions: Assumptions | None) -> None:
        assert isinstance(module.dialect, OnnxDialect)
        self._module, self._dialect, self._planned = module, module.dialect, planned
        self._assumptions = assumptions
        self._code = Code(assumptions.sources if assumptions else {})
        self._values: dict[Atom, Atom] = {}
        self._latest: Atom | None = None

    def function(self) -> Function:
        planned = self._planned
        before, inside, after = _around_enclosure(planned)
        self._write_all(before)
        if inside:
            self._write_enclosed(
                inside, [*(x for b in after for x in b.uses()), *planned.function.results]
            )
        self._write_all(after)
        returned = [self._value(atom) for atom in planned.function.results]
        function = replace(self._module.main, bindings=self._code.bindings, results=returned)
        remove_dead_code(function, self._dialect, {})
        return function

    def _write_all(self, bindings: Iterable[Binding]) -> None:
        planned = self._planned
        for binding in bindings:
            results = [
                var and Var(self._proven(var), var.name, var.origin) for var in binding.results
            ]
            if isinstance(binding, Region):
                self._write_loop(binding, [*filter(None, results)])
            else:
                self._write(binding, results)
            self._values.update(
                (a, b) for a, b in zip(binding.results, results, strict=True) if a and b
            )
            if planned.usages[binding].holding is Holding.OWN and binding not in planned.recomputed:
                usable = (var for var in results if var and fences.can_fence(var))
                tensors = (var for var in usable if var.type.shape and not var.type.contents)
                self._latest = next(tensors, self._latest)

    def _write_enclosed(self, inside: list[Binding], read_after: list[Atom]) -> None:
        assert self._assumptions is not None
        outer, self._code = self._code, Code(self._assumptions.sources)
        self._write_all(inside)
        written, self._code, self._latest = self._code.bindings, outer, None
        defined = {var for binding in inside for var in binding.defines()}
        needed = list(dict.fromkeys(atom for atom in read_after if atom in defined))
        values = [value for value in map(self._value, needed) if isinstance(value, Var)]
        results = fences.enclosed(written, values, self._reservation(), outer)
        self._values.update(zip(needed, results, strict=True))

    def _reservation(self) -> Atom | None:
        """Small inputs do without it."""
        assert self._assumptions is not None
        if self._planned.reserved < _SMALLEST_RESERVATION:
            return None
        code, shapes = self._code, (self._proven(p).shape for p in self._module.main.params)
        elements = sum(sizes.product(shape or ()) for shape in shapes)
        few = Sample(self._assumptions.values).size(elements) // _RESERVE_DOWN_TO
        wanted = code.emit(
            "Cast", code.emit("Less", few, code.size(elements)), to=DTYPE_CODES["int64"]
        )
        return fences.token_after_allocating(self._planned.reserved, wanted, code)

    def _value(self, atom: Atom) -> Atom:
        return self._values.get(atom, atom)

    def _proven(self, atom: Atom) -> Type:
        proven = self._assumptions.proven if self._assumptions else {}
        return proven.get(self._planned.originals.get(atom, atom), atom.type)

    def _write(self, binding: Binding, results: list[Var | None]) -> None:
        copied = replace(
            binding, results=results, bodies=[replace(body) for body in binding.bodies]
        )
        rewire(copied, self._value)
        starts_chain = self._planned.originals.keys().isdisjoint(binding.uses())
        typed = list(filter(fences.can_fence, copied.uses()))
        if binding in self._planned.recomputed and starts_chain and typed and self._latest:
            held = min(typed, key=lambda atom: len(atom.type.shape or ()) or 99)
            token = fences.token_after(self._latest, self._code, self._dialect.opset)
            fenced = fences.fenced(held, token, self._code)
            rewire(copied, lambda atom: fenced if atom is held else atom)
        self._code.bindings.append(copied)

    def _write_loop(self, region: Region, results: list[Var]) -> None:
        assert self._assumptions is not None
        sample = Sample(self._assumptions.values)
        operands = list(map(self._value, region.uses()))
        loop = loops.RegionLoop(region, self._code, operands, self._proven, self._dialect.opset)
        guard = self._assumptions.guard(self._code)
        loop.write(results, guard, sample.shape)
