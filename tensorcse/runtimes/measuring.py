"""The working memory of an ONNX model, measured in a default session in a fresh process."""

from __future__ import annotations

import importlib.util
import json
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tensorcse.errors import TensorcseError

_CHILD = Path(__file__).with_name("measuring_child.py")
_ALLOCATION_FAILURES = ("Failed to allocate memory", "bad_alloc", "bad allocation", "MemoryError")


class MeasuringError(TensorcseError):
    """No figure could be had."""


class OutOfMemoryError(MeasuringError):
    """The model does not fit in this machine."""


class ModelRejectedError(MeasuringError):
    """ONNX Runtime refused the model or its inputs."""


class Measurement(NamedTuple):
    """Attributes:

    loaded: The bytes held after loading, with mapped weights whenever they are paged in.
    working: The further rise over three runs, plus what `loaded` has beyond the baseline.
    """

    loaded: int
    working: int


def can_measure() -> bool:
    return sys.platform == "linux" and importlib.util.find_spec("onnxruntime") is not None


def working_memory(
    path: Path, feeds: Mapping[str, Any], baseline_loaded: int | None = None
) -> Measurement:
    """`feeds` are arrays; `baseline_loaded` is the `loaded` of the original model."""
    with tempfile.TemporaryDirectory(prefix="tensorcse-") as folder:
        files = {name: str(Path(folder, f"{index}.npy")) for index, name in enumerate(feeds)}
        for name, file in files.items():
            np.save(file, _storable(name, feeds[name]), allow_pickle=False)
        loaded, rise = _in_fresh_process(path, files)
    excess = 0 if baseline_loaded is None else max(0, loaded - baseline_loaded)
    return Measurement(loaded, max(0, rise) + excess)


def loaded_memory(path: Path) -> int:
    """The baseline for an original that cannot be run. Mapped weights count in full."""
    return _in_fresh_process(path, None)[0]


def _storable(name: str, value: Any) -> np.typing.NDArray[Any]:
    if not isinstance(value, np.ndarray | np.generic):
        raise MeasuringError(f"memory cannot be measured: input {name!r} is not a tensor")
    return np.asarray(value, str if value.dtype == object else None)


def _in_fresh_process(path: Path, feed_files: Mapping[str, str] | None) -> tuple[int, int]:
    if not can_measure():
        raise MeasuringError("measuring memory needs Linux and the 'onnxruntime' extra")
    search_path = [entry for entry in sys.path if isinstance(entry, str)]
    request = {"model": str(path), "feeds": feed_files, "search_path": search_path}
    child = subprocess.run(
        [sys.executable, "-P", str(_CHILD)],  # its folder would hide onnxruntime
        input=json.dumps(request),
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
    if (refusal := answer.get("refusal")) is None:
        return answer["loaded"], answer["rise"]
    if any(text in refusal for text in _ALLOCATION_FAILURES):
        raise OutOfMemoryError(f"{path.name} needs more memory than this machine has")
    raise ModelRejectedError(f"ONNX Runtime rejected {path.name}: {refusal}")
