"""Reordering and recomputation of a graph's nodes to meet a memory budget."""

from tensorcse.plan.scheduling.dag import Dag, peak
from tensorcse.plan.scheduling.solver import search

__all__ = ["Dag", "peak", "search"]
