"""Making two versions of a model draw the same random numbers."""

from onnx import ModelProto, NodeProto, helper

from tensorcse.onnx_files.model import OnnxModel
from tensorcse.onnx_files.tensors import all_nodes

_RANDOM = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike"}
    | {"RandomUniform", "RandomUniformLike"}
)
_SPACING = 7919  # neighbouring seeds give ONNX Runtime's generator nearly equal first draws


def is_random(model: ModelProto) -> bool:
    return any(map(_draws, all_nodes(model)))


def seeded(original: OnnxModel, optimized: OnnxModel) -> list[OnnxModel]:
    """Copies in which each random operator has a seed.

    Those that can be paired by name get one of their own, so that wrongly merged draws show.
    """
    copies = [original.copy(), optimized.copy()]
    first, second = (
        {node.output[0] for node in copy.proto.graph.node if _draws(node)} for copy in copies
    )
    seeds = {name: (index + 2) * _SPACING for index, name in enumerate(sorted(first & second))}
    for copy in copies:
        for node in copy.proto.graph.node:
            if _draws(node) and node.output[0] in seeds:
                _seed(node, seeds[node.output[0]])
        for node in filter(_draws, all_nodes(copy.proto)):
            _seed(node, _SPACING)
    return copies


def _draws(node: NodeProto) -> bool:
    training = node.op_type == "Dropout" and len(node.input) > 2
    return node.domain in ("", "ai.onnx") and (training or node.op_type in _RANDOM)


def _seed(node: NodeProto, seed: int) -> None:
    if all(attribute.name != "seed" for attribute in node.attribute):
        value = seed if node.op_type == "Dropout" else float(seed)
        node.attribute.append(helper.make_attribute("seed", value))
