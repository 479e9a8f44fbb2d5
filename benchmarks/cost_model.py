"""The cost model on families that it was not trained on, beside a roofline fitted to the same data.

python -m benchmarks.cost_model [onnxruntime | eager | inductor] [--ablation] [--measured]

Run `tensorcse calibrate` first. The ablation needs the measurements that
`python -m models.rebuild` leaves. `--measured` scores the last run's times again.
"""

import argparse
import json
import random
import statistics
from collections.abc import Iterator
from functools import partial
from itertools import combinations

import numpy as np
from tabulate import tabulate

from models import rebuild
from models.onnx_models import ONNX_MODELS
from tensorcse.cost import features, profiles
from tensorcse.cost.fitting import Timed, Trial
from tensorcse.driver.calibration import errors_of, onnx_timing
from tensorcse.driver.calibration.random_plans import some_plan
from tensorcse.driver.onnx.program import problem_of
from tensorcse.onnx_files import reading
from tensorcse.plan.state import State
from tensorcse.support.timing import interleaved, typical

UNSEEN = ["t5", "deberta", "unet", "vit", "dinov2", "wav2vec2", "bart", "convnext"]
UNSEEN_IN_TORCH = ["gpt2", "vit"]
_PLANS, _ROUNDS = 7, 6


def halves(runs: list, times: list[list[float]]) -> list[Trial]:
    """From all rounds, and from each half of them: the halves differ by noise alone."""
    parts = (times, [own[::2] for own in times], [own[1::2] for own in times])
    return [Trial([Timed(*pair) for pair in zip(runs, typical(p), strict=True)]) for p in parts]


def measure_onnx() -> Iterator[tuple[str, list[Trial]]]:
    for name in UNSEEN:
        workload, rng = ONNX_MODELS[name], random.Random(name)
        for size in ("odd", "large"):
            feeds = workload.feeds(size)
            problem = problem_of(reading.read(workload.path()), feeds)
            plans = (some_plan(problem, rng) for _ in range(_PLANS if size == "large" else 0))
            states = list({s.moves: s for s in (State.initial(problem), *plans)}.values())
            times = onnx_timing.times(problem, states, feeds, rebuild.THREADS, _ROUNDS)
            yield f"{name} {size}", halves([problem.timing.runs(s) for s in states], times)


def measure_torch(runtime: str) -> Iterator[tuple[str, list[Trial]]]:
    import torch

    from models.torch_models import TORCH_MODELS
    from tensorcse.driver.calibration.torch_timing import Compiled, random_plans

    for name in UNSEEN_IN_TORCH:
        workload, rng = TORCH_MODELS[name], random.Random(name)
        for size in ("odd", "large"):
            torch.compiler.reset()
            variants = [Compiled(module := workload.build(), runtime)]
            if size == "large" and runtime == "eager":
                variants += [
                    *random_plans(module, runtime, rng),
                    *random_plans(module, runtime, rng),
                ]
            times = interleaved([partial(v, *workload.inputs(size)) for v in variants], _ROUNDS)
            yield f"{name} {size}", halves([variant.runs() for variant in variants], times)


def tau(first, second) -> float:
    pairs = combinations(zip(first, second, strict=True), 2)
    return statistics.mean(float(np.sign((a - c) * (b - d))) for (a, b), (c, d) in pairs)


def ranking(predicted, trial: Trial) -> tuple[float, float]:
    """Kendall's tau, and the mean error of each plan's time relative to the others'."""
    measured = [plan.seconds for plan in trial.plans]
    errors = np.log(np.divide(predicted, measured))
    return tau(predicted, measured), float(np.abs(errors - np.median(errors)).mean())


def score(model, trial: Trial) -> dict[str, float]:
    errors = errors_of(model, [trial])
    row = {"error": errors[0]}
    if len(trial.plans) > 2:
        predicted = [(1 + e) * plan.seconds for e, plan in zip(errors, trial.plans, strict=True)]
        row["tau"], row["plan error"] = ranking(predicted, trial)
    return row


def summary(rows: list[dict]) -> dict[str, object]:
    errors = [abs(row["error"]) for row in rows]
    ranked = [row for row in rows if "tau" in row]
    return {
        "within 10%": f"{sum(error <= 0.1 for error in errors)} of {len(errors)}",
        "mean error": statistics.mean(errors),
        **{
            key: statistics.mean(row[key] for row in ranked)
            for key in ("tau", "plan error")
            if ranked
        },
    }


def noise(first: Trial, second: Trial) -> dict[str, float]:
    row = {"error": first.plans[0].seconds / second.plans[0].seconds - 1}
    if len(first.plans) > 2:
        row["tau"], row["plan error"] = ranking([plan.seconds for plan in first.plans], second)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runtime", nargs="?", default="onnxruntime", choices=rebuild.PROBE_SECONDS)
    parser.add_argument("--ablation", action="store_true")
    parser.add_argument("--measured", action="store_true")
    args = parser.parse_args()
    path = rebuild.measurements(f"unseen-{args.runtime}")
    if not args.measured:
        found = measure_onnx() if args.runtime == "onnxruntime" else measure_torch(args.runtime)
        path.write_text(json.dumps(dict(found)))
    cases = {name: rebuild.trials_from(data) for name, data in json.loads(path.read_text()).items()}
    model = profiles.cost_model(args.runtime, "cpu")
    models = {"shipped": profiles.default(args.runtime, "cpu"), model.source: model}
    models["roofline"] = model.roofline
    if args.ablation:
        models |= {f"without {g}": rebuild.fit(args.runtime, without=(g,)) for g in features.GROUPS}
    scores = {key: [score(m, whole) for whole, *_ in cases.values()] for key, m in models.items()}
    scores["noise"] = [noise(*parts) for _, *parts in cases.values()]
    rows = [
        {"model": name, "ms": 1e3 * trials[0].plans[0].seconds}
        | {f"{key} {k}": v for key in (model.source, "noise") for k, v in scores[key][i].items()}
        for i, (name, trials) in enumerate(cases.items())
    ]
    print(tabulate(rows, "keys", "github", floatfmt=".3f"), "\n")
    rows = [{"cost model": key, **summary(each)} for key, each in scores.items()]
    print(tabulate(rows, "keys", "github", floatfmt=".3f"))


if __name__ == "__main__":
    main()
