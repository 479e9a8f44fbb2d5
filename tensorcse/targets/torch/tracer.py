"""Fake values and types for calls that are added to an imported graph."""

from typing import Any

import torch
from torch import fx

from tensorcse.dialects.aten import AtenDialect, calls, fake_values, layouts
from tensorcse.dialects.aten.building import Builder
from tensorcse.dialects.aten.operators import find_target
from tensorcse.importers.fx import Origin
from tensorcse.importers.fx_types import SEVERAL, TypeReader
from tensorcse.ir.program import Atom, Binding, Module, Var
from tensorcse.ir.types import Type
from tensorcse.targets.torch.traced_numbers import TracedNumbers


class Tracer:
    def __init__(self, module: Module) -> None:
        assert isinstance(module.dialect, AtenDialect)
        self.dialect, self.params = module.dialect, module.main.params
        self._mode, self._sizes = fake_values.find_mode(module.origin.graph), Builder(self.params)
        self._types, self._numbers = TypeReader.of(module.main), TracedNumbers(module.main)
        self._values: dict[Atom, Any] = {}

    def add(self, binding: Binding, node: fx.Node) -> None:
        """Give a new binding its results, and an origin with the metadata of `node`."""
        given, value = self._run(binding)
        binding.results = [Var(self._types.type(item)) for item in _items(value)]
        self._values.update(zip(binding.defines(), _items(value), strict=True))
        types = tuple(atom.type for atom in binding.uses())
        binding.origin = Origin(node, binding.op, binding.attrs, types, given, value)

    def retype(self, binding: Binding) -> None:
        """After the layout of an operand has changed."""
        for var, item in zip(binding.defines(), _items(self._run(binding)[1]), strict=True):
            self.describe(var, item)

    def describe(self, var: Var, value: object) -> None:
        self._values[var] = value
        var.type = var.type._replace(layout=self._types.type(value).layout)

    def value(self, atom: Atom) -> Any:
        if atom not in self._values:
            traced = atom.origin.meta.get("val") if atom.origin is not None else None
            self._values[atom] = traced if self._fits(traced, atom.type) else self._like(atom.type)
        return self._values[atom]

    def _run(self, binding: Binding) -> tuple[tuple[Any, ...], Any]:
        schema, target = self.dialect.schemas[binding.op], find_target(binding.op)
        assert target is not None
        with fake_values.tracing(self._mode):
            given = tuple(map(self.value, binding.uses()))
            encoded = calls.given_arguments(binding, schema).items()
            named = {name: calls.decode(value, given, sequence=list) for name, value in encoded}
            return given, target(**named) if schema else target(*named.values())

    def _fits(self, value: object, type: Type) -> bool:
        """A value on fewer rows still has the node of the whole."""
        if not isinstance(value, torch.Tensor):
            return value is not None
        depends_on_data = not all(map(self._sizes.can_compute, type.shape or ()))
        return depends_on_data or self._types.type(value) == type

    def _like(self, type: Type) -> Any:
        number, layout = self._numbers.number, type.layout
        if not isinstance(layout, layouts.Strided):
            return number(type.contents[0]) if type.contents else 1
        shape, strides = ([*map(number, each or ())] for each in (type.shape, layout.strides))
        dtype = getattr(torch, str(type.dtype))
        return torch.empty_strided(shape, strides, dtype=dtype, device=layout.device)


def _items(value: Any) -> Any:
    return value if isinstance(value, SEVERAL) else [value]
