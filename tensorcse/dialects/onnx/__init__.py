"""What ONNX operators mean."""

from tensorcse.dialects.onnx.dialect import OnnxDialect

__all__ = ["OnnxDialect"]
