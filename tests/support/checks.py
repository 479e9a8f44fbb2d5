"""Running the check on a model."""

from tensorcse.check.checker import Checker
from tensorcse.onnx_files.reading import from_proto


def check(original, optimized=None, inputs=None, shapes=None):
    checker = Checker(from_proto(original), None, inputs, shapes or {})
    return checker.run(from_proto(optimized or original), None)


def shapes_of(runs, name):
    return [run.input_shapes[name] for run in runs]
