"""Budgets as users write them."""

import re
from dataclasses import dataclass

from tensorcse.errors import InputError

_AMOUNT = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*(%|[kmgt]i?b?|b|bytes?)?", re.ASCII)
_EXAMPLES = "such as 512MiB, 1.5GB, 25% or min"


@dataclass(frozen=True)
class Budget:
    """A number of bytes, or a fraction of the original's need; neither asks for the least."""

    nbytes: int | None = None
    fraction: float | None = None

    @property
    def is_least(self) -> bool:
        return self.nbytes is None and self.fraction is None

    def in_bytes(self, original: float) -> int:
        return self.nbytes or int((self.fraction or 0) * original)

    @staticmethod
    def parse(value: object) -> Budget:
        """Text with a unit, or in Python an int of bytes."""
        if isinstance(value, int) and not isinstance(value, bool):
            value = f"{value}B"
        text = " ".join(value.lower().split()) if isinstance(value, str) else ""
        if text == "min":
            return Budget()
        if (match := _AMOUNT.fullmatch(text)) is None:
            raise InputError(f"{value!r} is no memory budget, {_EXAMPLES}")
        amount, unit = float(match[1]), match[2]
        if unit is None:
            raise InputError(f"the memory budget {value!r} needs a unit, {_EXAMPLES}")
        if unit in "kmgt":
            decimal, binary = f"{match[1]}{unit.upper()}B", f"{match[1]}{unit.upper()}iB"
            raise InputError(f"the memory budget {value!r} may mean {decimal} or {binary}")
        if unit != "%":
            amount = int(amount * (1024 if "i" in unit else 1000) ** ("kmgt".find(unit[0]) + 1))
        if amount <= 0:
            raise InputError(f"the memory budget {value!r} is zero; for the least, ask for min")
        return Budget(fraction=amount / 100) if unit == "%" else Budget(nbytes=int(amount))
