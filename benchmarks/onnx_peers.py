"""tensorcse beside the ONNX peers: nodes, time and memory to optimize, and the result at run time.

python -m benchmarks.onnx_peers [MODEL | GROUP ...]
"""

import hashlib
import importlib.metadata
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import onnx
import onnxruntime
from tabulate import tabulate

from benchmarks import peers
from benchmarks.processes import TENSORCSE, measure
from benchmarks.yardsticks.onnx_compare import compare, open_session
from models.onnx_models import OnnxWorkload
from models.sizes import SIZES

_TIMED_PEERS = ("onnxslim", "onnxsim", "onnxscript")
_UNFUSED = {"ReorderInput", "ReorderOutput", "Split", "Reshape"}  # new, but no fused kernels


def optimizing(workload: OnnxWorkload, folder: Path) -> dict[str, object]:
    nodes, usage = {}, {}
    for tool in ("tensorcse", *peers.PEERS):
        target = folder / f"{tool}.onnx"
        used = measure(peers.command(tool, workload.path(), target))
        if used.status == 0 and peers.loads(target):
            nodes[tool], usage[tool] = peers.operators(target).total(), used
    ours, timed = usage["tensorcse"], [usage[tool] for tool in _TIMED_PEERS if tool in usage]
    best = min(nodes[tool] for tool in peers.PEERS if tool in nodes)
    return {
        "model": workload.name,
        "original": peers.operators(workload.path()).total(),
        **{tool: nodes.get(tool, "fails") for tool in ("tensorcse", *peers.PEERS)},
        "nodes ratio": nodes["tensorcse"] / best,
        "still equal": equal_values(folder / "tensorcse.onnx", workload),
        "s": ours.seconds,
        "time ratio": ours.seconds / min(peer.seconds for peer in timed),
        "MiB": ours.peak_mib,
        "memory ratio": ours.peak_mib / min(peer.peak_mib for peer in timed),
    }


def equal_values(path: Path, workload: OnnxWorkload) -> int:
    """Nodes that repeat an earlier value on sample inputs: a bound, since that is no proof."""
    model = onnx.load(path, load_external_data=False)
    names = [name for node in model.graph.node for name in node.output if name]
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    onnx.save(model, probe := path.with_name("probe.onnx"))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(probe, options)
    digests = {name: hashlib.sha256() for name in names}
    for size in ("small", "odd"):
        for name, value in zip(names, session.run(names, workload.feeds(size)), strict=True):
            digests[name].update(repr((value.dtype, value.shape)).encode() + value.tobytes())
    kept = (n for n in model.graph.node if n.op_type != "DequantizeLinear")
    keys = [tuple(digests[name].digest() for name in node.output if name) for node in kept]
    return len(keys) - len(set(keys))


def fused_kernels(path: Path, folder: Path) -> Counter[str]:
    """The operators that a default session has more of than the file."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.optimized_model_filepath = str(folder / "session.onnx")
    onnxruntime.InferenceSession(path, options)
    written = peers.operators(path)
    ran = peers.operators(folder / "session.onnx")
    return Counter({op: n for op, n in ran.items() if op not in written and op not in _UNFUSED})


def load_ratio(original: Path, optimized: Path) -> float:
    def seconds(path: Path) -> float:
        start = time.perf_counter()
        open_session(str(path), 2)
        return time.perf_counter() - start

    return statistics.median(seconds(optimized) / seconds(original) for _ in range(3))


def running(workload: OnnxWorkload, folder: Path) -> dict[str, object]:
    original, ours = workload.path(), folder / "tensorcse.onnx"
    paths = [str(original), str(ours)]
    rounds = {"small": 41, "odd": 1, "large": 7}
    rows = {size: compare(paths, workload.feeds(size), rounds=rounds[size]) for size in SIZES}
    lost = fused_kernels(original, folder) - fused_kernels(ours, folder)
    return {
        "model": workload.name,
        "worst error": max(pair[1]["relative_error"] for pair in rows.values()),
        "latency small": rows["small"][1]["latency_ratio"],
        "latency large": rows["large"][1]["latency_ratio"],
        "original MiB": rows["large"][0]["working_mib"],
        "our MiB": rows["large"][1]["working_mib"],
        "load time": load_ratio(original, ours),
        "fusions lost": ", ".join(f"{count} {op}" for op, count in lost.items()) or "none",
    }


def main() -> None:
    tools = ("onnxruntime", *peers.PEERS)
    print(", ".join(f"{tool} {importlib.metadata.version(tool)}" for tool in tools))
    groups: dict[str, list[dict]] = {}
    runs = []
    for workload in peers.workloads(sys.argv[1:]):
        with tempfile.TemporaryDirectory() as folder:
            groups.setdefault(workload.group, []).append(optimizing(workload, Path(folder)))
            runs.append(running(workload, Path(folder)))
        print(groups[workload.group][-1], runs[-1], file=sys.stderr)
    for group, rows in groups.items():
        ratios = (key for key in rows[0] if key.endswith("ratio"))
        means = {key: statistics.geometric_mean(row[key] for row in rows) for key in ratios}
        print(
            tabulate(
                [*rows, {"model": f"{group}, mean", **means}], "keys", "github", floatfmt=".3g"
            ),
            "\n",
        )
    print(tabulate(runs, "keys", "github", floatfmt=".4g"))
    print(f"\ntensorcse --help: {measure([TENSORCSE, '--help'], repeats=5).seconds:.2f} s")


if __name__ == "__main__":
    main()
