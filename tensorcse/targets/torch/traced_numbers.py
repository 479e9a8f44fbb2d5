"""The dynamic sizes of a traced function, as PyTorch's symbolic integers."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch

from tensorcse.dialects.aten import fake_values
from tensorcse.importers.fx_types import traced_numbers
from tensorcse.ir import sizes
from tensorcse.ir.program import Function
from tensorcse.ir.sample import Sample
from tensorcse.ir.sizes import Size, Symbol
from tensorcse.plan.envelope import Formula

Number = int | torch.SymInt
Point = Mapping[str, int]
"""A value for each of PyTorch's size symbols, by name."""

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "floordiv": operator.floordiv,
    "min": torch.sym_min,
    "max": torch.sym_max,
}


class TracedNumbers:
    """A size that depends on data has none, and counts as one."""

    def __init__(self, function: Function) -> None:
        self._numbers = traced_numbers(function)

    def __bool__(self) -> bool:
        return bool(self._numbers)

    def sample(self, point: Point | None = None) -> Sample:
        """What `point` leaves out stays as it was traced."""
        return Sample({key: value_at(number, point or {}) for key, number in self._numbers.items()})

    def nbytes(self, formula: Formula) -> Number:
        terms = (math.prod(map(self.number, key)) * round(16 * n) for key, n in formula.items())
        return sum(terms) // 16  # a coefficient may be a fraction of a byte

    def number(self, size: Size) -> Number:
        if isinstance(size, int):
            return size
        if isinstance(size.factor, Symbol):
            return self._numbers.get(size.factor, 1)
        if size.factor is not None:
            parts = map(self.number, size.factor.args)
            applied: Number = functools.reduce(_FUNCTIONS[size.factor.function], parts)
            return applied
        terms: list[Any] = [
            coefficient * math.prod(self.number(sizes.of_factor(f)) ** n for f, n in monomial)
            for monomial, coefficient in size.terms.items()
        ]
        total: Number = sum(terms)
        return total


def value_at(number: Number, point: Point) -> int:
    if isinstance(number, int):
        return number
    written = fake_values.expression(number)
    known = {symbol: point[str(symbol)] for symbol in written.free_symbols if str(symbol) in point}
    if len(known) < len(written.free_symbols):
        return fake_values.hint(number) or 0
    return int(written.xreplace(known))


def symbol_name(number: Number) -> str | None:
    written = fake_values.expression(number) if isinstance(number, torch.SymInt) else None
    is_known = written is not None and fake_values.hint(number) is not None
    return str(written) if is_known and written is not None and written.is_Symbol else None


def upper_bound(number: torch.SymInt) -> float:
    """The most that the guards so far allow."""
    node: Any = number.node
    bound = node.shape_env.bound_sympy(fake_values.expression(number)).upper
    return int(bound) if bound.is_Integer else math.inf
