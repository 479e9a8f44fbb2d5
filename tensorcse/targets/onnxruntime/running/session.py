"""Sessions of ONNX Runtime, which is an optional dependency. A `Child` is the place for them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tensorcse.errors import InputError, TensorcseError
from tensorcse.support.text import one_line

Values = Mapping[str, Any]
"""By name: arrays, or the lists, dicts and None that stand for ONNX's other types."""

_FATAL_ONLY = 4
_ALLOCATION_FAILURES = ("Failed to allocate memory", "bad_alloc", "bad allocation", "out of memory")


class RejectedError(TensorcseError):
    """ONNX Runtime refused a model or its inputs."""


def is_installed() -> bool:
    return find_spec("onnxruntime") is not None


def require_installed() -> None:
    if not is_installed():
        raise TensorcseError(
            "running a model needs ONNX Runtime: install the 'onnxruntime' extra of tensorcse "
            "(pip install onnxruntime), or 'onnxruntime-gpu'"
        )


def load_provider(device: str) -> str:
    """Load the runtime and the libraries for `device`, and return its provider's name."""
    try:
        import onnxruntime
    except ImportError as error:
        raise TensorcseError(f"ONNX Runtime cannot be imported: {one_line(error)}") from error
    if device == "cuda":
        onnxruntime.preload_dlls()  # pip puts CUDA and cuDNN where the system does not look
    provider = f"{device.upper()}ExecutionProvider"
    if provider not in onnxruntime.get_available_providers():
        raise InputError(f"the device {device!r} needs the 'onnxruntime-gpu' extra of tensorcse")
    return provider


class Session:
    """With `as_written`, the runtime's own rewrites are off. `threads` is for timing."""

    def __init__(
        self, path: Path, *, as_written: bool = False, threads: int = 0, device: str = "cpu"
    ) -> None:
        provider = load_provider(device)
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        if as_written:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if threads:  # an idle session's threads would spin, and slow the one that is timed
            options.intra_op_num_threads = threads
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        with _rejecting():
            # Its fallback would print to stdout, and try the same provider again.
            self._session = onnxruntime.InferenceSession(
                str(path), options, providers=[provider], enable_fallback=False
            )
            self._outputs = [output.name for output in self._session.get_outputs()]
        # A provider that fails to load is left out with no error, and the CPU takes over.
        if provider not in self._session.get_providers():
            raise InputError(
                f"the device {device!r} cannot be used: ONNX Runtime finds no GPU, or not its "
                "CUDA libraries (pip install 'onnxruntime-gpu[cuda,cudnn]')"
            )

    def run(self, feeds: Values) -> Values:
        names = self._outputs
        with _rejecting():
            return dict(zip(names, self._session.run(names, dict(feeds)), strict=True))

    def try_out(self, feeds: Values) -> None:
        """Run, and leave the outputs in this process."""
        self.run(feeds)


@contextmanager
def _rejecting() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # its exception classes have no narrower base in common
        if any(text in str(error) for text in _ALLOCATION_FAILURES):
            raise MemoryError(one_line(error)) from error
        raise RejectedError(one_line(error)) from error
