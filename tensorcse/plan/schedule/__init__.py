"""Reordering and rematerialization: which kernel runs when, and how often."""
