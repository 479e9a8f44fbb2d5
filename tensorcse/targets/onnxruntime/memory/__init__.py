"""How a default ONNX Runtime session uses memory, worked out without running it."""

from tensorcse.targets.onnxruntime.memory.model import OnnxRuntimeModel

__all__ = ["OnnxRuntimeModel"]
