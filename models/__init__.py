"""Real workloads for tests, benchmarks and training.

- `models.onnx_models.ONNX_MODELS`: ONNX files, downloaded or exported on first use.
- `models.torch_models.TORCH_MODELS`: stock PyTorch architectures with random weights.
- `models.repeated_work.REPEATED_WORK`: PyTorch code that repeats work, and its twin shared by hand.

Each has inputs at every size in `models.sizes.SIZES`. `python -m models` fills the ONNX cache.
`models.gpu_workloads.WORKLOADS` are small models around CUDA's own kernels, each with a budget.
"""
