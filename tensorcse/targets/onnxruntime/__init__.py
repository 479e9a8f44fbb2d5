"""A default session of ONNX Runtime."""
