"""Reports as one HTML file, with no script and nothing to fetch."""

import io
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path

from tensorcse.errors import InputError, TensorcseError
from tensorcse.report import Report, tables
from tensorcse.report.details import Details, Table
from tensorcse.report.tuning import Tuning
from tensorcse.support.files import Input, Output, require_outputs
from tensorcse.support.staging import staging
from tensorcse.support.text import printable

try:
    import matplotlib
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
except ModuleNotFoundError as error:
    raise TensorcseError("an HTML report needs the 'report' extra of tensorcse") from error

_MIB, _MOST_DECISIONS = 2**20, 200
_BEFORE, _AFTER, _BUDGET = "#8c96a3", "#1565c0", "#c62828"
_HEAD = """<!doctype html><html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.45 system-ui, sans-serif; max-width: 60em; margin: 2em auto; padding: 0 1em }
h1, h2, summary, td { overflow-wrap: anywhere } h1 { font-size: 1.5em } p { margin: .3em 0 }
h2, summary { font-size: 1.05em; font-weight: 600; margin: 1.2em 0 .4em }
svg { width: 100%; height: auto } table { border-collapse: collapse; width: 100%; font-size: 13px }
td, th { text-align: left; padding: .25em .8em .25em 0; border-bottom: 1px solid #ddd }
td { min-width: 9em }
</style>"""


def require(path: Path, inputs: Sequence[Input] = ()) -> None:
    """A slip on the command line must not put a page in a model's place."""
    require_outputs([Output("the report", path)], list(inputs))
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{path}: the report is a page, so its name must end in .html")


def save(
    path: Path, title: str, results: Sequence[Report | Tuning], lead: Sequence[str] = ()
) -> None:
    parts = [_HEAD, f"<title>{_text(title)}</title><h1>{_text(title)}</h1>", *map(_paragraph, lead)]
    for number, result in enumerate(results, 1):
        if len(results) > 1:
            parts.append(f"<h1>Graph {number}</h1>")
        parts += _tuning(result) if isinstance(result, Tuning) else _report(result)
    with staging(path, ()) as stage:
        stage.write_model(["\n".join([*parts, "</html>\n"]).encode()])


def _tuning(tuning: Tuning) -> Iterator[str]:
    yield from map(_paragraph, tuning.remarks())
    axes = _axes("working memory, MiB", "latency, ms")
    for points, style, color, label in (
        (tuning.points, ".", _BEFORE, "measured"),
        (tuning.front, "o-", _AFTER, "Pareto front"),
        ([tuning.original] if tuning.original else [], "s", "black", "original"),
        ([tuning.chosen], "*", "#ef6c00", "chosen"),
    ):
        memory = [point.working_memory_bytes / _MIB for point in points]
        latency, noise = [p.latency_ms for p in points], [p.latency_noise_ms for p in points]
        size = 14 if style == "*" else 6
        if points:
            axes.errorbar(
                memory, latency, noise, fmt=style, color=color, label=label, markersize=size
            )
    if tuning.budget is not None:
        axes.axvline(tuning.budget / _MIB, color=_BUDGET, linestyle="--", label="budget")
    yield from (_svg(axes), _table(tuning.table()))
    yield from _report(tuning.report) if tuning.report else ()


def _report(report: Report) -> Iterator[str]:
    memory = tables.memory_lines(report.memory) if report.memory else ()
    yield from map(_paragraph, [*tables.row_lines(report), *memory, *report.notes])
    details = report.details or Details(None, None, [])
    if details.before and details.after:
        yield "<h2>Memory over time</h2>"
        axes = _axes("predicted time, ms", "live tensors, MiB")
        for timeline, color, label in (
            (details.before, _BEFORE, "original"),
            (details.after, _AFTER, "optimized"),
        ):
            live = [nbytes / _MIB for nbytes in timeline.live_bytes]
            axes.stairs(
                live, [0, *timeline.milliseconds], fill=True, color=color, alpha=0.65, label=label
            )
        if report.memory and report.memory.budget is not None:
            axes.axhline(report.memory.budget / _MIB, color=_BUDGET, linestyle="--", label="budget")
        yield _svg(axes)
        yield _paragraph("Predicted. Working memory also counts what the allocator holds unused.")
    else:
        yield _paragraph(
            "Memory is not shown: that needs the original model, and its inputs' sizes."
        )
    yield from map(_table, details.tables(_MOST_DECISIONS))
    counts = escape(tables.operators(report))
    yield f"<details><summary>Operators</summary><pre>{counts}</pre></details>"


def _axes(x: str, y: str) -> Axes:
    axes = Figure((9, 2.8), layout="constrained").add_subplot(xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _svg(axes: Axes) -> str:
    """No name from a model enters a plot, where a dollar sign would start a formula."""
    axes.set_xlim(left=0)
    axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    assert isinstance(axes.figure, Figure)
    with matplotlib.rc_context({"svg.hashsalt": axes.get_xlabel()}):
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        axes.figure.savefig(text := io.StringIO(), format="svg", metadata=metadata)
    return "<svg" + text.getvalue().partition("<svg")[2]


def _table(table: Table) -> str:
    title, headers, rows = table
    lines = ["".join(f"<th>{_text(cell)}</th>" for cell in headers)]
    lines += ("".join(f"<td>{_text(cell)}</td>" for cell in row) for row in rows)
    body = "".join(f"<tr>{line}</tr>" for line in lines)
    opened = " open" if len(rows) <= 24 else ""
    return f"<details{opened}><summary>{_text(title)}</summary><table>{body}</table></details>"


def _paragraph(text: str) -> str:
    return f"<p>{_text(text)}</p>"


def _text(text: str) -> str:
    return escape(printable(text))
