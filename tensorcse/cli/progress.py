"""A status line for long work."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tensorcse.support.text import printable

QUIET_SECONDS = 1.0
_REFRESH_SECONDS, _LOG_SECONDS = 0.2, 10


@contextmanager
def progress(*, long: bool = False) -> Iterator[Callable[[str], None]]:
    """Gives a function that names the current step. Only a terminal shows each.

    Work that is `long` also leaves a line in a log now and then.
    """
    step, started, done = "", time.monotonic(), threading.Event()

    def set_step(text: str) -> None:
        nonlocal step
        step = printable(text)

    # On its own thread, so that the clock also moves within one long step.
    def draw() -> None:
        while long and not sys.stderr.isatty() and not done.wait(_LOG_SECONDS):
            print(f"[{time.monotonic() - started:.0f} s] {step}", file=sys.stderr, flush=True)
        if not sys.stderr.isatty() or done.wait(QUIET_SECONDS):
            return
        from tqdm import tqdm

        with tqdm(bar_format="{desc}", leave=False) as line:
            while not done.is_set():
                elapsed = tqdm.format_interval(time.monotonic() - started)
                line.set_description_str(f"[{elapsed}] {step}")
                done.wait(_REFRESH_SECONDS)

    thread = threading.Thread(target=draw)
    thread.start()
    try:
        yield set_step
    finally:
        done.set()
        thread.join()
