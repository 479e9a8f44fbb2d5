"""What `measuring` does in its child. It imports no more than a user's process would."""

import contextlib
import ctypes
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from tensorcse.targets.onnxruntime.running.gpu_memory import GpuMemory
from tensorcse.targets.onnxruntime.running.session import Session, load_provider

_PROCESS = Path("/proc/self")


class Trial:
    """A loaded model, and the memory that it has taken."""

    def __init__(self, model: Path, feeds: Mapping[str, Path], threads: int, device: str) -> None:
        load_provider(device)
        self._feeds = {name: np.load(file) for name, file in feeds.items()}
        self._gpu = None if device == "cpu" else GpuMemory()
        self._libraries, empty = _mapped_files(), _resident()
        self._session = Session(model, threads=threads, device=device)
        self._before = self._gpu.taken() if self._gpu else _resident()
        self._loaded = self._before if self._gpu else self._before - empty
        self._mapped, self._loading_peak = _status("RssFile"), _status("VmHWM")
        (_PROCESS / "clear_refs").write_text("5")  # resets the high-water mark

    def loaded(self) -> int:
        """With mapped weights in full, for a model that is not run."""
        absent = (n for key, n in _mapped_files().items() if key not in self._libraries)
        return self._loaded + sum(absent)

    def run(self) -> float:
        """Outputs come back to the host, so a device has finished too."""
        start = time.perf_counter()
        self._session.run(self._feeds)
        return time.perf_counter() - start

    def memory(self) -> tuple[int, int, int]:
        """The first three fields of a `Measurement`."""
        peak = _status("VmHWM")
        process_peak = max(self._loading_peak, peak)
        if self._gpu:
            return self._loaded, self._gpu.taken() - self._before, process_peak
        paged_in = _status("RssFile") - self._mapped
        return self._loaded + paged_in, peak - self._before - paged_in, process_peak


def _status(field: str) -> int:
    lines = (_PROCESS / "status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def _resident() -> int:
    with contextlib.suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)
    return _status("VmRSS")


def _mapped_files() -> dict[str, int]:
    """The bytes of each mapping of a file that are not paged in yet, by its address range."""
    absent: dict[str, int] = {}
    mapping = None
    for line in (_PROCESS / "smaps").read_text(errors="replace").splitlines():
        key, *rest = line.split()
        if not key.endswith(":"):
            mapping = key if len(rest) > 4 and rest[4].startswith("/") else None
        elif mapping and key in ("Size:", "Rss:"):
            sign = 1 if key == "Size:" else -1
            absent[mapping] = absent.get(mapping, 0) + sign * int(rest[0]) * 1024
    return absent
