"""The script that `measuring` starts: one JSON request on stdin, one JSON answer on stdout.

It imports nothing of tensorcse, so that the process holds only what a user's would.
"""

import contextlib
import ctypes
import json
import sys
from pathlib import Path

_PROCESS = Path("/proc/self")
_RUNS = 3
_THREADS = 2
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


def _measure(model: str, feed_files: dict[str, str] | None) -> dict[str, int | str]:
    import numpy as np
    import onnxruntime

    feeds = {name: np.load(file) for name, file in (feed_files or {}).items()}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = _THREADS
    options.log_severity_level = _FATAL_ONLY
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    libraries = _mapped_files()
    empty = _resident()
    try:
        session = onnxruntime.InferenceSession(
            model, options, providers=["CPUExecutionProvider"], enable_fallback=False
        )
        before, mapped = _resident(), _status("RssFile")
        if feed_files is None:
            weights = sum(n for key, n in _mapped_files().items() if key not in libraries)
            return {"loaded": before - empty + weights, "rise": 0}
        (_PROCESS / "clear_refs").write_text("5")  # resets the high-water mark
        for _ in range(_RUNS):
            session.run(None, feeds)
    except OSError:
        raise
    except Exception as error:  # its exception classes have no narrower base in common
        return {"refusal": " ".join(f"{type(error).__name__}: {error}".split())}
    paged_in = _status("RssFile") - mapped
    return {"loaded": before - empty + paged_in, "rise": _status("VmHWM") - before - paged_in}


def main() -> None:
    request = json.load(sys.stdin)
    sys.path[:] = request["search_path"]
    with contextlib.suppress(OSError):  # if memory runs out, this process is the one to go
        (_PROCESS / "oom_score_adj").write_text("1000")
    print("\n" + json.dumps(_measure(request["model"], request["feeds"])))


if __name__ == "__main__":
    main()
