"""Removes repeated work from ONNX and PyTorch graphs."""

__version__ = "0.1.0"
