"""What the driver asks of a runtime, to meet a budget in it and to tune for it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from tensorcse.plan.policies.base import Policy


class Plan(Protocol):
    @property
    def key(self) -> Hashable:
        """Equal for two plans that run alike."""

    @property
    def predicted(self) -> int:
        """Its working memory."""

    @property
    def seconds(self) -> float:
        """As predicted."""

    @property
    def description(self) -> str: ...


class Measured(NamedTuple):
    """`process_peak` is the most that a process of its own held, if it had one."""

    working: int
    seconds: Sequence[float]
    process_peak: int | None = None


class Target[P: Plan](ABC):
    """One model with its sample inputs, in one runtime."""

    noise = 0.0
    """The share by which two measurements of one need may differ."""
    plans_cheaply = True
    """Whether a further plan costs much less than a compilation."""

    @abstractmethod
    def simulate(self, aim: float, policy: Policy, count: int = 1) -> list[P]:
        """Up to `count` plans that are predicted to fit `aim` bytes, the fastest first.

        If none is, the leanest. So an aim of 0 asks for the leanest plans, and infinity for none.
        """

    @abstractmethod
    def lower(self, plan: P) -> object:
        """What the runtime runs, and `measure` measures."""

    @abstractmethod
    def measure(self, plans: Sequence[P | None]) -> list[Measured | None]:
        """A plan of None is the original. A result of None says that memory ran out."""

    def ceiling(self, original: int) -> float:
        """The most that a plan may need under any budget, given the original's need."""
        return math.inf

    def learn(self, seconds: Mapping[P, float]) -> bool:
        """Correct its cost model by measured times, and tell whether plans may now differ."""
        return False

    def obstacle(self, plan: P) -> str:
        """What keeps this plan from needing less, as the end of a message."""
        return ""

    def options(self, plan: P) -> dict[str, Any] | None:
        """What a user passes to get this plan, if no file holds it."""
        return None
