"""The far end of a `Child`: it takes calls from stdin, and answers on stdout."""

import ctypes
import os
import pickle
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any, BinaryIO, NoReturn

from tensorcse.errors import TensorcseError

GREETING = b"tensorcse answers\n"
"""Whatever comes before it was printed while Python started."""

_PR_SET_PDEATHSIG = 1


def send(message: object, pipe: BinaryIO) -> None:
    pickle.dump(message, pipe, protocol=5)  # this one streams an array without copying it
    pipe.flush()


def serve() -> NoReturn:
    """A request is a function and its arguments, and whether to hold on to what it returns."""
    _become_expendable()
    calls, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # libraries print
    answers.write(GREETING)
    answers.flush()
    requests = SimpleQueue[Any]()
    threading.Thread(target=_listen, args=(calls, requests), daemon=True).start()
    held: list[object] = []
    while True:
        send(_answer(held, *requests.get()), answers)


def _answer(held: list[object], holds: bool, function: Any, arguments: tuple[Any, ...]) -> object:
    """An error is returned like a result."""
    try:
        if not holds:
            return function(*held, *arguments)
        held.clear()  # first, so that two models are never in memory at once
        held.append(function(*arguments))
    except (TensorcseError, MemoryError) as error:
        return error
    return None


def _listen(calls: BinaryIO, requests: SimpleQueue[Any]) -> NoReturn:
    """The pipe closes when the parent dies. That ends this process, even within a call."""
    try:
        while True:
            requests.put(pickle.load(calls))
    except Exception as error:
        print(repr(error), file=sys.stderr, flush=True)
    finally:
        os._exit(1)


def _become_expendable() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C ends
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        # `_listen` cannot run while a library holds the interpreter's lock.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        with suppress(OSError):  # if memory runs out, this process is the one to go
            Path("/proc/self/oom_score_adj").write_text("1000")
