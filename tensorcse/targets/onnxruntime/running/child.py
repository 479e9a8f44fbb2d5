"""A process for ONNX Runtime, where a model may crash, hang or use up the memory.

It is a plain subprocess, since `multiprocessing` would run the user's script again.
"""

import os
import pickle
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Self

from tensorcse.errors import TensorcseError
from tensorcse.targets.onnxruntime.running import cgroups, time_limits
from tensorcse.targets.onnxruntime.running.child_main import GREETING, send

_START = (
    f"import sys; sys.path[:] = sys.argv[1:]; from {__package__}.child_main import serve; serve()"
)
_POLL_SECONDS = 0.1
_FILL_RATE = 16 << 30  # the bytes that a process may touch in a second


class ChildError(TensorcseError):
    """A call did not come to its end."""


class CrashError(ChildError):
    """The process ended by itself, as in a trap or an abort."""


class TimeLimitError(ChildError):
    """The process was stopped."""


class OutOfMemoryError(ChildError):
    """An allocation failed, or the process was killed, or stopped short of a container's limit."""


class Child:
    """Holds one object, such as a session, in another process. Use it in a `with`.

    Functions go by name, and arguments and results by value. If the process has ended, the next
    call starts another, and builds the object again.

    Attributes:
        seconds: How long the last call took.
    """

    def __init__(self) -> None:
        self._process: _Process | None = None
        self._build: Callable[[], object] = object
        self.seconds = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def hold(self, build: Callable[[], object]) -> None:
        """Replace the object with `build()`."""
        self._build = build
        self._ask((True, build, ()), time_limits.for_finite_work())

    def call[T](self, method: Callable[..., T], *arguments: object, limit: float) -> T:
        """`method(held, *arguments)`, within `limit` seconds."""
        if self._process is None:
            self.hold(self._build)
        result: T = self._ask((False, method, arguments), limit)
        return result

    def _ask(self, request: object, limit: float) -> Any:
        start = time.monotonic()
        try:
            self._process = self._process or _Process()
            answer = self._process.ask(request, limit)
        except BaseException:
            self._stop()
            raise
        self.seconds = time.monotonic() - start
        if isinstance(answer, MemoryError):
            self._stop()  # its allocator would keep all that it had taken
            raise OutOfMemoryError("ONNX Runtime ran out of memory")
        if isinstance(answer, TensorcseError):
            raise answer
        return answer

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.kill()


class _Process:
    """Threads tend the pipes, so that the caller is free to watch, and to take a signal."""

    def __init__(self) -> None:
        path = [entry for entry in sys.path if isinstance(entry, str)]
        path.append(str(Path(__file__).parents[4]))  # finds us even after a change of directory
        try:
            self._popen: Any = subprocess.Popen(
                [sys.executable, "-c", _START, *path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env={"ORT_DISABLE_TELEMETRY": "1", **os.environ},  # it would report on the model
            )
        except OSError as error:
            raise TensorcseError(f"no process for ONNX Runtime can be started: {error}") from error
        self._threads, self._greeted = ThreadPoolExecutor(2), False
        self._last_line = self._threads.submit(_last_line, self._popen.stderr)

    def ask(self, request: object, limit: float) -> Any:
        exchange = self._threads.submit(self._exchange, request)
        self._watch(exchange, limit)
        try:
            return exchange.result()
        except EOFError, OSError, pickle.UnpicklingError:
            raise self._cause_of_death() from None

    def kill(self) -> None:
        self._popen.kill()
        self._threads.shutdown()
        with suppress(OSError), self._popen:  # closes the pipes; half a request cannot be flushed
            self._popen.wait()

    def _exchange(self, request: object) -> Any:
        send(request, self._popen.stdin)
        if not self._greeted:
            self._greeted = any(line.endswith(GREETING) for line in self._popen.stdout)
        return pickle.load(self._popen.stdout)

    def _watch(self, exchange: Future[Any], limit: float) -> None:
        """The kernel may answer a container's lack of memory by killing all that runs in it."""
        room, waited = cgroups.Room(self._popen.pid), 0.0
        while not exchange.done():
            if (left := room.left()) <= 0:
                raise OutOfMemoryError(f"ONNX Runtime ran out of memory; {cgroups.ADVICE}")
            if waited > limit:
                raise TimeLimitError(
                    f"ONNX Runtime did not finish within {limit:g} s "
                    f"(set {time_limits.VARIABLE} to wait longer)"
                )
            # Counted in pauses, so that the time for which a job is suspended is left out.
            waited += (pause := min(max(left / _FILL_RATE, 0.002), _POLL_SECONDS))
            wait([exchange], pause)

    def _cause_of_death(self) -> ChildError:
        status = self._popen.wait()
        if status < 0 and -status == signal.SIGKILL:
            return OutOfMemoryError("ONNX Runtime was killed, most likely for its memory")
        words = self._last_line.result()
        if "MemoryError" in words or "bad_alloc" in words:
            return OutOfMemoryError("ONNX Runtime ran out of memory")
        how = signal.strsignal(-status) if status < 0 else f"status {status}"
        return CrashError(f"ONNX Runtime crashed ({how}{words and ': '}{words})")


def _last_line(pipe: IO[bytes] | None) -> str:
    return b"".join(deque(pipe or (), 1)).decode(errors="replace").strip()[-120:]
