"""Policies: which viable move to take, or to stop."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from tensorcse.plan.options import Features


class Policy(Protocol):
    def choose(self, moves: Sequence[Features], target: float) -> int | None:
        """The index of a move, or None to leave this crowded slot as it is."""


class Heuristic:
    """Of the moves that reach the target, the most relief for its time; else the leanest."""

    def choose(self, moves: Sequence[Features], target: float) -> int | None:
        if not moves:
            return None
        enough = max(target, 1.02 * min(move.peak for move in moves))
        fitting = [index for index, move in enumerate(moves) if move.peak <= enough]
        return max(fitting, key=lambda index: moves[index].relief / moves[index].seconds)
