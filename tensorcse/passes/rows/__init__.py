"""Removes rows that repeat others, and rows that nobody reads.

Each kind of waste is found as regions that can run on fewer rows, from the axis facts alone.
"""

from collections.abc import Callable

from tensorcse.ir.program import Binding, Function, Module
from tensorcse.passes.dead_code import remove_dead_code
from tensorcse.passes.lifting import snapshot
from tensorcse.passes.rows import repeats, unread, zeros
from tensorcse.passes.rows.demands import Shrinking
from tensorcse.passes.rows.graph import Graph, Setting
from tensorcse.passes.rows.rewriting import Edits, rewritten
from tensorcse.passes.rows.writer import UnwritableError

_WORTH_A_ROUND = 0.005  # of the program's time
_NEIGHBOURS = 12  # bindings on either side of an edit, which may be fused with it


class RowRemoval:
    """Serves one module, and keeps what it has `removed`."""

    def __init__(self, setting: Callable[[Module], Setting]) -> None:
        self._setting = setting
        self.removed: list[Shrinking] = []

    def run(self, module: Module) -> bool:
        """Whether the main function has changed. What is new is left for CSE to tidy."""
        graph = Graph(module, self._setting(module))
        for find in (repeats.find, zeros.find, unread.find):
            found = list(find(graph))
            if found and _is_worth(graph, found) and self._apply(graph, found):
                remove_dead_code(module.main, module.dialect, {})
                return True
        return False

    def _apply(self, graph: Graph, found: list[Shrinking]) -> bool:
        accepted: Edits = {}
        writers = []
        for region in found:
            writer = graph.setting.writer()
            try:
                edits = rewritten(graph, region, writer)
            except UnwritableError:
                continue
            if accepted.keys().isdisjoint(edits) and _is_faster(graph, edits):
                accepted |= edits
                writers.append(writer)
                self.removed.append(region)
        function = graph.function
        function.bindings = [new for old in function.bindings for new in accepted.get(old, [old])]
        graph.setting.commit(writers)
        return bool(accepted)


def _is_worth(graph: Graph, found: list[Shrinking]) -> bool:
    """Every model expands some mask, and the time to optimize counts too."""
    whole = sum(map(graph.seconds, graph.function.bindings))
    return sum(region.saved for region in found) >= _WORTH_A_ROUND * whole


def _is_faster(graph: Graph, edits: Edits) -> bool:
    """As the runtime would fuse the two versions, which the search for regions does not know."""
    bindings = graph.function.bindings
    near = {graph.slot[b] + step for b in edits for step in range(-_NEIGHBOURS, _NEIGHBOURS + 1)}
    before = [bindings[slot] for slot in sorted(near) if 0 <= slot < len(bindings)]
    inside = set(before)
    needed = [
        var
        for binding in before
        for var in binding.defines()
        if var in graph.returned or not inside.issuperset(graph.readers[var])
    ]

    def seconds(part: list[Binding]) -> float:
        function = snapshot(Function([], part, [*needed]))
        remove_dead_code(function, graph.dialect, {})
        return graph.setting.seconds(function)

    return seconds([new for old in before for new in edits.get(old, [old])]) < seconds(before)
