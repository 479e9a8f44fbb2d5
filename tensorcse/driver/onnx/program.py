"""From an ONNX model to the problem of planning it."""

from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from pathlib import Path

import numpy as np

from tensorcse.driver.pipeline import Simplified
from tensorcse.importers.onnx import import_onnx
from tensorcse.ir.program import Function, Module
from tensorcse.onnx_files import reading
from tensorcse.onnx_files.model import OnnxModel
from tensorcse.passes.cse import MayMerge
from tensorcse.targets.onnxruntime.lowering.runtime import OnnxRuntime
from tensorcse.targets.onnxruntime.problem import OnnxProblem, Shapes, default_shapes, sample_of
from tensorcse.targets.onnxruntime.rewrites import OnnxRewrites
from tensorcse.targets.onnxruntime.rewrites.rows import OnnxSetting
from tensorcse.targets.onnxruntime.running.bench import Feeds
from tensorcse.targets.onnxruntime.source import as_loaded


class OnnxProgram(Simplified):
    def __init__(
        self,
        module: Module,
        may_merge: MayMerge | None = None,
        device: str = "cpu",
        *,
        removes_rows: bool = True,
    ) -> None:
        super().__init__(
            module, OnnxRewrites(module), may_merge, OnnxSetting if removes_rows else None
        )
        self.runtime = OnnxRuntime(module, None, device)

    @cached_property
    def as_loaded(self) -> Function:
        """The original, as a session runs it."""
        return as_loaded(self.original, self.runtime)

    def original_need(self, shapes: Shapes) -> int:
        """As predicted. Ask before `problem`, which gives the values other types."""
        sample = sample_of(self.module, default_shapes(self.module) | dict(shapes))
        return self.runtime.unplanned_memory(self.as_loaded, sample)

    def problem(self, shapes: Shapes, feeds: Feeds | None = None) -> OnnxProblem:
        """`feeds` serve to find the sizes that depend on data."""
        shapes = default_shapes(self.module) | dict(shapes)
        return OnnxProblem(self.module, shapes, feeds, self.runtime.device)


def import_named(model: OnnxModel, path: Path | None = None) -> Module:
    """Import a model, and name its file in any error."""
    with naming_file(path):
        return import_onnx(model)


def problem_of(model: OnnxModel, feeds: Feeds, device: str = "cpu") -> OnnxProblem:
    return OnnxProgram(import_onnx(model), device=device).problem(shapes_of(feeds), feeds)


def shapes_of(feeds: Feeds) -> dict[str, tuple[int, ...]]:
    return {name: value.shape for name, value in feeds.items() if isinstance(value, np.ndarray)}


def naming_file(path: Path | None) -> AbstractContextManager[object]:
    return nullcontext() if path is None else reading.naming(f"{path}:")
