"""The `tensorcse` command: how it starts, and how it ends."""

import gc
import io
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

import click

from tensorcse.cli.commands import tensorcse
from tensorcse.errors import BudgetError, CheckError, TensorcseError
from tensorcse.support.text import printable

CHECK_FAILED, BAD_INPUT, OVER_BUDGET, INTERRUPTED = 1, 2, 3, 128 + signal.SIGINT


def main() -> NoReturn:
    """Run as a whole process."""
    # A graph is many small objects that live to the end, so collecting finds nothing to free.
    gc.disable()
    # Unwinding removes a half-written output's hidden folder.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    status = run(sys.argv[1:])
    gc.freeze()  # or the interpreter would collect once more on its way out
    sys.exit(status)


def run(arguments: Sequence[str]) -> int:
    """Returns the exit status."""
    try:
        return tensorcse.main(arguments or ["--help"], "tensorcse", standalone_mode=False) or 0
    except click.ClickException as error:
        return _fail(error.format_message(), BAD_INPUT)
    except BudgetError as error:
        return _fail(str(error), OVER_BUDGET)
    except TensorcseError as error:
        return _fail(str(error), CHECK_FAILED if isinstance(error, CheckError) else BAD_INPUT)
    except MemoryError:
        return _fail("this machine has too little memory for that", BAD_INPUT)
    except OSError as error:
        subject = f"{error.filename}: " if error.filename else ""
        return _fail(f"{subject}{error.strerror or error}", BAD_INPUT)
    except click.Abort:
        return _fail("interrupted", INTERRUPTED)


def _fail(message: str, status: int) -> int:
    click.echo(f"tensorcse: error: {printable(message)}", err=True)
    return status
