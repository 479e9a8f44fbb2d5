"""Choosing a plan by measuring it: the Pareto front, the fastest that fits, the largest input."""
