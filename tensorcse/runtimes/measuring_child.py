"""The script that `measuring` starts: one JSON request on stdin, one JSON answer on stdout.

It imports nothing of tensorcse, so that the process holds only what a user's would.
"""

import contextlib
import ctypes
import json
import os
import sys
import time
from pathlib import Path

_PROCESS = Path("/proc/self")
_RUNS = 3
_TIMED_SECONDS, _MOST_TIMED = 1.2, 50
_FATAL_ONLY = 4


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


def _on_gpu() -> int:
    """This process's device memory. In a container NVML knows it by another number."""
    import pynvml

    pynvml.nvmlInit()
    gpus = [pynvml.nvmlDeviceGetHandleByIndex(i) for i in range(pynvml.nvmlDeviceGetCount())]
    users = (user for gpu in gpus for user in pynvml.nvmlDeviceGetComputeRunningProcesses(gpu))
    own = sum(user.usedGpuMemory or 0 for user in users if user.pid == os.getpid())
    return own or sum(pynvml.nvmlDeviceGetMemoryInfo(gpu).used for gpu in gpus)


def _measure(
    model: str, feed_files: dict[str, str] | None, threads: int, device: str, timed: bool
) -> dict[str, object]:
    import numpy as np
    import onnxruntime

    provider = f"{device.upper()}ExecutionProvider"
    if provider not in onnxruntime.get_available_providers():
        return {"missing": "it needs the 'onnxruntime-gpu' extra of tensorcse"}
    feeds = {name: np.load(file) for name, file in (feed_files or {}).items()}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _FATAL_ONLY
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    held = _resident if device == "cpu" else _on_gpu
    libraries, empty = _mapped_files(), held()

    def run() -> float:
        """Outputs come back to the host, so a device has finished too."""
        start = time.perf_counter()
        session.run(None, feeds)
        return time.perf_counter() - start

    try:
        session = onnxruntime.InferenceSession(
            model, options, providers=[provider], enable_fallback=False
        )
        if provider not in session.get_providers():
            return {"missing": "ONNX Runtime finds no GPU, or not the CUDA libraries that it needs"}
        before, mapped, loading = held(), _status("RssFile"), _status("VmHWM")
        if feed_files is None:
            weights = sum(n for key, n in _mapped_files().items() if key not in libraries)
            return {"loaded": before - empty + weights, "working": 0}
        (_PROCESS / "clear_refs").write_text("5")  # resets the high-water mark
        seconds = [run() for _ in range(_RUNS)][-1:]  # the first two grow the arena
        peak, paged_in = _status("VmHWM"), (_status("RssFile") - mapped) * (device == "cpu")
        rise = (peak if device == "cpu" else held()) - before - paged_in
        while timed and (
            len(seconds) < 2 or (sum(seconds) < _TIMED_SECONDS and len(seconds) < _MOST_TIMED)
        ):
            seconds.append(run())
    except OSError:
        raise
    except Exception as error:  # its exception classes have no narrower base in common
        return {"refusal": " ".join(f"{type(error).__name__}: {error}".split())}
    memory = {"loaded": before - empty + paged_in, "working": rise}
    return {**memory, "process_peak": max(loading, peak), "seconds": seconds}


def main() -> None:
    sys.path[:], request = json.load(sys.stdin)
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    with contextlib.suppress(OSError):  # if memory runs out, this process is the one to go
        (_PROCESS / "oom_score_adj").write_text("1000")
    print("\n" + json.dumps(_measure(**request)))


if __name__ == "__main__":
    main()
