"""Where a PyTorch program can tell that it runs on fewer rows."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property

from tensorcse.dialects.aten import calls, layouts, tables
from tensorcse.dialects.aten.building import Builder
from tensorcse.importers.fx import Runtime
from tensorcse.importers.fx_types import traced_sizes
from tensorcse.ir.program import Atom, Binding, Module, shape_of
from tensorcse.ir.rows import Place
from tensorcse.ir.sample import Sample
from tensorcse.passes.rows.writer import Writer
from tensorcse.plan.row_costs import RuntimeSetting
from tensorcse.targets.torch.eager.runtime import EagerRuntime
from tensorcse.targets.torch.row_writer import AtenWriter, overlapping_axes
from tensorcse.targets.torch.tracer import Tracer


class AtenSetting(RuntimeSetting):
    """With `keeps_gaps`, a returned slice has the strides that it had within the whole."""

    def __init__(
        self,
        module: Module,
        model: Callable[[Module, Sample], EagerRuntime],
        kind: Runtime,
        *,
        keeps_gaps: bool,
    ) -> None:
        self._module, self._model, self._kind, self._keeps_gaps = module, model, kind, keeps_gaps
        self._dialect, self._function = module.dialect, module.main
        self._sizes = Builder(module.main.params)

    @cached_property
    def sample(self) -> Sample:
        return Sample(traced_sizes(self._function))

    @cached_property
    def runtime(self) -> EagerRuntime:
        return self._model(self._module, self.sample)

    def writer(self) -> Writer:
        return AtenWriter(self._tracer, self.sample, self._kind, self._strides_matter)

    def may_shrink(self, binding: Binding) -> bool:
        taken = (var for var in binding.defines() if var.origin is not None)
        tensors = [a for a in (*binding.uses(), *taken) if a.type.layout != layouts.NUMBER]
        if not all(map(self._is_plain, tensors)) or binding in self._doubtful:
            return False
        # cuBLAS multiplies no fewer than 17 rows of integers.
        return calls.operator_name(binding) != "aten._int_mm"

    def _is_plain(self, atom: Atom) -> bool:
        device, shape = layouts.device(atom.type), shape_of(atom)
        is_strided = bool(device) and " " not in device
        return is_strided and 0 not in shape and all(map(self._sizes.can_compute, shape))

    def may_replace(self, pick: Binding) -> bool:
        (result,) = pick.defines()
        return self._is_plain(result) and not (overlapping_axes(result) or result in self._read_raw)

    def commit(self, writers: Sequence[Writer]) -> None:
        """Views of a value that has lost its gaps have other strides too."""
        changed: set[Atom] = set()
        for writer in writers:
            assert isinstance(writer, AtenWriter)
            changed |= writer.commit()
        for binding in self._function.bindings if changed else ():
            is_plain = binding.op.startswith(tables.BUILT_IN)
            if is_plain and not changed.isdisjoint(self._dialect.aliases(binding)):
                self._tracer.retype(binding)
                changed.update(binding.defines())

    def repeats_of_input(self, param: Atom) -> list[Place]:
        """Dynamo guards an input's strides, but not those of a gradient."""
        is_guarded = self._kind != "export" and not self._dialect.differentiated
        return [
            Place(axis, shape_of(param)[axis]) for axis in overlapping_axes(param) if is_guarded
        ]

    @cached_property
    def _tracer(self) -> Tracer:
        return Tracer(self._module)

    @cached_property
    def _read_raw(self) -> set[Atom]:
        return self._with_bases(set(), lambda b: calls.operator_name(b) in tables.READ_STORAGE)

    @cached_property
    def _strides_matter(self) -> set[Atom]:
        def relies_on_strides(binding: Binding) -> bool:
            is_plain = binding.op.startswith(tables.BUILT_IN) and "sym_stride" not in binding.op
            return not is_plain

        returned = set(self._function.results if self._keeps_gaps else ())
        return self._with_bases(returned, relies_on_strides)

    def _with_bases(self, found: set[Atom], counts: Callable[[Binding], bool]) -> set[Atom]:
        """Also the operands of the bindings that count, and all that any of these is a view of."""
        for binding in reversed(self._function.bindings):
            if counts(binding):
                found.update(binding.uses())
            elif not found.isdisjoint(binding.defines()):
                found.update(self._dialect.aliases(binding))
        return found

    @cached_property
    def _doubtful(self) -> set[Binding]:
        """An exported program takes sizes at which `x[:2]` has fewer rows than were traced."""
        values: set[Atom] = set()
        found = set()
        for binding in () if self._dialect.settings["exact_sizes"] else self._function.bindings:
            if _may_clamp(binding) or not values.isdisjoint(binding.uses()):
                values.update(binding.defines())
                found.add(binding)
        return found


def _may_clamp(binding: Binding) -> bool:
    if (name := calls.operator_name(binding)) not in tables.CLAMP_SIZES:
        return False

    def dynamic(atom: Atom | None) -> Counter[object]:
        return Counter(size for size in shape_of(atom) if not isinstance(size, int))

    source = binding.operands[0]
    if "squeeze" in name:
        is_sure = binding.op == "aten.squeeze.dim" and shape_of(source) != shape_of(
            binding.results[0]
        )
        return bool(dynamic(source)) and not is_sure
    return any(dynamic(source) - dynamic(var) for var in binding.defines())
