"""A Dask cluster that fails gives an error for the user."""

import time

import pytest
from distributed import LocalCluster

from tensorcse.errors import TensorcseError
from tensorcse.support import cluster
from tensorcse.support.executors import executor


@pytest.fixture
def workerless(monkeypatch):
    monkeypatch.setattr(cluster, "_POLL_SECONDS", 0.05)
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp://"}
    with LocalCluster(n_workers=0, processes=False, **settings) as local:
        yield local


def test_no_workers(workerless, monkeypatch):
    monkeypatch.setattr(cluster, "_PATIENCE_SECONDS", 1)
    with (
        executor(workerless.scheduler_address) as pool,
        pytest.raises(TensorcseError, match="has had no workers"),
    ):
        list(pool.map(abs, [-1]))


def test_a_late_worker_is_waited_for_and_its_errors_are_named(workerless):
    with executor(workerless.scheduler_address) as pool:
        job = pool.submit(abs, -1)
        workerless.scale(1)
        assert job.result() == 1
        with pytest.raises(TensorcseError, match=r"a job failed .* No module named 'absent'"):
            pool.submit(__import__, "absent").result()


def test_a_lost_scheduler(workerless):
    with executor(workerless.scheduler_address) as pool:
        job = pool.submit(time.sleep, 0)
        workerless.close()
        with pytest.raises(TensorcseError, match="was lost"):
            job.result()
