"""Fixtures of every test that uses PyTorch."""

from collections.abc import Iterator

import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_compiler() -> Iterator[None]:
    torch.compiler.reset()
    torch.manual_seed(0)
    yield


@pytest.fixture
def cuda_kernels() -> Iterator[None]:
    from tests.support.cuda_kernels import on_cpu

    with on_cpu():
        yield


@pytest.fixture(autouse=True)
def no_fallback(monkeypatch):
    """An error of ours fails the test, even where warnings are ignored."""

    def fail(error):
        raise error

    monkeypatch.setattr("tensorcse.backend._report_failure", fail)
