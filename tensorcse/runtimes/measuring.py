"""The working memory of an ONNX model, measured in a default session in a fresh process."""

from __future__ import annotations

import importlib.util
import json
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tensorcse.errors import TensorcseError

_CHILD = Path(__file__).with_name("measuring_child.py")
_ALLOCATION_FAILURES = (
    "Failed to allocate memory",
    "bad_alloc",
    "bad allocation",
    "MemoryError",
    "out of memory",
)


class MeasuringError(TensorcseError):
    """No figure could be had."""


class OutOfMemoryError(MeasuringError):
    """The model does not fit in this machine."""


class ModelRejectedError(MeasuringError):
    """ONNX Runtime refused the model or its inputs."""


class Setting(NamedTuple):
    threads: int = 2
    device: str = "cpu"
    timed: bool = False


_DEFAULT = Setting()


class Measurement(NamedTuple):
    """On a GPU, `loaded` and `working` are device memory.

    Attributes:
        loaded: The bytes held after loading, with mapped weights whenever they are paged in.
        working: The further rise over three runs, plus what `loaded` has beyond the baseline.
        process_peak: The most that the process held at any time.
        seconds: Of each warm run, if they were timed.
    """

    loaded: int
    working: int
    process_peak: int = 0
    seconds: Sequence[float] = ()


def can_measure() -> bool:
    return sys.platform == "linux" and importlib.util.find_spec("onnxruntime") is not None


def working_memory(
    path: Path,
    feeds: Mapping[str, Any],
    baseline_loaded: int | None = None,
    setting: Setting = _DEFAULT,
) -> Measurement:
    """`feeds` are arrays; `baseline_loaded` is the `loaded` of the original model."""
    require_tensors(feeds)
    with tempfile.TemporaryDirectory(prefix="tensorcse-") as folder:
        files = {name: str(Path(folder, f"{index}.npy")) for index, name in enumerate(feeds)}
        for name, file in files.items():
            array = np.asarray(feeds[name], str if feeds[name].dtype == object else None)
            np.save(file, array, allow_pickle=False)
        found = _in_fresh_process(path, files, setting)
    excess = 0 if baseline_loaded is None else max(0, found.loaded - baseline_loaded)
    return found._replace(working=max(0, found.working) + excess)


def loaded_memory(path: Path) -> int:
    """The baseline for an original that cannot be run. Mapped weights count in full."""
    return _in_fresh_process(path, None, _DEFAULT).loaded


def require_tensors(feeds: Mapping[str, Any]) -> None:
    for name, value in feeds.items():
        if not isinstance(value, np.ndarray | np.generic):
            raise MeasuringError(f"memory cannot be measured: input {name!r} is not a tensor")


def _in_fresh_process(
    path: Path, feed_files: Mapping[str, str] | None, setting: Setting
) -> Measurement:
    if not can_measure():
        raise MeasuringError("measuring memory needs Linux and the 'onnxruntime' extra")
    search_path = [entry for entry in sys.path if isinstance(entry, str)]
    request = {"model": str(path), "feed_files": feed_files, **setting._asdict()}
    child = subprocess.run(
        [sys.executable, "-P", str(_CHILD)],  # its folder would hide onnxruntime
        input=json.dumps([search_path, request]),
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if child.returncode == -signal.SIGKILL:
        raise OutOfMemoryError(f"{path.name} was killed while it ran, most likely for its memory")
    if child.returncode:
        reason = child.stderr.strip().rpartition("\n")[2] or f"status {child.returncode}"
        raise MeasuringError(f"measuring {path.name} failed: {reason}")
    answer = json.loads(child.stdout.splitlines()[-1])
    if missing := answer.get("missing"):
        raise MeasuringError(f"the device {setting.device!r} cannot be used: {missing}")
    if (refusal := answer.get("refusal")) is None:
        return Measurement(**answer)
    if any(text in refusal for text in _ALLOCATION_FAILURES):
        raise OutOfMemoryError(f"{path.name} needs more memory than this machine has")
    raise ModelRejectedError(f"ONNX Runtime rejected {path.name}: {refusal}")
