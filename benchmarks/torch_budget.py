"""Memory budgets on both backends, beside Inductor and eager mode.

python -m benchmarks.torch_budget [WORKLOAD ...] [--backend NAME] [--rounds 5] [--json]

Each budget is a share of the baseline's measured peak. Exits with 1 if one is missed.
"""

import argparse
import json
from functools import partial
from typing import Any

import torch
from tabulate import tabulate

from benchmarks.yardsticks.torch_compare import compare, peak_mib
from models.torch_models import TORCH_MODELS
from tensorcse.report import Report

WORKLOADS = ["bert", "llama", "resnet50"]
SHARES = {"tensorcse": 0.5, "tensorcse_eager": 0.35}
TOLERANCE = 1e-5


def measure(name: str, backend: str, rounds: int) -> dict[str, Any]:
    torch.compiler.reset()
    workload = TORCH_MODELS[name]
    model, inputs = workload.build(), workload.inputs("large")
    baseline = torch.compile(workload.build(), dynamic=False) if backend == "tensorcse" else model
    want = baseline(*inputs)
    budget = SHARES[backend] * peak_mib(partial(baseline, *inputs))
    reports: list[Report] = []
    options = {"memory_budget": f"{budget:.3f}MiB", "report": reports.append}
    planned = torch.compile(model, backend=backend, dynamic=False, options=options)
    steps = {"baseline": partial(baseline, *inputs), "planned": partial(planned, *inputs)}
    rows = compare(steps, rounds=rounds)
    memory = reports[0].memory
    assert memory is not None
    return {
        "workload": name,
        "backend": backend,
        "baseline_mib": rows["baseline"]["peak_mib"],
        "budget_mib": round(budget, 1),
        "measured_mib": rows["planned"]["peak_mib"],
        "predicted_mib": round(memory.optimized / 2**20, 1),
        "latency_ratio": rows["planned"]["latency_ratio"],
        "error": float((planned(*inputs) - want).abs().max() / want.abs().max()),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description="Memory budgets on both backends.")
    parser.add_argument("workloads", nargs="*", help=f"default: {' '.join(WORKLOADS)}")
    parser.add_argument("--backend", choices=SHARES, help="default: both")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if unknown := set(args.workloads) - TORCH_MODELS.keys():
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    with torch.no_grad():
        rows = [
            measure(name, backend, args.rounds)
            for backend in ([args.backend] if args.backend else SHARES)
            for name in args.workloads or WORKLOADS
        ]
    print(json.dumps(rows, indent=2) if args.json else tabulate(rows, headers="keys"))
    met = (row["measured_mib"] <= row["budget_mib"] and row["error"] <= TOLERANCE for row in rows)
    return 0 if all(met) else 1


if __name__ == "__main__":
    raise SystemExit(main())
