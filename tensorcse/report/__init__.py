"""What an optimization did."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass
class Report:
    """Counts are by operator name.

    Attributes:
        before: The operators of the original, in all its functions.
        after: Those of the result.
        merged: Operators that repeated an earlier one.
        simplified: Operators that were folded or had a simpler form.
        hoisted: Operators that left a branch or a loop.
    """

    before: dict[str, int] = field(default_factory=dict)
    after: dict[str, int] = field(default_factory=dict)
    merged: dict[str, int] = field(default_factory=dict)
    simplified: dict[str, int] = field(default_factory=dict)
    hoisted: dict[str, int] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)
