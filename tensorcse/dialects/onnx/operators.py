"""Families of operators, and their schemas at a model's opsets."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import onnx

from tensorcse.dialects.onnx.protos import attribute_value

CALL = "call"
OLDEST_OPSET = 7
STANDARD_DOMAINS = ("", "ai.onnx.ml")


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


RANDOM = names(
    "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike"
)
UNARY = names(
    """Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Celu Cos Cosh Elu Erf Exp Expm1 Floor
    Gelu HardSigmoid HardSwish Identity LeakyRelu Log Log1p Mish Neg Not Reciprocal Relu Round Selu
    Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu
    com.microsoft.Gelu com.microsoft.QuickGelu"""
)
"""One operand, and a result of the same type and shape, element by element."""
BROADCASTING = names(
    """Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Max Mean Min Mod Mul Or Pow PRelu Sub
    Sum Xor"""
)
COMPARISONS = names("Equal Greater GreaterOrEqual Less LessOrEqual")
REDUCTIONS = names(
    """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare"""
)
RESHAPES = names("Flatten Reshape Squeeze Unsqueeze")
WITH_BODIES = names("If Loop Scan SequenceMap")
SOFTMAXES = names("Hardmax LogSoftmax Softmax")
AXIS_OF_FIRST_OPERAND = (
    REDUCTIONS
    | SOFTMAXES
    | names(
        """ArgMax ArgMin Concat Gather GatherElements LayerNormalization LpNormalization
        RMSNormalization ScatterElements Split TopK"""
    )
)
"""Their negative `axis` or `axes` count from the rank of the first operand."""

SWAPPED = {op: op for op in names("Add And BitwiseAnd BitwiseOr BitwiseXor Equal Mul Or Sum Xor")}
SWAPPED |= {"Less": "Greater", "LessOrEqual": "GreaterOrEqual"}
SWAPPED |= {mirror: op for op, mirror in SWAPPED.items()}

FIRST_OPTIONAL_RESULT = {"Dropout": 1, "LayerNormalization": 1, "Unique": 1}
FIRST_OPTIONAL_RESULT |= {"GRU": 0, "LSTM": 0, "RNN": 0}
"""Not Split, BatchNormalization or MaxPool, whose number of results changes what they compute."""


@dataclass(frozen=True)
class Operator:
    schema: onnx.defs.OpSchema
    defaults: dict[str, Any]
    gives_tensors: bool


@cache
def lookup(op: str, opsets: tuple[tuple[str, int], ...]) -> Operator | None:
    """None for an operator whose meaning at these opsets is not known."""
    domain, _, name = op.rpartition(".")
    versions = dict(opsets)
    if domain not in STANDARD_DOMAINS or domain not in versions:
        return None
    if not domain and not OLDEST_OPSET <= versions[""] <= onnx.defs.onnx_opset_version():
        return None
    try:
        schema = onnx.defs.get_schema(name, versions[domain], domain)
    except onnx.defs.SchemaError:
        return None
    defaults = {
        key: attribute_value(attribute.default_value)
        for key, attribute in schema.attributes.items()
        if attribute.default_value.type
    }
    tensors = all(any(t.startswith("tensor") for t in out.types) for out in schema.outputs)
    return Operator(schema, defaults, tensors)
