"""A budget over a hundred random shapes: python -m benchmarks.torch_shapes [--backend NAME]

The budget is half of what the baseline needs for the largest of them. Exits with 1 if a call is
over it, or if there are more than four compilations.
"""

import argparse
import random
import time
from functools import partial

import torch
from tabulate import tabulate

from benchmarks.yardsticks.torch_compare import peak_mib
from models.language_model import LanguageModel

MOST_COMPILATIONS = 4
TRAFFIC = {
    "lengths": lambda rng: (8, rng.randint(16, 256)),
    "batches": lambda rng: (rng.randint(1, 8), 256),
    "both": lambda rng: (rng.randint(1, 8), rng.randint(16, 256)),
}


def step(function, x) -> None:
    if (loss := function(x)).requires_grad:
        loss.backward()
        function.zero_grad()


def measure(backend: str, traffic: str, seed: int) -> dict:
    torch.compiler.reset()
    rng, model, reports = random.Random(seed), LanguageModel(1), []
    batches = [torch.randint(2000, TRAFFIC[traffic](rng)) for _ in range(100)]
    baseline = torch.compile(LanguageModel(1), dynamic=True) if backend == "tensorcse" else model
    largest = partial(step, baseline, max(batches, key=torch.numel))
    largest()
    budget = peak_mib(largest) / 2
    options = {"memory_budget": f"{budget:.3f}MiB", "report": reports.append}
    torch.compiler.reset()  # or Dynamo would know which sizes are dynamic
    planned = torch.compile(model, backend=backend, options=options)
    worst = max(peak_mib(partial(step, planned, x)) for x in batches)
    row = {"budget_mib": budget, "worst_mib": worst, "compilations": len(reports)}
    for _ in range(2):  # the baseline compiles in the first round
        seconds = [0.0, 0.0]
        for x in batches:
            for index, function in enumerate((baseline, planned)):
                start = time.perf_counter()
                step(function, x)
                seconds[index] += time.perf_counter() - start
    return {"traffic": traffic, "seed": seed, **row, "latency_ratio": seconds[1] / seconds[0]}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="tensorcse_eager")
    parser.add_argument("--traffic", choices=TRAFFIC, nargs="*", default=list(TRAFFIC))
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    rows = []
    for training in (False, True):
        with torch.set_grad_enabled(training):
            rows += (
                {"training": training, **measure(args.backend, traffic, seed)}
                for traffic in args.traffic
                for seed in range(args.seeds)
            )
    print(tabulate(rows, "keys", "github", floatfmt=".2f"))
    return any(
        row["worst_mib"] > row["budget_mib"] or row["compilations"] > MOST_COMPILATIONS
        for row in rows
    )


if __name__ == "__main__":
    raise SystemExit(main())
