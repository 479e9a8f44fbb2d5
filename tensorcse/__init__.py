"""Removes repeated work from ONNX and PyTorch graphs."""

from typing import TYPE_CHECKING

from tensorcse.errors import BudgetError, CheckError, InputError, TensorcseError

__all__ = [
    "BudgetError",
    "CheckError",
    "InputError",
    "Report",
    "TensorcseError",
    "__version__",
    "optimize",
    "tune",
]
__version__ = "0.1.0"

if TYPE_CHECKING:
    from tensorcse.api import optimize, tune
    from tensorcse.report import Report
else:

    def __getattr__(name: str) -> object:
        """Import on first use, so that `tensorcse --help` answers at once."""
        from importlib import import_module

        homes = {"optimize": "tensorcse.api", "tune": "tensorcse.api", "Report": "tensorcse.report"}
        if name not in homes:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(homes[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
