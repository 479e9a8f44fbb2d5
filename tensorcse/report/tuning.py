"""What tuning measured."""

import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from tabulate import tabulate

from tensorcse.report import Report
from tensorcse.report.details import Table
from tensorcse.support.text import printable, show_bytes

_MIB = 2**20


@dataclass(frozen=True)
class Point:
    """One measured plan. A noise is half the range of repeated measurements.

    Attributes:
        process_peak_bytes: The most that the whole process held, loading included, if it had one.
        options: For PyTorch, what to pass to `torch.compile` to get it.
    """

    plan: str
    working_memory_bytes: int
    memory_noise_bytes: int
    process_peak_bytes: int | None
    latency_ms: float
    latency_noise_ms: float
    options: dict[str, Any] | None = None

    @staticmethod
    def of(plan: str, working: Sequence[int], peak: int | None, seconds: Sequence[float]) -> Point:
        """Memory is the worst that was seen. Latency's noise leaves out the outer quarters."""
        low, middle, high = statistics.quantiles(seconds, method="inclusive")
        noise = (max(working) - min(working)) // 2
        return Point(plan, max(working), noise, peak, 1e3 * middle, 1e3 * (high - low) / 2)


@dataclass(frozen=True)
class Largest:
    """The largest size of `dimension` that ran within the budget; None if none did."""

    dimension: str
    before: int | None
    after: int | None


@dataclass
class Tuning:
    """Attributes:

    original: None if it could not run here.
    chosen: The fastest within the budget, or without one the fastest that needs no more memory.
    report: Of the chosen plan.
    """

    original: Point | None
    points: list[Point]
    chosen: Point
    budget: int | None
    killed: int = 0
    largest: Largest | None = None
    report: Report | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def options(self) -> dict[str, Any]:
        """For `torch.compile(module, backend=..., options=...)`."""
        return dict(self.chosen.options or {})

    @property
    def front(self) -> list[Point]:
        """The plans that no other beats in both memory and latency, the leanest last."""
        front: list[Point] = []
        for point in sorted(self.points, key=lambda p: (p.latency_ms, p.working_memory_bytes)):
            if not front or point.working_memory_bytes < front[-1].working_memory_bytes:
                front.append(point)
        return front

    def table(self) -> Table:
        shown = self.front if self.chosen in self.front else [*self.front, self.chosen]
        shown.sort(key=lambda point: -point.working_memory_bytes)
        rows = [
            [
                f"{point.plan} (chosen)" if point is self.chosen else point.plan,
                f"{point.working_memory_bytes / _MIB:,.1f} ± "
                f"{point.memory_noise_bytes / _MIB:.1f} MiB",
                "" if point.process_peak_bytes is None else show_bytes(point.process_peak_bytes),
                f"{point.latency_ms:,.2f} ± {point.latency_noise_ms:,.2f} ms",
            ]
            for point in filter(None, [None if self.original in shown else self.original, *shown])
        ]
        headers = ["Plan", "Working memory", "Process peak", "Latency"]
        return f"The Pareto front of {len(self.points)} measured plans", headers, rows

    def remarks(self) -> list[str]:
        lines = [] if self.budget is None else [f"Budget: {show_bytes(self.budget)}."]
        if largest := self.largest:
            before, after = (f"{n:,}" if n else "none" for n in (largest.before, largest.after))
            lines.append(f"Largest {largest.dimension} that ran within it: {before} -> {after}.")
        if self.killed:
            lines.append(f"Trials that ran out of memory: {self.killed}.")
        return [*lines, *self.notes]

    def to_dict(self) -> dict[str, Any]:
        report = self.report and self.report.to_dict()
        return {**asdict(self), "front": list(map(asdict, self.front)), "report": report}

    def __str__(self) -> str:
        title, headers, rows = self.table()
        align = ["left", "right", "right", "right"]
        table = tabulate(rows, headers, colalign=align, disable_numparse=True)
        return "\n".join([title, table, "", *map(printable, self.remarks())]).rstrip()
