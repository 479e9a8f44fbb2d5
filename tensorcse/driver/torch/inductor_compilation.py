"""One call of the backend that ends in Inductor, whose caches may skip the planning."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import fx

from tensorcse.driver.torch.compilation import Compilation, Compiled
from tensorcse.driver.torch.planning import StockIsEnoughError, TorchPlanning
from tensorcse.driver.torch.ranges import MakeRuntime
from tensorcse.driver.torch.watch import Promise
from tensorcse.targets.torch.inductor import compiler, steering
from tensorcse.targets.torch.inductor.runtime import InductorRuntime


class _Mark(NamedTuple):
    """What planning found for a graph. `replan` says that this is not all of it."""

    replan: bool
    is_stock: bool = False
    allowed: int | None = None
    used: float = 1.0

    @staticmethod
    def read(path: Path) -> _Mark | None:
        try:
            return _Mark(*json.loads(path.read_text()))
        except OSError, ValueError, TypeError:
            return None


class InductorCompilation(Compilation):
    runtime = "inductor"

    def __init__(
        self,
        graph: fx.GraphModule,
        inputs: Sequence[Any],
        own: Mapping[str, Any],
        mode: str | None,
        options: Mapping[str, Any],
    ) -> None:
        super().__init__(graph, inputs, own)
        self._mode, self._options = mode, options
        self._is_watched = any((self._on_report, self._planning.capture))

    def _model(self, *, steered: bool) -> MakeRuntime:
        return steering.SteeredRuntime if steered else InductorRuntime

    def _compile(self) -> tuple[Compiled, Promise]:
        planning = self._planning
        if planning.sizes is None:
            return self._run(planning, replan=self._is_watched).run, Promise(None)
        options = {name: callable(value) or value for name, value in self._options.items()}
        path = compiler.mark_of(self._graph, (planning.identity(), self._mode, options))
        mark = _Mark.read(path)
        # A range is planned from the calls so far, and its guards are no part of the caches.
        replan = self._is_watched or bool(planning.sizes.now) or bool(mark and mark.replan)
        if mark and mark.is_stock and not replan:
            return self._run_stock(), Promise(mark.allowed, mark.used)
        try:
            compiled = self._run(planning, replan=replan)
            if compiled.is_cached and mark and not replan:
                return compiled.run, Promise(mark.allowed, mark.used)
            run = self._run(planning, replan=True).run if compiled.is_cached else compiled.run
        except StockIsEnoughError:
            self._reports.clear()
            run = self._run_stock()
            for report in self._reports:
                report.memory = planning.memory_report()
        promise = self._promise()
        mark = _Mark(replan=True)
        if planning.fit and not planning.warnings and not planning.sizes.now:
            allowed = None if promise.allowed is None else int(promise.allowed)
            mark = _Mark(False, planning.fit.is_stock, allowed, promise.used)
        path.write_text(json.dumps(mark))
        return run, promise

    def _run_stock(self) -> Compiled:
        return self._run(self._new_planning(None), replan=self._is_watched, at_once=True).run

    def _run(
        self, planning: TorchPlanning, *, replan: bool, at_once: bool = False
    ) -> compiler.Compiled:
        is_steered = planning.budget is not None

        def rewrite(graph: fx.GraphModule) -> None:
            if is_steered:
                steering.reshape_by_views(graph.graph)
            self._rewrite(planning, graph)

        compiled = compiler.compile_graph(
            self._graph,
            self._inputs,
            rewrite,
            self._mode,
            self._options,
            key=planning.identity(),
            always_rewrite=replan,
            partition=self._partition if is_steered else None,
            steering=steering.OPTIONS if is_steered else None,
            backward_at_once=is_steered or at_once,
        )
        for hook in compiled.skipped:
            self._planning.warnings.append(
                f"Inductor did not call the hook {hook!r}, so this graph is not optimized as "
                "planned, and a memory budget may not hold"
            )
        return compiled
