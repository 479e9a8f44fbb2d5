"""Many architectures through both ONNX exporters and both backends, with and without a 50% budget.

python -m benchmarks.breadth [NAME ...] [--route NAME ...] [--workers 2]

Nothing is timed. Exits with 1 on a crash, a wrong result, or a budget exceeded with no warning.
"""

import argparse
import multiprocessing
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import torch
from tabulate import tabulate

import tensorcse
from benchmarks.yardsticks import onnx_compare
from benchmarks.yardsticks.torch_compare import peak_mib
from models.architectures import ARCHITECTURES, Architecture
from models.onnx_export import OPSET
from models.onnx_workload import cache_dir

EXPORTERS, BACKENDS = ("torchscript", "dynamo"), ("tensorcse_eager", "tensorcse")
FAULTS = ("crash", "wrong", "over budget")
BUDGET = "50%"
# Of the error's norm. One step of an int8 value moves later ones by whole steps too.
TOLERANCES = {"float32": 1e-5, "float16": 3e-3, "bfloat16": 3e-2, "int8": 1e-2}

Outcome = tuple[str, str]
"""A word to count, and what else there is to say."""


class NoOriginalError(Exception):
    """The route fails without tensorcse too."""


def exported(name: str, exporter: str) -> Path:
    architecture, path = ARCHITECTURES[name], cache_dir() / "breadth" / f"{name}.{exporter}.onnx"
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    inputs, axes = architecture.inputs(1), range(len(architecture.sizes[1]))
    model = architecture.build(quantized=False)
    if exporter == "dynamo":
        shapes = tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for _ in inputs)
        options = {"dynamic_shapes": (shapes,), "external_data": False}
    else:
        options = {"dynamic_axes": {key: {axis: f"size{axis}" for axis in axes} for key in inputs}}
    torch.onnx.export(
        _Variadic(model).eval(),
        tuple(inputs.values()),
        staged := path.with_suffix(".partial"),
        input_names=list(inputs),
        opset_version=OPSET,
        dynamo=exporter == "dynamo",
        verbose=False,
        **options,
    )
    if architecture.dtype == "int8":
        from onnxruntime.quantization import quantize_dynamic

        quantize_dynamic(staged, staged, op_types_to_quantize=["MatMul"])
    return staged.replace(path)


class _Variadic(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(*inputs)


def through_onnx(name: str, exporter: str, budget: str | None) -> Outcome:
    architecture = ARCHITECTURES[name]
    try:
        feeds = [{k: x.numpy() for k, x in architecture.inputs(i).items()} for i in (0, 1)]
        session = onnx_compare.open_session(str(source := exported(name, exporter)), 2)
        wanted = [session.run(None, each) for each in feeds]
    except Exception as error:
        raise NoOriginalError from error
    with tempfile.TemporaryDirectory() as folder:
        options = {"memory_budget": budget, "inputs": feeds[0]} if budget else {}
        try:
            result, report = tensorcse.optimize(source, output=Path(folder, "o.onnx"), **options)
        except tensorcse.BudgetError as error:
            return "out of reach", str(error)
        session = onnx_compare.open_session(str(result), 2)
        pairs = zip((session.run(None, each) for each in feeds), wanted, strict=True)
        error = max(onnx_compare.relative_error(*pair) for pair in pairs)
    if error > TOLERANCES[architecture.dtype]:
        return "wrong", f"by {error:.1e}"
    if not budget:
        return "right", f"{report.nodes_before} to {report.nodes_after} nodes"
    return "met", f"{report.memory.optimized / 2**20:.1f} of {report.memory.budget / 2**20:.1f} MiB"


def through_backend(name: str, backend: str, budget: str | None) -> Outcome:
    architecture, reports = ARCHITECTURES[name], []
    model, inputs = architecture.build(), architecture.inputs().values()
    torch.compiler.reset()
    options = {"memory_budget": budget, "report": reports.append}
    step = partial(torch.compile(model, backend=backend, options=options), *inputs)
    with warnings.catch_warnings(record=True, action="always") as caught:
        error = _error(step(), model(*inputs), architecture)
    if error:
        return "wrong", f"by {error:.1e}"
    peak = peak_mib(step)
    if not budget:
        return "right", f"{peak:.1f} MiB"
    if warned := [str(w.message) for w in caught if str(w.message).startswith("tensorcse")]:
        return "out of reach", f"{peak:.1f} MiB; {warned[0]}"
    memory = max((report.memory for report in reports), key=lambda memory: memory.budget)
    limit = memory.budget / 2**20
    note = f"{peak:.1f} of {limit:.1f} MiB, predicted {memory.optimized / 2**20:.1f}"
    return "met" if peak <= limit else "over budget", f"{note}, {len(reports)} graphs"


def _error(got: torch.Tensor, want: torch.Tensor, architecture: Architecture) -> float:
    """Zero within the tolerance."""
    error = onnx_compare.relative_error([got.double().numpy()], [want.double().numpy()])
    return error * (error > TOLERANCES[architecture.dtype])


def run(name: str, route: str) -> list[dict]:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    rows, through = [], through_onnx if route in EXPORTERS else through_backend
    for budget in (None, BUDGET):
        try:
            with torch.no_grad(), redirect_stdout(sys.stderr):
                word, note = through(name, route, budget)
        except NoOriginalError as error:
            word, note = "no original", f"{error.__cause__!r:.200}"
        except Exception as error:
            traceback.print_exc()
            word, note = "crash", f"{error!r:.300}"
        rows.append({"route": route, "budget": budget or "none", "outcome": word})
        print(f"{name}, {route}, budget {budget}: {word}; {note}", flush=True)
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(ARCHITECTURES))
    parser.add_argument("--route", action="append", choices=[*EXPORTERS, *BACKENDS])
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    jobs = [(name, route) for route in args.route or EXPORTERS + BACKENDS for name in args.names]
    with ProcessPoolExecutor(args.workers, multiprocessing.get_context("spawn")) as pool:
        rows = [row for found in pool.map(run, *zip(*jobs, strict=True)) for row in found]
    counts: dict[tuple[str, str], Counter] = {}
    for row in rows:
        counts.setdefault((row["route"], row["budget"]), Counter())[row["outcome"]] += 1
    table = [{"route": route, "budget": budget, **n} for (route, budget), n in counts.items()]
    print(tabulate(table, "keys", "github"))
    return any(row["outcome"] in FAULTS for row in rows)


if __name__ == "__main__":
    raise SystemExit(main())
