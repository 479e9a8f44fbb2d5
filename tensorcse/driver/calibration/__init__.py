"""Fits the cost models to this machine."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tensorcse.cost import fitting, profiles
from tensorcse.cost.fitting import Trial
from tensorcse.cost.roofline import ROOFLINES, CostModel
from tensorcse.errors import InputError, TensorcseError
from tensorcse.support.files import Output, reporting, require_outputs
from tensorcse.support.text import one_line


class _Runtime(NamedTuple):
    extra: str
    probes: str
    share: float  # of the time


RUNTIMES = {
    "onnxruntime": _Runtime("onnxruntime", "onnx_timing", 3),
    "eager": _Runtime("torch", "torch_timing", 1),
    "inductor": _Runtime("torch", "torch_timing", 1.5),
}
_LEAST_TRIALS = 8
_MEASURING_SHARE = 0.85


class Calibrated(NamedTuple):
    """Errors are medians over the programs that were timed."""

    runtime: str
    programs: int
    error_before: float
    error_after: float
    path: Path


def calibrate(
    runtimes: Sequence[str],
    device: str,
    threads: int,
    seconds: float,
    on_step: Callable[[str], object],
) -> Iterator[Calibrated | str]:
    """With no `runtimes`, all that are installed; one that cannot run then gives a note."""
    chosen = list(dict.fromkeys(runtimes or filter(_is_installed, RUNTIMES))) or ["onnxruntime"]
    for name in chosen:
        if not _is_installed(name):
            raise InputError(f"calibrating {name} needs the {RUNTIMES[name].extra!r} extra")
    folder = profiles.folder()
    with reporting(folder):
        folder.mkdir(parents=True, exist_ok=True)
    paths = {name: folder / profiles.file_name(name, device) for name in chosen}
    require_outputs([Output(f"the profile of {name}", path) for name, path in paths.items()], [])
    total, failures = sum(RUNTIMES[name].share for name in chosen), 0
    for name, path in paths.items():
        allowed = _MEASURING_SHARE * seconds * RUNTIMES[name].share / total
        prior = profiles.shipped(name, device) or ROOFLINES[device]
        try:
            with profiles.using({(name, device): prior}):  # the old profile may be damaged
                trials = measure(name, device, threads, allowed, on_step)
        except Exception as error:  # no compiler or no such device, in each runtime's own words
            message = f"{name} cannot run on {device}: {one_line(error)}"
            if runtimes or (failures := failures + 1) == len(chosen):
                raise TensorcseError(message) from error
            yield message
            continue
        on_step(f"fitting {name}")
        model = fitting.fit(trials, prior, threads)
        profiles.FORMAT.save(path, model.to_data())
        before, after = (float(np.median(np.abs(errors_of(m, trials)))) for m in (prior, model))
        yield Calibrated(name, sum(len(trial.plans) for trial in trials), before, after, path)


def _is_installed(runtime: str) -> bool:
    return find_spec(RUNTIMES[runtime].extra) is not None


def measure(
    runtime: str,
    device: str,
    threads: int,
    seconds: float,
    on_step: Callable[[str], object],
    seed: int = 0,
) -> list[Trial]:
    start, trials = time.monotonic(), []
    probes = import_module(f"{__name__}.{RUNTIMES[runtime].probes}").probes
    with closing(probes(runtime, device, threads, seed)) as timed:  # they may keep a process
        for trial in timed:
            trials.append(trial)
            done = (time.monotonic() - start) / seconds
            on_step(f"timing {runtime}: {min(done, 1):.0%}, {len(trials)} programs")
            if done >= 1 and len(trials) >= _LEAST_TRIALS:
                break
    return trials


def errors_of(model: CostModel, trials: Sequence[Trial]) -> list[float]:
    """Predicted over measured, less one."""
    return [
        float(model.seconds([kernel for kernel, _ in runs]) @ [n for _, n in runs]) / seconds - 1
        for trial in trials
        for runs, seconds in trial.plans
    ]
