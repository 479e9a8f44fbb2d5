"""What the operators of each framework mean."""

from collections.abc import Callable
from importlib import import_module

from tensorcse.errors import InputError
from tensorcse.ir.dialect import Dialect

_CLASSES = {"aten": "AtenDialect", "onnx": "OnnxDialect"}


def dialect_by_name(name: str) -> Callable[..., Dialect]:
    """The class of a dialect. Only its own framework is imported."""
    if name not in _CLASSES:
        raise InputError(f"unknown dialect {name!a}; there are {' and '.join(_CLASSES)}")
    dialect: Callable[..., Dialect] = getattr(import_module(f"{__name__}.{name}"), _CLASSES[name])
    return dialect
