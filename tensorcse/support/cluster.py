"""Jobs on a Dask cluster. Dask itself would wait for ever for a worker that never comes."""

import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Executor, Future
from contextlib import contextmanager, suppress
from typing import Any

import distributed

from tensorcse.errors import InputError, TensorcseError
from tensorcse.support.text import one_line

_ANSWER_SECONDS = 10
_PATIENCE_SECONDS = 30.0  # time for a worker to start, or to be restarted
_POLL_SECONDS = 1.0
_RESUME = "run the command again to resume"


@contextmanager
def connect(address: str) -> Iterator[Executor]:
    with _without_logs():
        try:
            client = distributed.Client(address, timeout=_ANSWER_SECONDS, set_as_default=False)
        except Exception as error:  # what answers there may be anything
            raise InputError(
                f"no Dask scheduler answers at {address!r}: {one_line(error)}"
            ) from error
        try:
            yield _Cluster(client, address)
        finally:
            with suppress(OSError, CancelledError):  # a lost scheduler takes no leave
                client.close(_ANSWER_SECONDS)


class _Cluster(Executor):
    def __init__(self, client: Any, address: str) -> None:
        self._client, self._name = client, f"the Dask cluster at {address!r}"

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Future[Any]:
        with self._reporting():
            return _Job(self, self._client.submit(function, *arguments, pure=False, **named))

    def outcome(self, future: Any) -> Any:
        worker_seen = time.monotonic()
        with self._reporting():
            while True:
                with suppress(TimeoutError):
                    if (error := future.exception(_POLL_SECONDS)) is not None:
                        break
                    return future.result(_PATIENCE_SECONDS)  # its worker may be lost even now
                if self._has_workers():
                    worker_seen = time.monotonic()
                elif time.monotonic() - worker_seen > _PATIENCE_SECONDS:
                    raise TensorcseError(
                        f"{self._name} has had no workers for {_PATIENCE_SECONDS:g} s; "
                        f"start some with `dask worker`, and {_RESUME}"
                    )
        if isinstance(error, distributed.KilledWorker):
            raise TensorcseError("one job killed several workers in a row") from error
        if isinstance(error, TensorcseError):
            raise error
        raise TensorcseError(f"a job failed on {self._name}: {one_line(error)}") from error

    def _has_workers(self) -> bool:
        """`Client.nthreads`, with a limit for a scheduler that has fallen silent."""
        ask = self._client.scheduler.ncores
        return bool(self._client.sync(ask, callback_timeout=_PATIENCE_SECONDS))

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except TensorcseError:
            raise
        except Exception as error:  # a closed client fails in many ways
            raise TensorcseError(
                f"{self._name} was lost ({one_line(error) or type(error).__name__}); {_RESUME}"
            ) from error


class _Job(Future[Any]):
    def __init__(self, cluster: _Cluster, future: Any) -> None:
        super().__init__()
        self._cluster, self._future = cluster, future

    def result(self, timeout: float | None = None) -> Any:
        return self._cluster.outcome(self._future)


@contextmanager
def _without_logs() -> Iterator[None]:
    """The client logs a traceback for each failure that it also raises."""
    level = logging.root.manager.disable
    logging.disable()
    try:
        yield
    finally:
        logging.disable(level)
