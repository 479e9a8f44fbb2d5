"""ONNX models on disk, read and written without holding their weights."""
