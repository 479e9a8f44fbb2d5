"""Peak memory and time of a training step, beside Inductor's budgets and per-layer checkpoints.

python -m benchmarks.torch_training [WORKLOAD ...] [--plot FILE.png]

Our budgets are the peaks that the peers reach, 35% of Inductor's default, and the least.
"""

import argparse
import json
import sys
from functools import partial
from pathlib import Path

import torch
from tabulate import tabulate
from torch._functorch import config

from benchmarks.yardsticks.torch_compare import compare, peak_mib
from models.training import TRAINING

PEER_BUDGETS = (1.0, 0.5, 0.2, 0.0)
_DISTINCT = 0.85  # a peer's peak gets a budget of its own if it is below this share of the last


def step(model, batch) -> None:
    model(*batch).backward()
    model.zero_grad()


def gradients(model, batch) -> torch.Tensor:
    torch.manual_seed(0)
    model(*batch).backward()
    found = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
    model.zero_grad()
    return found


def compiled(workload, batch, checkpointed=False, budget=1.0, **options):
    """Through a function of its own, or Dynamo would reuse another variant's code."""
    model = workload.build(checkpointed=checkpointed)
    forward = type(model).forward
    own = type(forward)(forward.__code__.replace(), forward.__globals__)
    model.forward = torch.compile(partial(own, model), dynamic=False, fullgraph=True, **options)
    with config.patch(activation_memory_budget=budget):
        step(model, batch)
    return model


def measure(name: str, rounds: int) -> list[dict]:
    workload = TRAINING[name]
    batch, models, reports = workload.batch(), {}, {}

    def add(label: str, **options) -> None:
        models[label] = compiled(workload, batch, **options)
        print(name, label, f"{peak_mib(partial(step, models[label], batch)):.1f}", file=sys.stderr)

    for budget in PEER_BUDGETS:
        add(f"Inductor {budget}", budget=budget)
    add("checkpoints", checkpointed=True)
    default, *peaks = (peak_mib(partial(step, model, batch)) for model in models.values())
    budgets = [min(peaks)]
    for peak in sorted(peaks):
        budgets += [peak] * (budgets[-1] < _DISTINCT * peak < _DISTINCT * default)
    budgets = [f"{int(peak)}MiB" for peak in reversed(budgets)]
    add("tensorcse", backend="tensorcse")
    for budget in [*budgets, *["35%"] * (name == "llama"), "min"]:
        options = {
            "memory_budget": budget,
            "report": partial(reports.__setitem__, f"tensorcse {budget}"),
        }
        add(f"tensorcse {budget}", backend="tensorcse", options=options)
    want = gradients(models["Inductor 1.0"], batch)
    rows = compare({k: partial(step, model, batch) for k, model in models.items()}, rounds=rounds)
    for label, row in rows.items():
        row["error"] = float((gradients(models[label], batch) - want).norm() / want.norm())
        row["predicted_mib"] = reports[label].memory.optimized / 2**20 if label in reports else None
    return [{"workload": name, "variant": label, **row} for label, row in rows.items()]


def plot(rows: list[dict], path: Path) -> None:
    from matplotlib.figure import Figure

    names = list(dict.fromkeys(row["workload"] for row in rows))
    figure = Figure((3.1 * len(names), 3), layout="constrained")
    for name, axes in zip(names, figure.subplots(1, len(names), squeeze=False)[0], strict=True):
        for kind, style in (("Inductor", "s"), ("checkpoints", "^"), ("tensorcse", "o-")):
            own = [r for r in rows if r["workload"] == name and r["variant"].startswith(kind)]
            axes.plot(
                [r["peak_mib"] for r in own], [r["latency_ratio"] for r in own], style, label=kind
            )
        axes.set(title=name, xlabel="peak, MiB", xlim=(0, None))
    figure.axes[0].set_ylabel("step time over Inductor's default")
    figure.axes[0].legend()
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(TRAINING))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    # Some layers set a context variable, which Dynamo refuses within a checkpoint.
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    torch._dynamo.config.recompile_limit = 64
    rows = []
    for name in args.workloads:
        torch.compiler.reset()
        rows += (own := measure(name, args.rounds))
        print(tabulate(own, "keys", "github", floatfmt=".3g"), "\n", flush=True)
        print(json.dumps(own), file=sys.stderr)
    if args.plot:
        plot(rows, args.plot)


if __name__ == "__main__":
    main()
