"""Exact rewrites that only make sense for ONNX."""

from tensorcse.dialects.onnx import OnnxDialect
from tensorcse.dialects.onnx.node import NO_ANSWER
from tensorcse.ir.dialect import Emitter
from tensorcse.ir.facts import Facts
from tensorcse.ir.program import Atom, Binding, Function, Module
from tensorcse.passes.cse import Rewrites
from tensorcse.targets.onnxruntime.rewrites import batch_axes, rules, splits


class OnnxRewrites(Rewrites):
    def __init__(self, module: Module) -> None:
        assert isinstance(module.dialect, OnnxDialect)
        self._dialect = module.dialect

    def simpler(self, binding: Binding, out: Emitter) -> Atom | None:
        try:
            return rules.rewrite(self._dialect.node(binding, out.facts), out)
        except NO_ANSWER:
            return None

    def restructure(self, function: Function) -> list[str]:
        dialect = self._dialect
        if not dialect.knows("Split"):
            return []
        return batch_axes.remove_regrouping(function, dialect.opset) or splits.join_slices(
            function, lambda binding: dialect.form(binding, Facts()), dialect.opset
        )
