"""Rewrites of the IR, each written once for every dialect."""
