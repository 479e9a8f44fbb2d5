"""Where independent jobs run: in local processes, or on a Dask cluster."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor
from contextlib import AbstractContextManager, contextmanager

from tensorcse.errors import InputError, TensorcseError


@contextmanager
def executor(cluster: str | None, workers: int | None = None) -> Iterator[Executor]:
    with _on_cluster(cluster) if cluster else _local(workers) as found:
        yield found


@contextmanager
def _local(workers: int | None) -> Iterator[Executor]:
    context = multiprocessing.get_context("spawn")  # a runtime's threads do not survive a fork
    pool = ProcessPoolExecutor(workers, context, _become_worker)
    try:
        yield pool
    except BrokenExecutor as error:
        raise TensorcseError("a worker was killed; run the command again to resume") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _become_worker() -> None:
    """It leaves Ctrl-C to its parent, and does not outlive one that is killed."""

    def follow() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # the processes fill the cores already
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=follow, daemon=True).start()


def _on_cluster(address: str) -> AbstractContextManager[Executor]:
    try:
        from tensorcse.support.cluster import connect
    except ModuleNotFoundError as error:
        raise InputError("--cluster needs the 'cluster' extra of tensorcse") from error
    return connect(address)
