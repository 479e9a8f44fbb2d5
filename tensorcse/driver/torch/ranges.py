"""Fits a PyTorch graph into a budget, for a range of sizes where they are dynamic."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from tensorcse.cost import profiles
from tensorcse.driver.torch.traffic import Sizes, Span
from tensorcse.ir.program import Function, Module, boundary_of
from tensorcse.ir.sample import Sample
from tensorcse.plan import envelope
from tensorcse.plan.bisection import Bisection
from tensorcse.plan.budget import Budget
from tensorcse.plan.envelope import Formula
from tensorcse.plan.planner import Outcome, Planner
from tensorcse.plan.policies.base import Policy
from tensorcse.plan.problem import Problem
from tensorcse.plan.state import State
from tensorcse.plan.training import TrainingPlanner
from tensorcse.targets.torch.eager.runtime import EagerRuntime
from tensorcse.targets.torch.traced_numbers import Number, TracedNumbers

MakeRuntime = Callable[[Module, Sample], EagerRuntime]

_MOST_TRAINING_PIECES = 16  # each rewrites the sums of its region
_SAME_NEED = 1.02
_STOCK_ERROR = 1.25  # left alone, a runtime may need this much more than predicted
_PROBED = 32 << 20  # a kernel that makes more is measured only if the budget would hold that
_LEAST_PROBED_SHARE = 1 / 16  # of the original's need, where the budget names no size
_LEAST_SERVES = 16  # times the need that it was made for


@dataclass
class Fit:
    """A plan, and what it promises. Figures are for the call at hand, unless they are symbolic.

    Attributes:
        limit: None where the least was asked for.
        used: The share of the limit that the plan takes at the sizes that it was made for.
        is_stock: The runtime is to be left alone, since that does as well.
        allowed: The limit at any sizes, if the plan meets it.
        guards: The plan may serve the sizes at which they all hold.
    """

    outcome: Outcome
    runtime: EagerRuntime
    original: int
    limit: int | None
    used: float = 1.0
    is_stock: bool = False
    allowed: Number | None = None
    guards: list[bool | torch.SymBool] = field(default_factory=list)

    @property
    def is_met(self) -> bool:
        return self.limit is None or self.outcome.predicted <= self.limit


@dataclass
class Request:
    """Attributes:

    original: What the budget's percentage refers to, and what no plan may need more than.
    programs: Gives those with its results that may be planned, the plainest first.
    share: Of the budget, to aim at.
    plain_share: What the user's program needs without us, as a share of the original's need.
    """

    module: Module
    original: Function
    programs: Callable[[Sample], Sequence[Function]]
    runtime: MakeRuntime
    budget: Budget
    policy: Policy
    sizes: Sizes | None = None
    share: float = 1.0
    plain_share: float = 1.0

    @cached_property
    def numbers(self) -> TracedNumbers:
        return TracedNumbers(self.original)


def fit(request: Request) -> Fit:
    """The plan for the widest range that the budget allows."""
    sizes, numbers = request.sizes, request.numbers
    now = _Search(request, Span({}, {}))
    if sizes is None or not numbers:
        return now.fit()
    for span in sizes.spans(needs_no_plan=now.needs_no_plan):
        search = _Search(request, span)
        if span.largest == sizes.now or not search.is_worthwhile():
            continue
        found = search.fit()
        at_hand = now.predict(found)
        if now.limit is None or at_hand <= now.limit:
            return search.guarded(found, at_hand, now)
    found = now.fit()
    return now.guarded(found, found.outcome.predicted, now)


class _Search:
    """For one span of sizes."""

    def __init__(self, request: Request, span: Span) -> None:
        self._request, budget = request, request.budget
        self._sample = sample = request.numbers.sample(span.largest)
        self._runtime = runtime = request.runtime(request.module, sample)
        self._is_training = boundary_of(request.original) is not None
        if self._is_training:
            runtime.most_pieces = _MOST_TRAINING_PIECES
        # In inference, pieces may overlap, so a short axis only wastes time.
        is_now = request.sizes is None or span.shortest in ({}, request.sizes.now)
        if request.sizes is not None:
            runtime.shortest = request.numbers.sample(span.shortest)
        runtime.may_overlap = is_now and not self._is_training
        runtime.largest_probed = _PROBED
        self.need = runtime.unplanned_memory(request.original, sample)
        self.limit = None if budget.is_least else budget.in_bytes(self.need)
        if self.limit is not None and request.sizes is not None and request.numbers:
            # A percentage refers to the largest call so far.
            self.limit = max(self.limit, request.sizes.allowed)

    @cached_property
    def _bisection(self) -> Bisection:
        request, runtime = self._request, self._runtime
        problems = [Problem(each, runtime, self._sample) for each in request.programs(self._sample)]
        if self._is_training and is_rank():
            for problem in problems:  # so that ranks on different machines agree
                problem.cost = profiles.default(runtime.name, runtime.device)
        # Only now, so that the moves do not depend on the budget.
        runtime.largest_probed = max(_PROBED, self.limit or int(self.need * _LEAST_PROBED_SHARE))
        self.need = runtime.unplanned_memory(request.original, self._sample)
        kind = TrainingPlanner if self._is_training else Planner
        return Bisection([kind(problem, request.policy) for problem in problems])

    @cached_property
    def stock(self) -> list[Formula]:
        """The original's need at any sizes."""
        state = State.initial(Problem(self._request.original, self._runtime, self._sample))
        return envelope.envelope(state, self.need, self._runtime.largest_piece)

    @property
    def _ceiling(self) -> int:
        return int(self.need * self._request.plain_share)

    @property
    def _has_stock(self) -> bool:
        """Whether leaving the runtime alone differs from a plan with no moves."""
        return self._runtime.always_lowers or self._request.plain_share < 1

    @property
    def _aim(self) -> float:
        room = (self.limit or 0) * self._runtime.margin * self._request.share
        return min(room, _SAME_NEED * self._ceiling)

    @property
    def _is_loose(self) -> bool:
        room = (self.limit or 0) * self._request.share
        return self._has_stock and _STOCK_ERROR * self._ceiling <= room

    @property
    def needs_no_plan(self) -> bool:
        return self._ceiling <= self._aim

    def is_worthwhile(self) -> bool:
        bisection = self._bisection
        if self.limit is None:
            return bisection.within(0).predicted < self.need
        return self._is_loose or bisection.reaches(self._aim)

    def fit(self) -> Fit:
        bisection, runtime = self._bisection, self._runtime
        outcome = bisection.within(float("inf") if self._is_loose else self._aim)
        is_stock = self._is_loose or (
            self._has_stock and outcome.predicted > _SAME_NEED * self._ceiling
        )
        if is_stock:
            outcome = Outcome(bisection.within(float("inf")).state, self._ceiling)
        found = Fit(outcome, runtime, self.need, self.limit, is_stock=is_stock)
        if self.limit is not None and found.is_met:
            found.used, found.allowed = outcome.predicted / max(self.limit, 1), self.limit
        return found

    def predict(self, found: Fit) -> int:
        """What a plan for other sizes needs at these."""
        if found.is_stock:
            return self._ceiling
        self._runtime.largest_probed = found.runtime.largest_probed
        return self._runtime.working_memory(found.outcome.state.planned(), self._sample)

    def guarded(self, found: Fit, at_hand: int, now: _Search) -> Fit:
        """With the figures of the call at hand, and kept to the sizes that it holds for."""
        request, numbers, outcome = self._request, self._request.numbers, found.outcome
        found = replace(found, outcome=Outcome(outcome.state, at_hand))
        found.original, found.limit = now.need, now.limit
        stock = numbers.nbytes(self.stock[0]) if self.stock else 0
        if found.allowed is None or now.limit is None:
            found.guards = [stock <= _LEAST_SERVES * self.need]
            return found
        found.allowed = now.limit
        if (fraction := request.budget.fraction) is not None and self.stock:
            share = {key: fraction * n for key, n in self.stock[0].items()}
            found.allowed = torch.sym_max(now.limit, numbers.nbytes(share))
        assert self.limit is not None
        room = self._runtime.margin * request.share / (_STOCK_ERROR if found.is_stock else 1)
        need = min(outcome.predicted / max(room, 1e-9), self.limit / envelope.SLACK)
        formulas = envelope.envelope(outcome.state, int(need), self._runtime.largest_piece)
        # The call at hand was predicted to fit, which counts for more than a formula.
        least = int(envelope.evaluate(formulas, now._sample) * envelope.SLACK) + 1
        bound = torch.sym_max(found.allowed, least) if least > now.limit else found.allowed
        found.guards = [numbers.nbytes(formula) <= bound for formula in formulas]
        return found


def is_rank() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()
