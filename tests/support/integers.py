"""Symbolic sizes evaluated with plain integers, sharing no code with the algebra under test."""

import math

from tensorcse.ir.sizes import Symbol


class UndefinedError(Exception):
    """A runtime would have failed here, so the algebra may say anything."""


def _require(condition):
    if not condition:
        raise UndefinedError


def _floordiv(a, b):
    _require(b != 0)
    return a // b


def _truncdiv(a, b):
    return _floordiv(abs(a), abs(b)) * (1 if a * b >= 0 else -1)


def _broadcast(*parts):
    stretched = set(parts) - {1}
    _require(len(stretched) <= 1 and min(parts) >= 0)
    return stretched.pop() if stretched else 1


FUNCTIONS = {
    "floordiv": _floordiv,
    "truncdiv": _truncdiv,
    "min": min,
    "max": max,
    "broadcast": _broadcast,
    "or_else": lambda size, fallback: size or fallback,
}


def evaluate(size, values):
    """`values` maps each Symbol to an int; a missing one raises KeyError."""
    if isinstance(size, int):
        return size

    def factor_value(factor):
        if isinstance(factor, Symbol):
            return values[factor]
        return FUNCTIONS[factor.function](*(evaluate(arg, values) for arg in factor.args))

    return sum(
        coefficient * math.prod(factor_value(factor) ** power for factor, power in monomial)
        for monomial, coefficient in size.terms.items()
    )
