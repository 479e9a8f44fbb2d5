"""Time and peak memory of a whole process."""

import compileall
import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import tensorcse

# A child inherits its parent's peak memory, so a small process in between does the measuring.
_LAUNCHER = """
import json, resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
seconds = time.perf_counter() - start
print(json.dumps([status, seconds, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024]))
"""
TENSORCSE = str(Path(sys.executable).with_name("tensorcse"))


class Usage(NamedTuple):
    status: int
    seconds: float
    peak_mib: float


def measure(command: list[str], repeats: int = 1) -> Usage:
    """The fastest of several runs."""
    # pip has compiled the peers. In a checkout that writes no bytecode, we would compile each time.
    compileall.compile_dir(Path(tensorcse.__file__).parent, quiet=1)
    launch = [sys.executable, "-S", "-c", _LAUNCHER, *command]
    runs = (subprocess.run(launch, capture_output=True, check=True) for _ in range(repeats))
    return min((Usage(*json.loads(run.stdout)) for run in runs), key=lambda usage: usage.seconds)
