"""All policies at equal budgets, on families that none was trained on.

python -m benchmarks.policies [MODEL ...] [--predicted]   predicted and measured latency
python -m benchmarks.policies --small                     beside the exact optimum
"""

import argparse
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

from tabulate import tabulate

from benchmarks.cost_model import UNSEEN
from models.onnx_models import ONNX_MODELS
from tensorcse.driver.calibration import onnx_blocks
from tensorcse.driver.onnx.optimizing import explain_onnx
from tensorcse.driver.onnx.options import Options
from tensorcse.driver.onnx.program import OnnxProgram, problem_of
from tensorcse.errors import InputError
from tensorcse.importers.onnx import import_onnx
from tensorcse.learn.rollouts import best_task
from tensorcse.onnx_files import reading, writing
from tensorcse.plan.planner import Planner
from tensorcse.plan.policies import DEFAULT, NAMES, find_policy
from tensorcse.plan.policies.beam import Beam
from tensorcse.support.timing import interleaved, typical
from tensorcse.targets.onnxruntime.problem import sample_of
from tensorcse.targets.onnxruntime.running.session import Session

SHARES = (0.5, 0.25)
_NOISE, _ROUNDS, _SMALL_GRAPHS = 0.01, 5, 24


def policies() -> dict:
    """The learned ones also stand alone, without the heuristic's plans to fall back on."""
    found = {name: find_policy(name) for name in NAMES if name != "exact"}
    found["wide beam"] = Beam(width=16, per_place=4)
    for name in ("learned", "beam"):
        found[f"{name} alone"] = alone = find_policy(name)
        alone.guarded = False
    return found


def plan(workload, policy, budget: float):
    """The outcome, its problem, and the seconds that planning took."""
    feeds = workload.feeds("large")
    shapes = {name: array.shape for name, array in feeds.items()}
    module = import_onnx(reading.read(workload.path()))
    program = OnnxProgram(module, policy.merging(sample_of(module, shapes)))
    start = time.perf_counter()
    problem = program.problem(shapes, feeds)
    outcome = Planner(problem, policy).within(budget)
    return outcome, problem, time.perf_counter() - start


def compare(name: str, share: float, measured: bool) -> dict[str, dict]:
    workload = ONNX_MODELS[name]
    feeds = workload.feeds("large")
    budget = share * original_need(workload)
    rows, files = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        for key, policy in policies().items():
            outcome, problem, seconds = plan(workload, policy, budget)
            rows[key] = {"met": outcome.predicted <= budget, "planning": seconds}
            rows[key] |= {
                "predicted": outcome.seconds,
                "plan": (outcome.state.moves, len(outcome.state.slots)),
            }
            if measured and rows[key]["met"] and rows[key]["plan"] not in files:
                files[rows[key]["plan"]] = path = Path(folder, f"{len(files)}.onnx")
                writing.write(problem.export(outcome.state), path)
        sessions = [Session(path, threads=2) for path in files.values()]
        calls = [lambda session=session: session.run(feeds) for session in sessions]
        times = dict(zip(files, typical(interleaved(calls, _ROUNDS)) if calls else [], strict=True))
    return {key: row | {"measured": times.get(row["plan"])} for key, row in rows.items()}


def original_need(workload) -> int:
    options = Options(inputs=workload.feeds("large"), predict_only=True)
    return explain_onnx(workload.path(), options).original.working_memory_bytes


def summary(cases: list[dict[str, dict]], key: str, kinds: list[str]) -> dict[str, object]:
    """Latency is relative to the heuristic's, over the budgets that both meet."""
    both = [case for case in cases if case[key]["met"] and case["heuristic"]["met"]]
    row = {"policy": key, "budgets met": f"{sum(c[key]['met'] for c in cases)} of {len(cases)}"}
    for kind in kinds:
        ratios = [case[key][kind] / case["heuristic"][kind] for case in both]
        best = [min(r[kind] for r in c.values() if r["met"]) / c["heuristic"][kind] for c in both]
        gaps = [
            (1 - own, 1 - low) for own, low in zip(ratios, best, strict=True) if low < 1 - _NOISE
        ]
        row[kind] = statistics.geometric_mean(ratios)
        row[f"{kind} gap closed"] = sum(a for a, _ in gaps) / (sum(b for _, b in gaps) or 1)
    return row | {"planning s": statistics.mean(case[key]["planning"] for case in cases)}


def small_graphs() -> None:
    excess: dict[str, list[float]] = {name: [] for name in ("heuristic", "learned", "beam", "mcts")}
    for index in range(_SMALL_GRAPHS):
        rng = random.Random(f"small {index}")
        model, feeds = onnx_blocks.layers(rng, seconds=0.1, count=1)
        problem = problem_of(reading.from_proto(model), feeds)
        task = best_task(problem, rng.choice([0.6, 0.4, 0.25]))
        try:
            best = find_policy("exact").finish(task.first()).cost
        except InputError:
            continue
        for name, own in excess.items():
            own.append((1 + find_policy(name).finish(task.first()).cost) / (1 + best) - 1)
    rows = [
        {"policy": name, "graphs": len(own), "within 1%": sum(e <= 0.01 for e in own)}
        | {"mean excess": statistics.mean(own), "worst": max(own)}
        for name, own in excess.items()
    ]
    print(tabulate(rows, "keys", "github", floatfmt=".4f"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=UNSEEN)
    parser.add_argument("--predicted", action="store_true", help="measure nothing")
    parser.add_argument("--small", action="store_true")
    args = parser.parse_args()
    if args.small:
        return small_graphs()
    cases, kinds = [], ["predicted"] + ["measured"] * (not args.predicted)
    for name in args.models:
        for share in SHARES:
            cases.append(case := compare(name, share, not args.predicted))
            shown = {
                k: [round(1e3 * r[kind]) for kind in kinds] for k, r in case.items() if r["met"]
            }
            print(name, share, shown, file=sys.stderr, flush=True)
    print(
        tabulate([summary(cases, key, kinds) for key in cases[0]], "keys", "github", floatfmt=".3f")
    )
    print(f"\nThe default is {DEFAULT}.")
    return None


if __name__ == "__main__":
    main()
