"""Trials of ONNX models in fresh processes, here or on a cluster, remembered until tuning ends."""

from __future__ import annotations

import hashlib
import json
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import suppress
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

Feeds = Mapping[str, Any]
_Measure = Callable[[Path], Measurement]


class Request(NamedTuple):
    """`name` tells it from every other trial of this model; a repeated trial has another.

    `predicted` is its working memory.
    """

    name: str
    model: Callable[[], OnnxModel]
    feeds: Feeds
    predicted: int


class Bench:
    """Local trials run one at a time, since they would slow each other.

    `time_limit` is for one run of the original.
    """

    def __init__(
        self,
        files: Sequence[Path],
        feeds: Feeds,
        setting: Setting,
        cluster: Executor | None,
        scratch: Path | None,
        time_limit: float,
    ) -> None:
        self._setting, self._cluster, self._scratch = setting, cluster, scratch
        self._time_limit = time_limit
        stats = [(str(f.resolve()), f.stat().st_size, f.stat().st_mtime_ns) for f in files]
        digest = hashlib.sha256(repr((__version__, stats, setting, cluster is None)).encode())
        for name, value in feeds.items():
            digest.update(repr((name, np.shape(value))).encode() + np.asarray(value).tobytes())
        self._journal = user_cache_path("tensorcse") / f"tuning-{digest.hexdigest()[:24]}.jsonl"
        self._known: dict[str, Measurement | None] = {}
        # The journal only saves time, so one that cannot be read or written is done without.
        with suppress(OSError):
            for line in self._journal.read_bytes().splitlines():
                with suppress(ValueError, TypeError):
                    key, found = json.loads(line)
                    self._known[key] = found and Measurement(*found)
        self.resumed, self.killed = len(self._known), 0

    def run(self, requests: Sequence[Request]) -> list[Measurement | None]:
        """None for a trial that ran out of memory."""
        keys = [hashlib.sha256(request.name.encode()).hexdigest() for request in requests]
        missing = {key: r for key, r in zip(keys, requests, strict=True) if key not in self._known}
        if self._cluster is None:
            for key, request in missing.items():
                self._remember(key, self._with_files(request, _measure))
        else:
            submit = self._cluster.submit
            futures = {
                key: self._with_files(
                    request, lambda path, measure: submit(_measure_copy, _contents(path), measure)
                )
                for key, request in missing.items()
            }
            for key, future in futures.items():
                self._remember(key, future.result())
        self.killed = sum(found is None for found in self._known.values())
        return [self._known[key] for key in keys]

    def _with_files(self, request: Request, use: Callable[[Path, _Measure], Any]) -> Any:
        times = (s for found in self._known.values() if found for s in found.seconds)
        measure = partial(
            measuring.working_memory,
            feeds=request.feeds,
            setting=self._setting,
            predicted=request.predicted,
            time_limit=max(self._time_limit, time_limits.for_result(max(times, default=0))),
        )
        with tempfile.TemporaryDirectory(prefix=".tensorcse-", dir=self._scratch) as folder:
            writing.write(request.model(), path := Path(folder, _MODEL))
            return use(path, measure)

    def _remember(self, key: str, found: Measurement | None) -> None:
        self._known[key] = found
        with suppress(OSError):
            self._journal.parent.mkdir(parents=True, exist_ok=True)
            with self._journal.open("a") as file:
                file.write(f"\n{json.dumps([key, found])}")

    def forget(self) -> None:
        with suppress(OSError):
            self._journal.unlink()


_MODEL = "model.onnx"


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
