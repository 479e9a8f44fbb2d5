"""Types from the fake values that tracing leaves on nodes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tensorcse.dialects.aten import fake_values
from tensorcse.dialects.aten.layouts import NUMBER, SEQUENCE, Strided, integer
from tensorcse.ir import sizes
from tensorcse.ir.program import Function
from tensorcse.ir.sizes import Factor, Size, Symbol
from tensorcse.ir.types import UNKNOWN, Type

_FUNCTIONS: dict[str, Callable[..., Size]] = {
    "FloorDiv": sizes.floordiv,
    "Min": sizes.minimum,
    "Max": sizes.maximum,
}

SEVERAL = tuple, list, dict
"""What a call with several results returns. A Triton kernel names those that it writes."""


def item_keys(results: Any) -> list[Any]:
    return list(results if isinstance(results, dict) else range(len(results)))


def traced_sizes(function: Function) -> dict[Factor, int]:
    """The number that each size symbol stood for while the function was traced."""
    return {symbol: fake_values.hint(n) or 0 for symbol, n in traced_numbers(function).items()}


def traced_numbers(function: Function) -> dict[Factor, int | torch.SymInt]:
    """PyTorch's own integer for each size symbol that does not depend on data."""
    found: dict[Factor, Any] = {}
    for var in (*function.params, *(var for b in function.bindings for var in b.defines())):
        value = var.origin.meta.get("val") if var.origin is not None else None
        if isinstance(var.type.layout, Strided) and isinstance(value, Tensor):
            stated = (*(var.type.shape or ()), *var.type.layout.strides)
            pairs = zip(stated, (*value.shape, *value.stride()), strict=True)
        else:
            pairs = zip(var.type.contents or (), [value], strict=False)
        for size, number in pairs:
            symbol = None if isinstance(size, int) else size.factor
            if isinstance(symbol, Symbol) and fake_values.hint(number) is not None:
                found.setdefault(symbol, number)
    return found


class TypeReader:
    """Gives equal SymPy expressions equal sizes. `guarded` says that their ranges are checked."""

    def __init__(self, *, guarded: bool) -> None:
        self._guarded = guarded
        self._sizes: dict[Any, Size] = {}

    @staticmethod
    def of(function: Function) -> TypeReader:
        """For further values, in the symbols of a function that has been imported."""
        reader = TypeReader(guarded=True)
        for symbol, number in traced_numbers(function).items():
            if isinstance(number, torch.SymInt):
                reader._sizes[fake_values.expression(number)] = sizes.of_factor(symbol)
        return reader

    @property
    def saw_dynamic_sizes(self) -> bool:
        return any(not isinstance(size, int) for size in self._sizes.values())

    def type(self, value: object) -> Type:
        if isinstance(value, Tensor):
            return self._tensor(value)
        if isinstance(value, bool | torch.SymBool):
            return Type("bool", (), None, NUMBER)
        if isinstance(value, float | torch.SymFloat):
            return Type("float64", (), None, NUMBER)
        if isinstance(value, int | torch.SymInt):
            # Merging by what is asserted of data-dependent sizes would empty the assertion.
            asserted = any(map(fake_values.data_dependent, fake_values.symbols(value)))
            return integer(None if asserted else self._size(value))
        return SEQUENCE if isinstance(value, SEVERAL) else UNKNOWN

    def _tensor(self, tensor: Tensor) -> Type:
        dtype = str(tensor.dtype).removeprefix("torch.")
        if not fake_values.is_strided(tensor):
            return Type(dtype, layout=(str(tensor.device), str(tensor.layout)))
        shape, strides = (tuple(map(self._size, each)) for each in (tensor.shape, tensor.stride()))
        device = (
            str(tensor.device) + " conjugated" * tensor.is_conj() + " negated" * tensor.is_neg()
        )
        return Type(
            dtype, shape, None, Strided(device, strides, self._size(tensor.storage_offset()))
        )

    def _size(self, number: int | torch.SymInt) -> Size:
        if isinstance(number, torch.SymInt):
            return self._convert(fake_values.expression(number), number)
        return number

    def _convert(self, expression: Any, number: torch.SymInt) -> Size:
        if expression not in self._sizes:
            self._sizes[expression] = self._new_size(expression, number)
        return self._sizes[expression]

    def _new_size(self, expression: Any, number: torch.SymInt) -> Size:
        if expression.is_Integer:
            return int(expression)
        if expression.is_Symbol:
            low = fake_values.lower_bound(expression, number)
            # Export traces as if sizes were at least 2, and then accepts 0 and 1.
            return sizes.symbol(str(expression), low=low if self._guarded else min(low, 0))
        name = type(expression).__name__
        is_power = expression.is_Pow and expression.exp.is_Integer and expression.exp > 0
        known = is_power or name in ("Add", "Mul", *_FUNCTIONS)
        if not known or not all(part.is_integer for part in expression.args):
            return sizes.symbol(low=-sizes.INF)
        parts = [self._convert(part, number) for part in expression.args]
        if is_power:
            return sizes.product([parts[0]] * int(expression.exp))
        if name in _FUNCTIONS:
            return _FUNCTIONS[name](*parts)
        return sum(parts) if name == "Add" else sizes.product(parts)
