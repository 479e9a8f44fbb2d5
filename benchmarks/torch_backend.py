"""The `tensorcse` backend beside plain Inductor.

python -m benchmarks.torch_backend [WORKLOAD ...] [--size large] [--rounds 15] [--json]

Each workload's outputs are first compared with eager mode at its three sizes.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch
from tabulate import tabulate

from benchmarks.yardsticks.torch_compare import compare
from models.repeated_work import REPEATED_WORK
from models.sizes import SIZES
from models.torch_models import TORCH_MODELS
from models.torch_workload import TorchWorkload

WORKLOADS = REPEATED_WORK | TORCH_MODELS
TOLERANCE = 1e-4


def largest_error(workload: TorchWorkload) -> float:
    """Relative to the largest output. The second size makes the graph dynamic."""
    torch.compiler.reset()
    model = workload.build()
    compiled = torch.compile(model, backend="tensorcse")
    errors = []
    for inputs in map(workload.inputs, SIZES):
        got, want = compiled(*inputs), model(*inputs)
        pairs = zip(got, want, strict=True) if isinstance(want, tuple) else [(got, want)]
        errors += [(a - b).abs().max() / b.abs().max() for a, b in pairs]
    return float(torch.stack(errors).max())


def run_times(workload: TorchWorkload, size: str, rounds: int) -> dict[str, dict[str, Any]]:
    torch.compiler.reset()
    models = {
        "inductor": (workload.build(), "inductor"),
        "tensorcse": (workload.build(), "tensorcse"),
    }
    if workload.shared_module is not None:
        models["shared by hand"] = workload.build_shared(), "inductor"
    inputs = workload.inputs(size)
    steps = {
        name: partial(torch.compile(model, backend=backend, dynamic=False), *inputs)
        for name, (model, backend) in models.items()
    }
    return compare(steps, rounds=rounds)


def cold_compile_seconds(name: str, backend: str, size: str) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
        return fresh_process.submit(_first_call_seconds, name, backend, size).result()


def _first_call_seconds(name: str, backend: str, size: str) -> float:
    with tempfile.TemporaryDirectory() as cache, torch.no_grad():
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        model, inputs = WORKLOADS[name].build(), WORKLOADS[name].inputs(size)
        # A process's first compilation also probes the C++ compiler, which would hide our share.
        torch.compile(torch.sin)(torch.ones(8))
        start = time.perf_counter()
        torch.compile(model, backend=backend)(*inputs)
        return time.perf_counter() - start


def measure(name: str, size: str, rounds: int) -> list[dict[str, Any]]:
    with torch.no_grad():
        error = largest_error(WORKLOADS[name])
        rows = run_times(WORKLOADS[name], size, rounds)
    rows["tensorcse"]["error"] = error
    if name in TORCH_MODELS:
        seconds = {backend: cold_compile_seconds(name, backend, size) for backend in rows}
        for backend, row in rows.items():
            row["compile_s"] = round(seconds[backend], 1)
            row["compile_ratio"] = round(seconds[backend] / seconds["inductor"], 3)
    return [{"workload": name, "variant": variant, **row} for variant, row in rows.items()]


def main() -> int:
    parser = argparse.ArgumentParser(description="The tensorcse backend beside plain Inductor.")
    parser.add_argument("workloads", nargs="*", help=f"default: {' '.join(WORKLOADS)}")
    parser.add_argument("--size", choices=SIZES, default="large")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if unknown := set(args.workloads) - WORKLOADS.keys():
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    names = args.workloads or WORKLOADS
    rows = [row for name in names for row in measure(name, args.size, args.rounds)]
    print(json.dumps(rows, indent=2) if args.json else tabulate(rows, headers="keys"))
    return 0 if all(row.get("error", 0) <= TOLERANCE for row in rows) else 1


if __name__ == "__main__":
    raise SystemExit(main())
