"""What an optimization did."""

from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tensorcse.report.details import Details


@dataclass(frozen=True)
class CheckedRun:
    """One set of inputs on which the result matched the original."""

    input_shapes: dict[str, tuple[int, ...]]
    values_compared: int
    relative_error: float


@dataclass(frozen=True)
class RemovedRows:
    """A region that now runs on fewer rows.

    Attributes:
        kind: The others were "unread", "repeated", or in a backward pass "zero".
        first, last: Its first and its last node.
        flops: The arithmetic of matmuls, attention and convolutions that went.
        share: That over the original's.
    """

    kind: str
    first: str
    last: str
    operators: int
    flops: int
    share: float


@dataclass
class MemoryReport:
    """Working memory in bytes. A figure that was not measured is the simulator's prediction.

    Attributes:
        budget: None if there was none, or the least was asked for.
        regions: How many regions are computed piece by piece.
        recomputed: How many operators run again, or stay apart, in place of holding a value.
        latency_ratio: The predicted latency with the plan, over that without it.
        cost_model: What predicted it: "shipped" or "calibrated" weights, or the "roofline".
        policy: What chose the moves.
    """

    budget: int | None
    original: int
    optimized: int
    regions: int
    recomputed: int
    latency_ratio: float
    cost_model: str
    policy: str
    original_measured: bool = False
    optimized_measured: bool = False


@dataclass
class Report:
    """Counts are by operator name.

    Attributes:
        before: The operators of the original, in all its functions.
        after: Those of the result.
        merged: Operators that repeated an earlier one.
        simplified: Operators that were folded or had a simpler form.
        hoisted: Operators that left a branch or a loop.
        removed_rows: The largest saving first.
        bytes_before: The size of the original's files, if it was read from a file.
        bytes_after: That of the result's files, if it was written to a file.
        data_file: The name of the external data file beside the output, if it has one.
        checked: The runs of the check; empty if none was asked for.
        memory: What was planned, if anything was.
        notes: What else the user should know, a sentence each.
        details: What is alive at the peak and what was decided, where a page or backend asks.
    """

    before: dict[str, int] = field(default_factory=dict)
    after: dict[str, int] = field(default_factory=dict)
    merged: dict[str, int] = field(default_factory=dict)
    simplified: dict[str, int] = field(default_factory=dict)
    hoisted: dict[str, int] = field(default_factory=dict)
    bytes_before: int | None = None
    bytes_after: int | None = None
    data_file: str | None = None
    checked: list[CheckedRun] = field(default_factory=list)
    memory: MemoryReport | None = None
    notes: list[str] = field(default_factory=list)
    details: Details | None = field(default=None, repr=False)
    removed_rows: list[RemovedRows] = field(default_factory=list)

    @property
    def nodes_before(self) -> int:
        return sum(self.before.values())

    @property
    def nodes_after(self) -> int:
        return sum(self.after.values())

    def to_dict(self) -> dict[str, Any]:
        return {"nodes_before": self.nodes_before, "nodes_after": self.nodes_after, **asdict(self)}

    def __str__(self) -> str:
        from tensorcse.report.tables import render

        return render(self)
