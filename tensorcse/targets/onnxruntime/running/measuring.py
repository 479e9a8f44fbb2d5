"""The working memory of an ONNX model, measured in a default session in a fresh process."""

import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tensorcse.errors import TensorcseError
from tensorcse.targets.onnxruntime.running import cgroups, session, time_limits
from tensorcse.targets.onnxruntime.running.child import Child, CrashError, TimeLimitError
from tensorcse.targets.onnxruntime.running.child import OutOfMemoryError as OutOfMemoryError
from tensorcse.targets.onnxruntime.running.measuring_child import Trial

_RUNS = 3
_TIMED_SECONDS, _MOST_TIMED = 1.2, 50


class MeasuringError(TensorcseError):
    """No figure could be had."""


class ModelRejectedError(MeasuringError):
    """ONNX Runtime refused the model or its inputs, or crashed or hung on them."""


class Setting(NamedTuple):
    threads: int = 2
    device: str = "cpu"
    timed: bool = False


_DEFAULT = Setting()


class Measurement(NamedTuple):
    """On a GPU, `loaded` and `working` are device memory.

    Attributes:
        loaded: The bytes held after loading, with mapped weights whenever they are paged in.
        working: The further rise over three runs.
        process_peak: The most that the process held at any time.
        seconds: Of each warm run, if they were timed.
    """

    loaded: int
    working: int
    process_peak: int = 0
    seconds: Sequence[float] = ()

    def beyond(self, original_loaded: int | None) -> int:
        """The working memory, with all that loading holds beyond what the original's did."""
        excess = 0 if original_loaded is None else max(0, self.loaded - original_loaded)
        return self.working + excess


def can_measure() -> bool:
    return sys.platform == "linux" and session.is_installed()


def working_memory(
    path: Path,
    feeds: Mapping[str, Any],
    setting: Setting = _DEFAULT,
    *,
    predicted: int = 0,
    time_limit: float | None = None,
) -> Measurement:
    """`feeds` are arrays.

    No trial starts if a container has no room for the `predicted` working memory.
    `time_limit` is for each run.
    """
    require_tensors(feeds)
    if setting.device == "cpu" and predicted > cgroups.free_bytes():
        raise OutOfMemoryError(f"{path.name} would run out of memory; {cgroups.ADVICE}")
    with _trial(path, feeds, setting) as child:
        ask = partial(child.call, limit=time_limit or time_limits.for_finite_work())
        seconds: list[Any] = [ask(Trial.run) for _ in range(_RUNS)][-1:]  # two grow the arena
        loaded, working, process_peak = ask(Trial.memory)
        while setting.timed and (
            len(seconds) < 2 or (sum(seconds) < _TIMED_SECONDS and len(seconds) < _MOST_TIMED)
        ):
            seconds.append(ask(Trial.run))
    return Measurement(loaded, max(0, working), process_peak, seconds)


def loaded_memory(path: Path) -> int:
    """The baseline for an original that cannot be run. Mapped weights count in full."""
    with _trial(path, {}, _DEFAULT) as child:
        return child.call(Trial.loaded, limit=time_limits.for_finite_work())


def require_tensors(feeds: Mapping[str, Any]) -> None:
    for name, value in feeds.items():
        if not isinstance(value, np.ndarray | np.generic):
            raise MeasuringError(f"memory cannot be measured: input {name!r} is not a tensor")


@contextmanager
def _trial(path: Path, feeds: Mapping[str, Any], setting: Setting) -> Iterator[Child]:
    if not can_measure():
        raise MeasuringError("measuring memory needs Linux and the 'onnxruntime' extra")
    with tempfile.TemporaryDirectory(prefix="tensorcse-") as folder, Child() as child:
        files = _save(feeds, Path(folder))
        try:
            child.hold(partial(Trial, path, files, setting.threads, setting.device))
            yield child
        except session.RejectedError as error:
            raise ModelRejectedError(f"ONNX Runtime rejected {path.name}: {error}") from error
        except (CrashError, TimeLimitError) as error:
            raise ModelRejectedError(f"{path.name} cannot be measured: {error}") from error


def _save(feeds: Mapping[str, Any], folder: Path) -> dict[str, Path]:
    files = {name: folder / f"{index}.npy" for index, name in enumerate(feeds)}
    try:
        for name, file in files.items():
            array = np.asarray(feeds[name], str if feeds[name].dtype == object else None)
            np.save(file, array, allow_pickle=False)
    except OSError as error:
        raise MeasuringError(
            f"a temporary file in {folder.parent} cannot be written: {error.strerror or error}"
        ) from error
    return files
