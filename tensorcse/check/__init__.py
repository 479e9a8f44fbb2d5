"""Whether an optimized ONNX model gives the results of its original."""
