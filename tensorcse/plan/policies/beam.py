"""Beam search, ranked by the cost so far plus the learned value of the rest."""

import heapq
from collections import Counter
from typing import NamedTuple

from tensorcse.cost.network import Vector
from tensorcse.plan.decisions import Choice, Decision, Preview
from tensorcse.plan.policies.learned import Learned, Weights

_FULL_WIDTH_SLOTS = 800  # longer programs get a narrower beam, which bounds the extra steps


class _Branch(NamedTuple):
    estimate: float
    preview: Preview
    last: int
    parent: Decision
    choice: Choice


class Beam(Learned):
    """The least advanced branch goes first, so that branches meet and only the best go on.

    A branch is applied only when its turn comes.
    """

    def __init__(self, weights: Weights | None = None, width: int = 4, per_place: int = 2) -> None:
        super().__init__(weights)
        self._width, self._per_place = width, per_place

    def finish(self, decision: Decision) -> Decision:
        outlook = self.weights.outlook(decision.task)
        width = min(self._width, 1 + _FULL_WIDTH_SLOTS * (self._width - 1) // (1 + len(outlook)))
        branches: list[_Branch] = []
        ends: list[Decision] = []
        while True:
            if decision.done:
                ends.append(decision)
            else:
                favourite = self.choose(decision)
                new = [_branch(decision, choice, outlook) for choice in decision.choices]
                kept = self._best([*branches, *new], width)
                # The policy has learned of dead ends, which the value cannot see.
                branches = kept + [b for b in new if b.choice == favourite and b not in kept]
            if not branches:
                return min(ends, key=lambda end: end.cost)
            turn = min(branches, key=lambda branch: (branch.preview.slot, branch.estimate))
            branches.remove(turn)
            decision = turn.parent.after(turn.choice)

    def _best(self, branches: list[_Branch], width: int) -> list[_Branch]:
        """At one place, a dearer branch stays only if it leaves more slots untouched."""
        kept: list[_Branch] = []
        counts: Counter[tuple[int, int]] = Counter()
        earliest: dict[tuple[int, int], int] = {}
        for branch in heapq.nsmallest(8 * width, branches, key=lambda b: b.estimate):
            place = branch.preview.place
            if counts[place] < self._per_place and branch.last < earliest.get(place, 1 << 62):
                counts[place], earliest[place] = counts[place] + 1, branch.last
                kept.append(branch)
        return kept[:width]


def _branch(decision: Decision, choice: Choice, outlook: Vector) -> _Branch:
    preview = decision.preview(choice)
    last = decision.slot if choice is None else decision.options[choice].features.last
    return _Branch(preview.cost + float(outlook[preview.slot]), preview, last, decision, choice)
