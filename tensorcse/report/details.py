"""Where the memory goes and what was decided, in the model's own names."""

from dataclasses import dataclass

from tabulate import tabulate

from tensorcse.support.text import printable, show_bytes, show_shape

Table = tuple[str, list[str], list[list[str]]]
"""A title, the headers and the rows."""

_LARGEST = 8


@dataclass(frozen=True)
class LiveTensor:
    """Without a name, it stands for the workspace of a kernel or the pieces of a region."""

    name: str
    node: str
    operator: str
    shape: tuple[int, ...]
    nbytes: int


@dataclass(frozen=True)
class Timeline:
    """Predicted live bytes, without the allocator's waste. Each lasts until its millisecond.

    Attributes:
        peak_node: What runs at the peak.
        at_peak: The largest first.
    """

    milliseconds: list[float]
    live_bytes: list[int]
    peak_node: str
    at_peak: list[LiveTensor]


@dataclass(frozen=True)
class Decided:
    """`kind` is "chunked", "recomputed", "kept" for a repeat that stays, or "merged"."""

    kind: str
    node: str
    operator: str
    reason: str


@dataclass(frozen=True)
class Details:
    """The timelines are None where sizes are dynamic and no sample was given."""

    before: Timeline | None
    after: Timeline | None
    decisions: list[Decided]

    def tables(self, most: int) -> list[Table]:
        """With up to `most` decisions of each kind."""
        tables: list[Table] = []
        for when, timeline in (("original", self.before), ("optimized", self.after)):
            if timeline and timeline.at_peak:
                peak = show_bytes(max(timeline.live_bytes))
                title = f"Alive at the {when} peak ({peak}), while {timeline.peak_node} runs"
                rows = [
                    [
                        show_bytes(t.nbytes),
                        show_shape(t.shape) if t.name else "",
                        t.operator,
                        t.node,
                    ]
                    for t in timeline.at_peak[:_LARGEST]
                ]
                tables.append((title, ["Size", "Shape", "Operator", "Node"], rows))
        for kind, title in _TITLES.items():
            own = [[d.operator, d.node, d.reason] for d in self.decisions if d.kind == kind]
            count = f"{most} of {len(own):,}" if len(own) > most else str(len(own))
            if own:
                tables.append((f"{title} ({count})", ["Operator", "Node", "Detail"], own[:most]))
        return tables

    def __str__(self) -> str:
        return "\n\n".join(
            f"{printable(title)}\n"
            + tabulate([map(printable, row) for row in rows], headers, disable_numparse=True)
            for title, headers, rows in self.tables(_LARGEST)
        )


_TITLES = {
    "chunked": "Computed in pieces",
    "recomputed": "Recomputed or kept apart",
    "kept": "Repeats that stay",
    "merged": "Merged",
}
