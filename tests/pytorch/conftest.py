from collections.abc import Iterator

import pytest

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def fresh_compiler() -> Iterator[None]:
    torch.compiler.reset()
    torch.manual_seed(0)
    yield


@pytest.fixture
def cuda_kernels() -> Iterator[None]:
    from tests.pytorch.cuda_kernels import on_cpu

    with on_cpu():
        yield
