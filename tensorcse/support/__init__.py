"""Plumbing: stored documents, atomic files, executors, and PyTorch's private names."""
