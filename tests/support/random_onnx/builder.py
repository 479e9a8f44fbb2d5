"""Graphs grown one node at a time. ONNX Runtime, not a shape rule, says which nodes are valid."""

import itertools
from dataclasses import dataclass

import numpy as np
import onnxruntime as ort
from onnx import helper, numpy_helper
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

MAX_ELEMENTS = 2000
FAR = 2**63 - 1
LOCAL = "local"
RUNTIME_ERRORS = (
    ort_errors.Fail,
    ort_errors.InvalidArgument,
    ort_errors.InvalidGraph,
    ort_errors.NotImplemented,
    ort_errors.RuntimeException,
)


class RejectedError(Exception):
    """The proposed node does not fit its operands."""


@dataclass(eq=False)
class Value:
    name: str
    arrays: dict  # by feed; feed 0 is always there

    @property
    def sample(self):
        return self.arrays[0]

    @property
    def element_type(self):
        return helper.np_dtype_to_tensor_dtype(self.sample.dtype)

    def info(self, shape=None):
        return helper.make_tensor_value_info(self.name, self.element_type, shape)


def session(model, *, default=False):
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    if not default:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(
        model.SerializeToString(),
        options,
        ["CPUExecutionProvider"],
    )


def run_all(model, feeds, *, default=False):
    """The outputs for each feed on which the model runs."""
    try:
        runner = session(model, default=default)
    except RUNTIME_ERRORS:
        return {}
    outputs = {}
    for key, feed in feeds.items():
        try:
            outputs[key] = runner.run(None, feed)
        except RUNTIME_ERRORS:
            continue
    return outputs


def free_names(nodes):
    """What the nodes read, in their subgraphs too, without defining it."""
    names = set()
    for node in nodes:
        names.update(node.input)
        for graph in (attr.g for attr in node.attribute if attr.HasField("g")):
            names |= free_names(graph.node) - {value.name for value in graph.input}
    return names - {"", *(name for node in nodes for name in node.output)}


def is_undefined(node, operands):
    """Whether ONNX Runtime goes on where the standard has an error, or gives another result."""
    if node.op_type == "Concat":  # beside an empty operand that does not fit, memory stays unset
        return len({tuple(np.delete(x.shape, node.attribute[0].i)) for x in operands}) > 1
    if node.op_type == "Slice" and len(operands) == 5:
        return operands[4].item() < 0 and operands[2].item() == FAR
    allows_zero = node.op_type == "Reshape" and any(attr.i for attr in node.attribute)
    return allows_zero and {0, -1} <= set(operands[1].tolist())


class Builder:
    """One graph or function body. `values` are those in scope, `feeds` those that still run."""

    def __init__(self, rng, opset, feeds, parent=None):
        self.rng, self.opset, self.feeds = rng, opset, set(feeds)
        self.nodes, self.values = [], []
        self.by_name = parent.by_name if parent else {}
        self.functions = parent.functions if parent else []
        self.serials = parent.serials if parent else itertools.count()
        self.undefined = parent.undefined if parent else set()
        self.depth = parent.depth + 1 if parent else 0

    def child(self, *, closed=False):
        child = Builder(self.rng, self.opset, self.feeds, self)
        child.values = [] if closed else self.values.copy()
        return child

    def define(self, arrays, *, listed=True):
        value = Value(f"v{next(self.serials)}", arrays)
        self.by_name[value.name] = value
        if listed:
            self.values.append(value)
        return value

    def constant(self, elements, dtype="int64"):
        array = np.asarray(elements, dtype)
        value = self.define(dict.fromkeys(self.feeds, array), listed=False)
        tensor = numpy_helper.from_array(array)
        self.nodes.append(helper.make_node("Constant", [], [value.name], value=tensor))
        return value

    def pick(self, accept=lambda array: True):
        """Recent values are likelier, so that chains form."""
        fitting = [value for value in self.values if accept(value.sample)]
        if not fitting:
            raise RejectedError
        return self.rng.choice(fitting[-2:] if self.rng.random() < 0.5 else fitting)

    def op(self, op, *operands, **attrs):
        return self.ops(op, *operands, results=1, **attrs)[0]

    def ops(self, op, *operands, results, **attrs):
        names = [operand.name if operand else "" for operand in operands]
        return self.add(helper.make_node(op, names, [""] * results, **attrs))

    def add(self, node):
        """Give `node` new output names and keep it, unless it fails on too many feeds."""
        node.output[:] = [f"result{index}" for index in range(len(node.output))]
        read = [self.by_name[name] for name in sorted(free_names([node]))]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output]
        trial = helper.make_graph([node], "trial", [value.info() for value in read], outputs)
        feeds = {key: {value.name: value.arrays[key] for value in read} for key in self.feeds}
        ran = run_all(self.model(trial), feeds)
        undefined = {
            key for key in ran if is_undefined(node, [feeds[key].get(name) for name in node.input])
        }
        ran = {key: results for key, results in ran.items() if key not in undefined}
        tolerated = self.rng.choice([0, 0, 1, 3])
        if 0 not in ran or len(ran) < len(feeds) - tolerated:
            raise RejectedError
        if any(array.size > MAX_ELEMENTS for arrays in ran.values() for array in arrays):
            raise RejectedError
        self.feeds = set(ran)
        self.undefined |= undefined
        values = [self.define({key: ran[key][i] for key in ran}) for i in range(len(outputs))]
        node.output[:] = [value.name for value in values]
        self.nodes.append(node)
        return values

    def opsets(self):
        return [helper.make_opsetid("", self.opset), helper.make_opsetid(LOCAL, 1)]

    def model(self, graph):
        return helper.make_model(
            graph, opset_imports=self.opsets(), functions=self.functions, ir_version=10
        )
