"""Budgets on a simulated H100, in bfloat16: python -m benchmarks.simulated_gpu [WORKLOAD ...]

No figure is measured on a device: see yardsticks/fakecuda.py. The default workloads are those
of models/gpu_models.py, and need transformers. Those of models/gpu_workloads.py can be named too.
"""

from benchmarks.yardsticks import fakecuda

# isort: split
import argparse
import json
import warnings
from functools import partial

import torch
from tabulate import tabulate

from models import gpu_workloads
from models.gpu_models import GPU_MODELS
from models.gpu_workloads import Workload

_SCALE = 16
_SLACK = 1.05  # of what a step holds, over its prediction
WORKLOADS = GPU_MODELS | gpu_workloads.WORKLOADS


def held_mib(workload: Workload, backend: str, **options: object) -> float:
    torch.compiler.reset()
    fakecuda.FAULTS.clear()
    fakecuda.TIMED_BYTES.clear()
    with torch.device("meta"):
        model, inputs = workload.build(torch.bfloat16, _SCALE)
    fakecuda.move_to_gpu(model)
    inputs = tuple(map(fakecuda.on_gpu, inputs))
    function = workload.compiled(model, inputs, backend, **options)
    with fakecuda.attention("cudnn"):
        return fakecuda.peak_mib(partial(workload.step, model, function, inputs))


def simulate(name: str, backend: str) -> dict:
    workload, reports = WORKLOADS[name], []
    held = held_mib(workload, backend, memory_budget=workload.budget, report=reports.append)
    memory, faults = reports[-1].memory, list(dict.fromkeys(fakecuda.FAULTS))
    budget, predicted = memory.budget / 2**20, memory.optimized / 2**20
    if held > min(budget, _SLACK * predicted):
        faults.append("it holds too much")
    if max(fakecuda.TIMED_BYTES, default=0) > memory.budget:
        faults.append("compiling needs more than the budget")
    return {
        "budget_mib": budget,
        "predicted_mib": predicted,
        "simulated_mib": held,
        "faults": "; ".join(faults),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help="each as NAME or NAME:BACKEND")
    parser.add_argument("--json", action="store_true", help="a line for each, without Inductor")
    args = parser.parse_args()
    warnings.filterwarnings("error", "tensorcse: this graph was compiled without")
    rows = []
    for word in args.workloads or GPU_MODELS:
        name, _, backend = word.partition(":")
        if name not in WORKLOADS:
            parser.error(f"no workload is named {name!r}; there are {', '.join(WORKLOADS)}")
        rows.append(row := {"workload": word})
        if not args.json:
            row["inductor_simulated_mib"] = held_mib(WORKLOADS[name], "inductor")
        row |= simulate(name, backend or "tensorcse")
        if args.json:
            print(json.dumps(row), flush=True)
    if not args.json:
        print(tabulate(rows, "keys", "github", floatfmt=".0f"))
    return any(row["faults"] for row in rows)


if __name__ == "__main__":
    raise SystemExit(main())
