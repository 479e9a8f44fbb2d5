"""A report as a before and after table."""

from collections.abc import Callable

from tabulate import SEPARATING_LINE, tabulate

from tensorcse.report import MemoryReport, Report
from tensorcse.support.text import printable, show_bytes, show_shapes

_MOST_REGIONS = 8


def render(report: Report) -> str:
    lines = [operators(report)]
    if report.data_file is not None:
        lines += ["", f"External data: {printable(report.data_file)}"]
    if report.removed_rows:
        lines += ["", *map(printable, row_lines(report))]
    if report.memory is not None:
        lines += ["", *memory_lines(report.memory)]
    if report.notes:
        lines += ["", *map(printable, report.notes)]
    if report.checked:
        lines += ["", "Check passed:"]
        for run in report.checked:
            shapes = printable(show_shapes(run.input_shapes))
            lines.append(f"  relative error {run.relative_error:.1e} at {shapes}")
    return "\n".join(lines)


def row_lines(report: Report) -> list[str]:
    removed = report.removed_rows
    flops, share = sum(each.flops for each in removed), sum(each.share for each in removed)
    lines = [
        f"  {each.share:.1%} in {each.kind} rows: {each.operators} operators, "
        f"from {each.first} to {each.last}"
        for each in removed[:_MOST_REGIONS]
    ]
    if len(removed) > _MOST_REGIONS:
        lines.append(f"  and {len(removed) - _MOST_REGIONS} more regions")
    return (
        [f"Arithmetic removed: {share:.1%}, or {flops / 1e9:,.3g} GFLOP", *lines] if lines else []
    )


def memory_lines(memory: MemoryReport) -> list[str]:
    def figure(nbytes: int, measured: bool) -> str:
        return f"{show_bytes(nbytes)} ({'measured' if measured else 'predicted'})"

    before = figure(memory.original, memory.original_measured)
    after = figure(memory.optimized, memory.optimized_measured)
    budget = "" if memory.budget is None else f", budget {show_bytes(memory.budget)}"
    return [
        f"Working memory: {before} -> {after}{budget}",
        f"Regions computed in pieces: {memory.regions}. Operators recomputed: {memory.recomputed}.",
        f"Latency: {memory.latency_ratio:.2f} of the unplanned model's, "
        f"{prediction_source(memory.cost_model)}. Policy: {memory.policy}.",
    ]


def prediction_source(cost_model: str) -> str:
    return {
        "calibrated": "predicted for this machine",
        "shipped": "predicted by the shipped weights",
        "roofline": "estimated by the roofline, since this device has not been calibrated",
    }[cost_model]


def operators(report: Report) -> str:
    """Changed operators, the largest saving first, then the totals."""
    counts = {
        op: (report.before.get(op, 0), report.after.get(op, 0))
        for op in report.before | report.after
    }
    changed = [op for op, (before, after) in counts.items() if before != after]
    changed.sort(key=lambda op: (counts[op][1] - counts[op][0], op))
    rows: list[list[str] | str] = [_row(printable(op), *counts[op]) for op in changed]
    if unchanged := sum(before for before, after in counts.values() if before == after):
        rows.append(_row("(others)" if changed else "(all)", unchanged, unchanged))
    if rows:
        rows.append(SEPARATING_LINE)
    rows.append(_row("Nodes", report.nodes_before, report.nodes_after))
    if report.bytes_before is not None and report.bytes_after is not None:
        rows.append(_row("File size", report.bytes_before, report.bytes_after, show_bytes))
    return tabulate(
        rows,
        headers=["Operator", "Before", "After", "Change"],
        colalign=["left", "right", "right", "right"],
        disable_numparse=True,
    )


def _row(
    label: str, before: int, after: int, show: Callable[[int], str] = "{:,}".format
) -> list[str]:
    if before == after:
        change = ""
    elif before == 0:
        change = "new"
    else:
        change = f"{after / before - 1:+.1%}"
    return [label, show(before), show(after), change]
