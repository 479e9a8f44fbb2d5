"""Trials of one ONNX model and its plans, each in a fresh process, here or on a cluster."""

import hashlib
import json
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from platformdirs import user_cache_path

from tensorcse import __version__
from tensorcse.onnx_files import writing
from tensorcse.onnx_files.model import OnnxModel
from tensorcse.targets.onnxruntime.running import measuring, time_limits
from tensorcse.targets.onnxruntime.running.measuring import Measurement, Setting
from tensorcse.targets.target import Measured

Feeds = Mapping[str, Any]
_Measure = Callable[[Path], Measurement]

_MODEL = "model.onnx"


class Request(NamedTuple):
    """`name` tells it from other plans, and no `model` is the original. `predicted` is its need."""

    name: str
    model: Callable[[], OnnxModel] | None
    predicted: int


def machine_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


class Bench:
    """Local trials run one at a time, since they would slow each other.

    The original comes first: what a plan holds after loading counts beyond what that held.
    """

    def __init__(
        self,
        model: OnnxModel,
        path: Path | None,
        scratch: Path | None = None,
        setting: Setting | None = None,
        cluster: Executor | None = None,
    ) -> None:
        self._model, self._path, self._scratch = model, path, scratch
        self._setting, self._cluster = setting or Setting(), cluster
        self._is_local = cluster is None and self._setting.device == "cpu"
        self._journal: Path | None = None
        self._known: dict[str, Measurement | None] = {}
        self._turns: Counter[str] = Counter()
        self._loaded: int | None = None
        self._original_seconds: dict[str, float] = {}

    def resume(self, files: Sequence[Path], feeds: Feeds, edits: object = None) -> int:
        """Keep trials on disk until `forget`. Returns how many an earlier run has left there."""
        stats = [(str(f.resolve()), f.stat().st_size, f.stat().st_mtime_ns) for f in files]
        digest = hashlib.sha256(
            repr((__version__, stats, edits, self._setting, not self._cluster)).encode()
        )
        for name, value in feeds.items():
            digest.update(repr((name, np.shape(value))).encode() + np.asarray(value).tobytes())
        self._journal = user_cache_path("tensorcse") / f"tuning-{digest.hexdigest()[:24]}.jsonl"
        # The journal only saves time, so one that cannot be read or written is done without.
        with suppress(OSError):
            for line in self._journal.read_bytes().splitlines():
                with suppress(ValueError, TypeError):
                    key, found = json.loads(line)
                    self._known[key] = found and Measurement(*found)
        return len(self._known)

    @property
    def killed(self) -> int:
        """How many trials ran out of memory."""
        return sum(found is None for found in self._known.values())

    def forget(self) -> None:
        if self._journal is not None:
            with suppress(OSError):
                self._journal.unlink()

    def run(self, requests: Sequence[Request], feeds: Feeds) -> list[Measured | None]:
        """None for a trial that ran out of memory."""
        sample = repr([(name, np.shape(value)) for name, value in feeds.items()])
        keys, running = [], dict[str, Future[Measurement | None]]()
        for request in requests:
            self._turns[name := f"{sample} {request.name}"] += 1
            keys.append(key := hashlib.sha256(f"{name} {self._turns[name]}".encode()).hexdigest())
            if key in self._known:
                continue
            measure = self._measuring(request, feeds, sample)
            with self._file(request) as path:
                if self._cluster is not None:
                    running[key] = self._cluster.submit(_measure_copy, _contents(path), measure)
                elif (
                    request.model or not self._is_local or request.predicted < 0.8 * machine_bytes()
                ):
                    self._remember(key, _measure(path, measure))
        for key, future in running.items():
            self._remember(key, future.result())
        found = [self._known.get(key) for key in keys]
        for request, each in zip(requests, found, strict=True):
            if request.model is None:
                self._note_original(each, sample)
        return [each and self._measured(each) for each in found]

    def _measuring(self, request: Request, feeds: Feeds, sample: str) -> _Measure:
        if request.model is not None and sample in self._original_seconds:
            limit = time_limits.for_result(self._original_seconds[sample])
        else:
            slowest = max((max(each.seconds) for each in self._known.values() if each), default=0)
            limit = time_limits.for_original(self._model.proto, feeds)
            limit = max(limit, time_limits.for_result(slowest)) if slowest else limit
        return partial(
            measuring.working_memory,
            feeds=feeds,
            setting=self._setting,
            predicted=request.predicted,
            time_limit=limit,
        )

    @contextmanager
    def _file(self, request: Request) -> Iterator[Path]:
        if request.model is None and self._cluster is None:
            with writing.runnable(self._model, self._path) as path:
                yield path
            return
        with tempfile.TemporaryDirectory(prefix=".tensorcse-", dir=self._scratch) as folder:
            writing.write(request.model() if request.model else self._model, Path(folder, _MODEL))
            yield Path(folder, _MODEL)

    def _note_original(self, found: Measurement | None, sample: str) -> None:
        if found is not None:
            self._original_seconds[sample] = max(found.seconds)
            self._loaded = found.loaded if self._loaded is None else self._loaded
        elif self._loaded is None and self._is_local:
            with writing.runnable(self._model, self._path) as path:
                self._loaded = measuring.loaded_memory(path)

    def _measured(self, found: Measurement) -> Measured:
        return Measured(found.beyond(self._loaded), found.seconds, found.process_peak)

    def _remember(self, key: str, found: Measurement | None) -> None:
        self._known[key] = found
        if self._journal is not None:
            with suppress(OSError):
                self._journal.parent.mkdir(parents=True, exist_ok=True)
                with self._journal.open("a") as file:
                    file.write(f"\n{json.dumps([key, found])}")


def _measure(path: Path, measure: _Measure) -> Measurement | None:
    try:
        return measure(path)
    except measuring.OutOfMemoryError:
        return None


def _contents(path: Path) -> dict[str, bytes]:
    return {file.name: file.read_bytes() for file in path.parent.iterdir()}


def _measure_copy(files: Mapping[str, bytes], measure: _Measure) -> Measurement | None:
    """On a worker, which need not share a file system."""
    with tempfile.TemporaryDirectory(prefix="tensorcse-") as folder:
        for name, data in files.items():
            Path(folder, name).write_bytes(data)
        return _measure(Path(folder, _MODEL), measure)
