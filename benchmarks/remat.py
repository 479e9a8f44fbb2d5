"""The schedule search on Moccasin's rematerialization graphs, beside the published results.

python -m benchmarks.remat GRAPH.json BUDGET   # prints the schedule as a JSON list
python -m benchmarks.remat FOLDER              # prints the table of all graphs

BUDGET is a fraction of the peak of the graph's own order. The search has the effort that it has
in training; the table's last column gives peak and extra compute with that of inference.
"""

import json
import sys
import time
from pathlib import Path

from tabulate import tabulate

from benchmarks.yardsticks.schedule_score import score
from tensorcse.plan.schedule.dag import Dag
from tensorcse.plan.schedule.solver import QUICK, THOROUGH, search

_BUDGETS = (0.9, 0.8)
# The least extra compute, in percent, of Checkmate, Moccasin and FastSA at each budget, as
# printed in Table 1 of the FastSA paper (NeurIPS 2023).
_PUBLISHED = {
    "layered-100": ("0.0", "0.3"),
    "layered-250": ("0.0", "0.0"),
    "layered-500": ("0.03", "2.3"),
    "layered-1000": ("0.4", "2.5"),
    "fcn8-train": ("0.0", "0.1"),
    "resnet50-train": ("0.1", "0.3"),
}


def solve(graph: dict, budget: float, effort: int = THOROUGH) -> list[int]:
    """A schedule in the graph's own node numbers."""
    order = graph["order"]
    number = {node: step for step, node in enumerate(order)}
    dag = Dag(
        size=[graph["size"][node] for node in order],
        cost=[graph["cost"][node] for node in order],
        inputs=[[number[source] for source in graph["inputs"][node]] for node in order],
    )
    baseline, _ = score(graph, order)
    return [order[node] for node in search(dag, int(budget * baseline), effort)]


def table(folder: Path) -> str:
    rows = []
    for path in sorted(folder.glob("*.json")):
        graph = json.loads(path.read_text())
        baseline, _ = score(graph, graph["order"])
        for budget, published in zip(_BUDGETS, _PUBLISHED.get(path.stem, ("", "")), strict=True):
            start = time.process_time()
            peak, extra = score(graph, solve(graph, budget))
            seconds = time.process_time() - start
            quick_peak, quick = score(graph, solve(graph, budget, QUICK))
            rows.append(
                {
                    "graph": path.stem,
                    "budget": f"{budget:.0%}",
                    "peak": f"{peak / baseline:.1%}",
                    "extra %": f"{extra:.3f}",
                    "published %": published,
                    "verdict": _verdict(peak <= budget * baseline, extra, published),
                    "CPU s": f"{seconds:.1f}",
                    "as in inference": f"{quick_peak / baseline:.1%}, {quick:.3f}",
                }
            )
    return tabulate(rows, headers="keys", tablefmt="github", disable_numparse=True)


def _verdict(fits: bool, extra: float, published: str) -> str:
    if not fits:
        return "over budget"
    if not published:
        return ""
    printed = round(extra, len(published.partition(".")[2]))
    if printed == float(published):
        return "matches"
    return "beats" if printed < float(published) else "misses"


def main() -> None:
    match sys.argv[1:]:
        case [folder] if Path(folder).is_dir():
            print(table(Path(folder)))
        case [file, budget] if Path(file).is_file():
            print(json.dumps(solve(json.loads(Path(file).read_text()), float(budget))))
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
