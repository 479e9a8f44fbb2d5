"""What a policy is, and those that have no weights."""

import random
from collections.abc import Callable, Sequence
from pathlib import Path

from tensorcse.errors import InputError
from tensorcse.ir.program import Binding
from tensorcse.ir.sample import Sample
from tensorcse.passes.cse import MayMerge
from tensorcse.plan.decisions import Choice, Decision
from tensorcse.plan.options import Features

_NO_TIME = 1e-6


class Policy:
    """A search overrides `finish`; anything else, `choose`."""

    name = ""
    guarded = False
    """Whether the heuristic's plans stay candidates, so that no budget is lost to it."""
    may_merge: Callable[[int, int], bool] | None = None
    """A fixed rule in place of planning what to share: of the bytes, and the steps held longer."""

    def choose(self, decision: Decision) -> Choice:
        raise NotImplementedError

    def finish(self, decision: Decision) -> Decision:
        while not decision.done:
            decision = decision.after(self.choose(decision), keep=False)
        return decision

    def merging(self, sample: Sample) -> MayMerge | None:
        """Its rule, for the simplifier. Sizes always merge: equal shapes are proven by that."""
        if (rule := self.may_merge) is None:
            return None

        def may_merge(binding: Binding, longer: int) -> bool:
            tensors = [var for var in binding.defines() if var.type.contents is None]
            return not tensors or rule(sum(map(Sample(sample.values).nbytes, tensors)), longer)

        return may_merge

    def use(self, weights: Path) -> None:
        raise InputError(f"the policy {self.name!r} has no weights to take from {weights}")

    def identity(self) -> str:
        """Changes with all that changes its choices, for caches."""
        return self.name


class Heuristic(Policy):
    """Of the moves that reach the target, the most relief for its time; else the leanest."""

    name = "heuristic"

    def choose(self, decision: Decision) -> Choice:
        moves = [option.features for option in decision.options]
        return max(
            fitting(moves, decision.target),
            key=lambda index: moves[index].relief / max(moves[index].seconds, _NO_TIME),
            default=None,
        )


def fitting(moves: Sequence[Features], target: float) -> list[int]:
    enough = max(target, 1.02 * min((move.peak for move in moves), default=0))
    return [index for index, move in enumerate(moves) if move.peak <= enough]


class Random(Policy):
    """Any viable move. The seed and the place decide which, so that plans repeat."""

    def __init__(self, seed: int = 0) -> None:
        self._seed = seed

    def choose(self, decision: Decision) -> Choice:
        rng = random.Random(f"{self._seed} {decision.slot} {decision.rounds} {decision.target:.0f}")
        return rng.randrange(len(decision.options)) if decision.options else None
