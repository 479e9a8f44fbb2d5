"""PyTorch: its own kernels, and Inductor."""
