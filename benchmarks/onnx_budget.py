"""Memory budgets in ONNX Runtime, measured with the yardstick.

python -m benchmarks.onnx_budget 25% [MODEL | GROUP ...]   beside the best peer, at three shapes
python -m benchmarks.onnx_budget min [MODEL | GROUP ...]
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from tabulate import tabulate

from benchmarks import peers
from benchmarks.processes import TENSORCSE
from benchmarks.yardsticks.onnx_compare import compare
from models.onnx_models import OnnxWorkload

_PEERS = ("onnxslim", "onnxsim")


def optimize(*arguments: object) -> dict:
    command = [TENSORCSE, "optimize", *map(str, arguments), "--json"]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    if run.returncode:
        raise RuntimeError(run.stderr.strip())
    return json.loads(run.stdout)["memory"]


def score(workload: OnnxWorkload, budget: str, folder: Path) -> dict[str, object]:
    original, ours, plan = workload.path(), folder / "ours.onnx", folder / "plan.json"
    np.savez(inputs := folder / "inputs.npz", **workload.feeds("large"))
    start = time.perf_counter()
    optimize(original, ours, "--memory-budget", budget, "--inputs", inputs, "--save-plan", plan)
    seconds = time.perf_counter() - start
    predicted = optimize(original, ours, "--plan", plan)["optimized"] / 2**20  # nothing is measured
    paths = [str(original), str(ours)]
    before, after = compare(paths, workload.feeds("large"), rounds=3 if budget == "min" else 11)
    row = {
        "model": workload.name,
        "original MiB": before["working_mib"],
        "our MiB": after["working_mib"],
        "memory ratio": after["memory_ratio"],
        "latency ratio": after["latency_ratio"],
        "predicted / measured": predicted / after["working_mib"],
        "error": after["relative_error"],
        "command s": seconds,
    }
    if budget == "min":
        return row
    for size in ("small", "odd"):
        _, other = compare(paths, workload.feeds(size), rounds=15)
        row[f"{size} memory"], row[f"{size} latency"] = (
            other["memory_ratio"],
            other["latency_ratio"],
        )
        row["error"] = max(row["error"], other["relative_error"])
    rivals = [folder / f"{tool}.onnx" for tool in _PEERS]
    for tool, target in zip(_PEERS, rivals, strict=True):
        subprocess.run(peers.command(tool, original, target), capture_output=True, check=True)
    _, *theirs = compare([str(original), *map(str, rivals)], workload.feeds("large"), rounds=1)
    row["best peer MiB"] = min(peer["working_mib"] for peer in theirs)
    row["peer ratio"] = after["working_mib"] / row["best peer MiB"]
    return row


def main() -> None:
    budget, *names = sys.argv[1:]
    rows = []
    for workload in peers.workloads(names):
        with tempfile.TemporaryDirectory() as folder:
            try:
                rows.append(score(workload, budget, Path(folder)))
            except RuntimeError as error:
                print(f"{workload.name}: {error}")
        print(workload.name, "done", file=sys.stderr)
    ratios = (key for row in rows[:1] for key in row if key.endswith("ratio"))
    means = {key: statistics.geometric_mean(row[key] for row in rows) for key in ratios}
    print(tabulate([*rows, {"model": "mean", **means}], "keys", "github", floatfmt=".4g"))


if __name__ == "__main__":
    main()
