from tests.support.torch_fixtures import cuda_kernels, fresh_compiler, no_fallback  # noqa: F401
