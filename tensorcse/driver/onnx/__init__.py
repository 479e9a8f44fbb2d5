"""The driver as the command line and `optimize` use it on an ONNX model."""
