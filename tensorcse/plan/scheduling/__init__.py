"""Reordering and recomputation of a graph's nodes to meet a memory budget."""

from tensorcse.plan.scheduling.dag import Dag, peak
from tensorcse.plan.scheduling.solver import QUICK_EFFORT, relieve, search

__all__ = ["QUICK_EFFORT", "Dag", "peak", "relieve", "search"]
