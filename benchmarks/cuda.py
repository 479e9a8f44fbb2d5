"""Everything that needs a GPU, with no download: python -m benchmarks.cuda [WORKLOAD:BACKEND]

First it compares each workload of models/gpu_workloads.py with eager mode, the most telling
first, and prints each as it ends. Then it runs the CUDA tests, calibrates into build/profiles,
and times budgets. Given a workload, it only checks that one.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import time
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from tabulate import tabulate

from benchmarks.yardsticks.torch_compare import compare, peak_mib
from models.gpu_workloads import CASES, WORKLOADS

_CHECKING_SECONDS = 8 * 60
_CORES_EACH = 3
_SCALES = {"cuda": 16, "cpu": 1}


def check(case: str, device: str, dtype: torch.dtype = torch.bfloat16) -> dict:
    """The largest error against eager mode, and the memory of the first and of a later step."""
    name, _, backend = case.partition(":")
    workload, reports = WORKLOADS[name], []
    torch.manual_seed(0)
    with torch.device(device):
        model, inputs = workload.build(dtype, _SCALES[device])
    want = workload.step(model, model, inputs)
    options = {"memory_budget": workload.budget, "report": reports.append}
    step = partial(
        workload.step, model, workload.compiled(model, inputs, backend, **options), inputs
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "tensorcse")
        first = peak_mib(step, device) if device == "cuda" else None  # it includes compiling
        got, peak = step(), peak_mib(step, device)
    faults = [str(each.message) for each in caught if str(each.message).startswith("tensorcse")]
    error = largest_error(got, want)
    if not error <= workload.tolerance:
        faults.append("its values differ from eager mode's")
    row = {"case": case, "error": error, "first_step_mib": first, "peak_mib": peak}
    for memory in (report.memory for report in reports[-1:]):
        row |= {"predicted_mib": memory.optimized / 2**20, "budget_mib": memory.budget / 2**20}
        if peak > row["budget_mib"]:
            faults.append("it holds too much")
    return row | {"faults": "; ".join(faults)}


def largest_error(got: Sequence[torch.Tensor], want: Sequence[torch.Tensor]) -> float:
    """As a share of each tensor's largest value. A gradient that should be zero is only noise."""
    scales = torch.stack([each.abs().max().float() for each in want])
    if len(want) > 1:
        scales[1:].clamp_(min=scales[1:].max() / 20)
    errors = [(a.float() - b.float()).abs().max() for a, b in zip(got, want, strict=True)]
    return float((torch.stack(errors) / scales).max())


def check_apart(case: str, device: str, deadline: float) -> dict:
    """In a process of its own, since one misaligned load ends all use of the device."""
    command = [sys.executable, "-m", "benchmarks.cuda", case, f"--device={device}"]
    try:
        left = max(deadline - time.monotonic(), 0)
        done = subprocess.run(command, capture_output=True, text=True, timeout=left)
    except subprocess.TimeoutExpired:
        row = {"case": case, "faults": "no time was left for it"}
    else:
        crashed = {"case": case, "faults": f"status {done.returncode}: {done.stderr[-600:]}"}
        row = crashed if done.returncode else json.loads(done.stdout.splitlines()[-1])
    print(json.dumps(row), flush=True)
    return row


def check_all(cases: Sequence[str], device: str, seconds: float = _CHECKING_SECONDS) -> list[dict]:
    """Side by side: most of the time goes to compiling, and each process has its own counters."""
    each = partial(check_apart, device=device, deadline=time.monotonic() + seconds)
    with ThreadPoolExecutor(min(8, max(1, (os.cpu_count() or 1) // _CORES_EACH))) as pool:
        return list(pool.map(each, cases))


def timed(name: str, device: str, rounds: int = 15) -> list[dict]:
    """Beside Inductor."""
    workload, steps = WORKLOADS[name], {}
    torch.compiler.reset()
    with torch.device(device):
        model, inputs = workload.build(torch.bfloat16, _SCALES[device])
    for backend, options in (("inductor", {}), ("tensorcse", {"memory_budget": workload.budget})):
        function = workload.compiled(model, inputs, backend, **options)
        steps[backend] = partial(workload.step, model, function, inputs)
    rows = compare(steps, device, rounds)
    return [{"workload": name, "backend": backend, **row} for backend, row in rows.items()]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", nargs="?", choices=CASES, metavar="WORKLOAD:BACKEND")
    parser.add_argument("--device", choices=_SCALES, default="cuda", help="of that one workload")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        print("There is no CUDA device; nothing was measured.")
        return 1
    if args.case:
        print(json.dumps(check(args.case, args.device)))
        return 0
    print(torch.cuda.get_device_name(), torch.__version__, flush=True)
    os.environ["TENSORCSE_PROFILES"] = "build/profiles"
    rows = check_all(CASES, "cuda")
    print(tabulate(rows, "keys", "github", floatfmt=".3g"), flush=True)
    python = [sys.executable, "-m"]
    commands = [[*python, "tensorcse", "calibrate", "--device=cuda", "--time-limit=90"]]
    if importlib.util.find_spec("pytest"):
        commands.insert(0, [*python, "pytest", "-q", "tests/end_to_end/torch/test_cuda.py"])
    failed = [subprocess.call(command) for command in commands]
    times = [row for name in ("language_model", "flash") for row in timed(name, "cuda")]
    print(tabulate(times, "keys", "github"))
    return any(failed) or any(row["faults"] for row in rows)


if __name__ == "__main__":
    raise SystemExit(main())
