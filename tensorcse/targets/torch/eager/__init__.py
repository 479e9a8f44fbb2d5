"""PyTorch's own kernels, one operator at a time."""
