"""The driver as `torch.compile`, `optimize` and `tune` use it on a PyTorch program."""
