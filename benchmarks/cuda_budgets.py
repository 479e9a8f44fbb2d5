"""Budgets on a GPU, beside Inductor and checkpoints: python -m benchmarks.cuda_budgets [CASE ...]

A case is NAME, for all variants of that model, or NAME:VARIANT. A variant is "inductor",
"checkpoints", or one of our backends, which "@BUDGET" may follow. All compile at once, each in a
process of its own, and are then measured one by one. It needs transformers.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from tabulate import tabulate

from benchmarks.cuda import largest_error
from benchmarks.yardsticks.torch_compare import peak_mib, seconds
from models.gpu_models import GPU_MODELS
from models.training import checkpoint_layers

_ROUNDS = 15
_READY = "ready\n"


def measure(case: str, wait_for_turn: Callable[[], object]) -> dict:
    name, _, variant = case.partition(":")
    backend, _, budget = variant.partition("@")
    workload, reports, options = GPU_MODELS[name], [], {}
    torch.manual_seed(0)
    with torch.device("cuda"):
        model, inputs = workload.build(torch.bfloat16, 1)
    if backend == "checkpoints":
        # Some layers set a context variable, which Dynamo refuses within a checkpoint.
        torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
        checkpoint_layers(model, workload.layer)
        backend = "inductor"
    elif backend != "inductor":
        options = {"memory_budget": budget or workload.budget, "report": reports.append}
    function = workload.compiled(model, inputs, backend, **options)
    step, start = partial(workload.step, model, function, inputs), time.perf_counter()
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "tensorcse")
        row = {"case": case, "first_step_mib": peak_mib(step, "cuda")}
        row["compile_s"] = time.perf_counter() - start
        step()
        step()
    torch.cuda.empty_cache()
    wait_for_turn()
    row["peak_mib"] = peak_mib(step, "cuda")
    row["ms"] = 1e3 * statistics.median(seconds(step, "cuda") for _ in range(_ROUNDS))
    row["error"] = largest_error(step(), workload.step(model, model, inputs))
    faults = [str(each.message) for each in caught if str(each.message).startswith("tensorcse")]
    for memory in (report.memory for report in reports[-1:]):
        row |= {"predicted_mib": memory.optimized / 2**20}
        if memory.budget is not None:
            row["budget_mib"] = memory.budget / 2**20
            faults += ["it holds too much"] * (row["peak_mib"] > row["budget_mib"])
    return row | {"faults": "; ".join(faults)}


def measure_all(cases: Sequence[str]) -> Iterator[dict]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-m", "benchmarks.cuda_budgets", "--one"]
    processes = [subprocess.Popen([*command, case], **pipes) for case in cases]
    for process in processes:
        any(line == _READY for line in process.stdout)
    for case, process in zip(cases, processes, strict=True):
        output, _ = process.communicate("\n")
        crashed = {"case": case, "faults": f"status {process.returncode}"}
        yield crashed if process.returncode else json.loads(output.splitlines()[-1])


def variants(word: str) -> list[str]:
    if ":" in word:
        return [word]
    peers = ["inductor", "checkpoints"] if GPU_MODELS[word].layer else ["inductor"]
    return [f"{word}:{variant}" for variant in (*peers, "tensorcse")]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(GPU_MODELS))
    parser.add_argument("--one", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        print(json.dumps(measure(args.one, partial(input, _READY))))
        return 0
    print(torch.cuda.get_device_name(), torch.__version__, flush=True)
    rows = list(measure_all([case for word in args.cases for case in variants(word)]))
    times = {row["case"]: row["ms"] for row in rows if "ms" in row}
    for row in rows:
        if (peer := row["case"].partition(":")[0] + ":inductor") in times and "ms" in row:
            row["time_ratio"] = row["ms"] / times[peer]
    print(tabulate(rows, "keys", "github", floatfmt=".4g"))
    return any(row["faults"] for row in rows)


if __name__ == "__main__":
    raise SystemExit(main())
