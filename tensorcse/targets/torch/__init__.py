"""PyTorch: its own kernels, and Inductor."""

PLANNING_OPTIONS = ("memory_budget", "policy", "capture")
"""Those of a backend's options that shape a plan."""
