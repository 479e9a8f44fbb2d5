"""How a default ONNX Runtime session uses memory, worked out without running it."""

from tensorcse.runtimes.onnxruntime_memory.model import OnnxRuntimeModel

__all__ = ["OnnxRuntimeModel"]
