"""The seconds that users wait, for each feature and interface, on a small and a large model.

python -m benchmarks.interfaces [onnx] [torch]

Each figure is from a fresh process. *Cold* starts with no cache, and *cached* repeats that run.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from tabulate import tabulate

from benchmarks.processes import TENSORCSE, measure
from models.onnx_models import ONNX_MODELS

ONNX_SIZES = {"ConvNeXt, 169 nodes": ("convnext", "large"), "UNet, 2,112": ("unet", "large")}
LAYERS = {"1 layer": 1, "12 layers": 12}
_BUDGET = "--memory-budget 50% --inputs {inputs}"
COMMANDS = {
    "show": "show {model}",
    "optimize": "optimize {model} {out}",
    "optimize --check": "optimize {model} {out} --check",
    "optimize --memory-budget": f"optimize {{model}} {{out}} {_BUDGET} --save-plan {{plan}}",
    "optimize --plan": "optimize {model} {out} --plan {plan}",
    "explain": "explain {model} --inputs {inputs}",
    "explain --memory-budget --report": f"explain {{model}} {_BUDGET} --report {{page}}",
}
SCRIPTS = {
    "Python, path to path": "tensorcse.optimize(sys.argv[1], output=sys.argv[2])",
    "Python, ModelProto": "tensorcse.optimize(onnx.load(sys.argv[1]))",
}
COMPILERS = [
    ("inductor", None),
    ("tensorcse", None),
    ("tensorcse", "50%"),
    ("aot_eager", None),
    ("tensorcse_eager", None),
    ("tensorcse_eager", "50%"),
]


def onnx_seconds(name: str, size: str, folder: Path) -> dict[str, float]:
    workload = ONNX_MODELS[name]
    files = {"out": "out.onnx", "inputs": "inputs.npz", "plan": "plan.json", "page": "page.html"}
    paths = {"model": workload.path()} | {key: folder / file for key, file in files.items()}
    np.savez(paths["inputs"], **workload.feeds(size))
    commands = {
        label: [TENSORCSE, *(word.format(**paths) for word in text.split())]
        for label, text in COMMANDS.items()
    }
    for label, text in SCRIPTS.items():
        script = f"import sys, onnx, tensorcse; {text}"
        commands[label] = [sys.executable, "-c", script, str(paths["model"]), str(paths["out"])]
    usages = {label: measure(command) for label, command in commands.items()}
    assert not any(usage.status for usage in usages.values()), usages
    return {label: usage.seconds for label, usage in usages.items()}


def first_step(backend: str, budget: str | None, training: bool, layers: int) -> float:
    import torch

    from models.language_model import LanguageModel

    model, tokens = LanguageModel(layers), torch.randint(2000, (8, 256))
    options = {"memory_budget": budget} if budget else None
    compiled = torch.compile(model, backend=backend, options=options)
    start = time.perf_counter()
    with torch.set_grad_enabled(training):
        loss = compiled(tokens)
    if training:
        loss.backward()
    return time.perf_counter() - start


def torch_seconds(*arguments: object) -> str:
    command = [sys.executable, "-m", "benchmarks.interfaces", "step", json.dumps(arguments)]
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache}
        runs = range(1 if "eager" in str(arguments[0]) else 2)
        times = [float(subprocess.check_output(command, env=environment)) for _ in runs]
    return ", ".join(f"{seconds:.1f}" for seconds in times)


def main() -> None:
    parts = sys.argv[1:] or ["onnx", "torch"]
    if parts[0] == "step":
        print(first_step(*json.loads(parts[1])))
    if "onnx" in parts:
        with tempfile.TemporaryDirectory() as folder:
            times = {k: onnx_seconds(*model, Path(folder)) for k, model in ONNX_SIZES.items()}
        rows = [[label, *(own[label] for own in times.values())] for label in COMMANDS | SCRIPTS]
        print(tabulate(rows, ["Seconds", *times], "github", floatfmt=".2f"), "\n", flush=True)
    if "torch" in parts:
        columns = [(training, layers) for training in (False, True) for layers in LAYERS.values()]
        rows = [[*each, *(torch_seconds(*each, *c) for c in columns)] for each in COMPILERS]
        names = [f"{step}, {size}" for step in ("Inference", "Training") for size in LAYERS]
        print(tabulate(rows, ["First step: cold, cached", "Budget", *names], "github"))


if __name__ == "__main__":
    main()
