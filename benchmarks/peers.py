"""The ONNX optimizers that tensorcse is compared with, each at its defaults."""

import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import onnx

from benchmarks.processes import TENSORCSE
from benchmarks.yardsticks.onnx_compare import open_session
from models.onnx_models import ONNX_MODELS, OnnxWorkload

_ONNXSCRIPT = """
import sys, onnx_ir, onnxscript.optimizer
model = onnx_ir.load(sys.argv[1])
onnxscript.optimizer.optimize(model)
onnx_ir.save(model, sys.argv[2], external_data=sys.argv[3] or None)
"""
PEERS = ("onnxslim", "onnxsim", "onnxscript", "onnxoptimizer")


def command(tool: str, source: Path, target: Path) -> list[str]:
    files = [str(source), str(target)]
    if tool == "tensorcse":
        return [TENSORCSE, "optimize", *files]
    if tool == "onnxscript":
        external = any(source.parent.glob(f"{source.name}*data"))
        return [
            sys.executable,
            "-c",
            _ONNXSCRIPT,
            *files,
            f"{target.name}.data" if external else "",
        ]
    return [sys.executable, "-m", tool, *files]


def workloads(names: list[str]) -> list[OnnxWorkload]:
    """By name or by group; all of them for no name."""
    return [w for w in ONNX_MODELS.values() if not names or w.name in names or w.group in names]


def loads(path: Path) -> bool:
    try:
        open_session(str(path), 1)
    except Exception:  # ONNX Runtime's errors share no base class
        return False
    return True


def operators(path: Path) -> Counter[str]:
    """Every node but Constant, those of subgraphs and functions included."""

    def walk(graph: onnx.GraphProto | onnx.FunctionProto) -> Iterator[str]:
        for node in graph.node:
            yield node.op_type
            yield from (op for a in node.attribute if a.HasField("g") for op in walk(a.g))

    model = onnx.load(path, load_external_data=False)
    return Counter(
        op for g in (model.graph, *model.functions) for op in walk(g) if op != "Constant"
    )
