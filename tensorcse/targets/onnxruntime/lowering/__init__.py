"""A plan as ONNX nodes that a default session cannot undo."""
