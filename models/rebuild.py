"""Rebuilds the weights that ship: python -m models.rebuild [PART ...] [--measured]

It times random programs and the training workloads below in each runtime, fits the cost models,
and trains the policy. That takes about half an hour on an idle machine. Measurements are kept in
the models' cache; `--measured` fits those again.
"""

import argparse
import json
import random
import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from models.onnx_models import ONNX_MODELS
from models.onnx_workload import cache_dir
from tensorcse.cli.progress import progress
from tensorcse.cost import fitting, profiles
from tensorcse.cost.fitting import Timed, Trial
from tensorcse.cost.kernels import Kernel, Tensor
from tensorcse.cost.learned import LearnedCost
from tensorcse.cost.roofline import ROOFLINES
from tensorcse.driver import calibration
from tensorcse.driver.calibration import onnx_blocks, onnx_timing
from tensorcse.learn import corpus, training
from tensorcse.onnx_files import reading
from tensorcse.plan.policies.learned import SHIPPED_POLICY
from tensorcse.support.documents import SHIPPED
from tensorcse.support.executors import executor

THREADS = 2
PROBE_SECONDS = {"onnxruntime": 300, "eager": 100, "inductor": 200}
ONNX_TRAINING = {
    "minilm": [(1, 16), (3, 37), (1, 128), (8, 512), (2, 384)],
    "piper": [(1, 16), (3, 37), (1, 96)],
    "whisper_encoder": [(2,), (1,)],
    "distilgpt2": [(1, 16), (3, 37), (1, 1024), (1, 512)],
    "smollm2": [(1, 16), (3, 37), (1, 384)],
    "decoder_kv": [(1, 1, 15), (3, 5, 37), (1, 512, 1536)],
    "minilm_quantized": [(1, 16), (3, 37), (2, 512)],
    "resnet18_qdq": [(1,), (3,)],
    "resnet50": [(1,), (3,), (6,)],
}
"""The sizes that each is timed at. Plans are timed, and policies trained, at the last."""
TORCH_TRAINING = {
    "bert": [(2, 16), (3, 37), (2, 200), (4, 512)],
    "llama": [(2, 16), (3, 37), (2, 300), (2, 1024)],
    "resnet50": [(2, 64, 64), (3, 101, 139), (2, 384, 384)],
}
_REAL_WEIGHT, _REAL_PLANS, _FIT_STEPS = 4.0, 7, 1500
_GENERATED_GRAPHS, _LARGEST_GRAPH = 16, 1000
_NOT_COMPILED = {"call", "view", "mm", "addmm"}


def feeds(workload, dims: tuple[int, ...]) -> dict:
    return workload.make_feeds(np.random.default_rng(0), *dims)


def onnx_trials(device: str, on_step) -> Iterator[Trial]:
    for name, sizes in ONNX_TRAINING.items():
        on_step(f"timing {name}")
        model, rng = reading.read(ONNX_MODELS[name].path()), random.Random(name)
        for dims in sizes:
            given, plans = feeds(ONNX_MODELS[name], dims), _REAL_PLANS * (dims == sizes[-1])
            yield onnx_timing.trial(model.copy(), given, plans, rng, THREADS, device)


def torch_trials(runtime: str, device: str, on_step) -> Iterator[Trial]:
    import torch

    from models.torch_models import TORCH_MODELS
    from tensorcse.driver.calibration.torch_timing import Compiled, random_plans, trial

    for name, sizes in TORCH_TRAINING.items():
        on_step(f"timing {name}")
        torch.compiler.reset()
        module, rng = TORCH_MODELS[name].build().to(device), random.Random(name)
        whole = Compiled(module, runtime, dynamic=True)
        for dims in reversed(sizes):
            inputs = [
                torch.tensor(a, device=device) for a in feeds(TORCH_MODELS[name], dims).values()
            ]
            plans = random_plans(module, runtime, rng) if dims == sizes[-1] else []
            yield trial([whole, *plans], inputs)


def measurements(runtime: str, device: str = "cpu") -> Path:
    return cache_dir() / f"{runtime}-{device}.trials.json"


def measure(runtime: str, device: str, on_step) -> None:
    trials = calibration.measure(runtime, device, THREADS, PROBE_SECONDS[runtime], on_step, seed=1)
    real = onnx_trials if runtime == "onnxruntime" else partial(torch_trials, runtime)
    trials += [trial._replace(weight=_REAL_WEIGHT) for trial in real(device, on_step)]
    cache_dir().mkdir(parents=True, exist_ok=True)
    measurements(runtime, device).write_text(json.dumps(trials))


def load_trials(path: Path) -> list[Trial]:
    return trials_from(json.loads(path.read_text()))


def trials_from(data: list) -> list[Trial]:
    def tensor(shape, nbytes, axis):
        return Tensor(tuple(shape), nbytes, axis)

    def kernel(words, flops, result, operands, *rest):
        return Kernel(
            tuple(words), flops, tensor(*result), tuple(tensor(*o) for o in operands), *rest
        )

    return [
        Trial(
            [Timed([(kernel(*k), n) for k, n in runs], seconds) for runs, seconds in plans], weight
        )
        for plans, weight in data
    ]


def fit(runtime: str, device: str = "cpu", without: tuple[str, ...] = ()) -> LearnedCost:
    trials = load_trials(measurements(runtime, device))
    if runtime == "inductor":  # it calls the same products as eager mode, which is quicker to time
        shared = load_trials(measurements("eager", device))
        trials += [
            t for t in shared if all(k.words[0] in _NOT_COMPILED for k, _ in t.plans[0].runs)
        ]
    return fitting.fit(trials, ROOFLINES[device], THREADS, steps=_FIT_STEPS, without=without)


def write_corpus(folder: Path) -> None:
    """The training workloads that are not too long, captured PyTorch graphs, and random layers."""
    import torch

    from models.torch_models import TORCH_MODELS

    for name, sizes in ONNX_TRAINING.items():
        path = ONNX_MODELS[name].path()
        np.savez(folder / f"{name}.npz", **feeds(ONNX_MODELS[name], sizes[-1]))
        if len(onnx.load(path, load_external_data=False).graph.node) <= _LARGEST_GRAPH:
            shutil.copy(path, folder / f"{name}.onnx")
    for index in range(_GENERATED_GRAPHS):
        model, given = onnx_blocks.layers(random.Random(f"corpus {index}"), seconds=0.3, count=3)
        onnx.save(model, folder / f"generated{index}.onnx")
        np.savez(folder / f"generated{index}.npz", **given)
    for name in TORCH_TRAINING:
        workload, options = TORCH_MODELS[name], {"capture": folder}
        with torch.no_grad():
            compiled = torch.compile(workload.build(), backend="tensorcse_eager", options=options)
            compiled(*workload.inputs("large"))


def train(on_step) -> None:
    with tempfile.TemporaryDirectory() as name, executor(None) as pool:
        write_corpus(folder := Path(name))
        graphs = corpus.load([folder], {}, on_step)
        print(training.train(graphs, folder / "policy.json", pool, on_step=on_step)[:3])
        shutil.copyfile(folder / "policy.json", SHIPPED_POLICY)


def main() -> None:
    parts = [*PROBE_SECONDS, "policy"]
    parser = argparse.ArgumentParser(prog="python -m models.rebuild", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"default: {' '.join(parts)}")
    parser.add_argument("--device", choices=ROOFLINES, default="cpu")
    parser.add_argument("--measured", action="store_true")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")
    with progress(long=True) as on_step:
        for part in args.parts or parts:
            if part == "policy":
                with profiles.using(
                    {(r, "cpu"): profiles.shipped(r, "cpu") for r in PROBE_SECONDS}
                ):
                    train(on_step)
                continue
            if not args.measured:
                measure(part, args.device, on_step)
            on_step(f"fitting {part}")
            model = fit(part, args.device)
            profiles.FORMAT.save(SHIPPED / profiles.file_name(part, args.device), model.to_data())


if __name__ == "__main__":
    main()
