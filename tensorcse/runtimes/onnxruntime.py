"""Running models in ONNX Runtime, which is an optional dependency."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tensorcse.errors import InputError, TensorcseError
from tensorcse.report.text import one_line

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or it would report on the user's model
try:
    import onnxruntime
except ModuleNotFoundError as error:
    raise TensorcseError(
        "running a model needs ONNX Runtime: install the 'onnxruntime' extra of tensorcse "
        "(pip install onnxruntime), or 'onnxruntime-gpu'"
    ) from error

Values = Mapping[str, Any]
"""By name: arrays, or the lists, dicts and None that stand for ONNX's other types."""

_FATAL_ONLY = 4


class RejectedError(Exception):
    """ONNX Runtime refused a model or its inputs."""


class Session:
    """With `as_written`, the runtime's own rewrites are off. `threads` is for timing."""

    def __init__(
        self, path: Path, *, as_written: bool = False, threads: int = 0, device: str = "cpu"
    ) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        if as_written:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if threads:  # an idle session's threads would spin, and slow the one that is timed
            options.intra_op_num_threads = threads
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        provider = f"{device.upper()}ExecutionProvider"
        if provider not in onnxruntime.get_available_providers():
            raise InputError(f"the device {device!r} needs the 'onnxruntime-gpu' extra")
        with _rejecting():
            # Its fallback would print to stdout, and try the same provider again.
            self._session = onnxruntime.InferenceSession(
                str(path), options, providers=[provider], enable_fallback=False
            )
        self._outputs = [output.name for output in self._session.get_outputs()]

    def run(self, feeds: Values) -> Values:
        names = self._outputs
        with _rejecting():
            return dict(zip(names, self._session.run(names, dict(feeds)), strict=True))


@contextmanager
def _rejecting() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # its exception classes have no narrower base in common
        raise RejectedError(one_line(error)) from error
