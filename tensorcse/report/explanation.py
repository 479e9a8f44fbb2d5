"""What `explain` predicts."""

from dataclasses import asdict, dataclass
from typing import Any

from tabulate import tabulate

from tensorcse.report import Report
from tensorcse.report.tables import prediction_source, row_lines
from tensorcse.support.text import printable, show_bytes, show_shapes


@dataclass(frozen=True)
class Prediction:
    latency_ms: float
    working_memory_bytes: int


@dataclass
class Explanation:
    original: Prediction
    optimized: Prediction
    input_shapes: dict[str, tuple[int, ...]]
    cost_model: str
    report: Report

    def to_dict(self) -> dict[str, Any]:
        report, memory = self.report, self.report.memory
        return {
            "original": {"nodes": report.nodes_before, "predicted": asdict(self.original)},
            "optimized": {"nodes": report.nodes_after, "predicted": asdict(self.optimized)},
            "input_shapes": self.input_shapes,
            "cost_model": self.cost_model,
            "memory": memory and asdict(memory),
            "removed_rows": [asdict(each) for each in report.removed_rows],
            "notes": report.notes,
            "details": report.details and asdict(report.details),
        }

    def remarks(self) -> list[str]:
        return [
            f"At {show_shapes(self.input_shapes)}. Nothing was run.",
            f"Latency is {prediction_source(self.cost_model)}.",
        ]

    def __str__(self) -> str:
        both, report = (self.original, self.optimized), self.report
        rows = [
            ["Latency", *(f"{each.latency_ms:,.2f} ms" for each in both)],
            ["Working memory", *(show_bytes(each.working_memory_bytes) for each in both)],
            ["Nodes", f"{report.nodes_before:,}", f"{report.nodes_after:,}"],
        ]
        headers, align = ["Predicted", "Original", "Optimized"], ["left", "right", "right"]
        lines = [
            tabulate(rows, headers, colalign=align, disable_numparse=True),
            "",
            *map(printable, [*self.remarks(), *row_lines(report), *report.notes]),
            "",
            str(report.details),
        ]
        return "\n".join(lines).rstrip()
