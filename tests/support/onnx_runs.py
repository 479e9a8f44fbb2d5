"""Parsing, optimizing and running small ONNX models."""

import onnx
import onnxruntime
from onnx import parser

import tensorcse


def parse(text, opset=18, domains=""):
    return parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}{domains}]>{text}')


def optimized(model):
    result, _ = tensorcse.optimize(model)
    onnx.checker.check_model(result, full_check=True)
    return result


def run(model, **feeds):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)


def ops(model):
    return [node.op_type for node in model.graph.node]
