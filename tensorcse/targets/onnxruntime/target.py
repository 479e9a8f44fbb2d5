"""An ONNX model in ONNX Runtime, as the driver sees it."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial

from tensorcse.cost import fitting
from tensorcse.cost.learned import LearnedCost
from tensorcse.cost.roofline import Roofline
from tensorcse.dialects.onnx.axes import OLDEST_OPSET
from tensorcse.ir.regions import has_sums
from tensorcse.onnx_files.model import OnnxModel
from tensorcse.plan.planner import Outcome, Planner
from tensorcse.plan.policies.base import Policy
from tensorcse.plan.problem import Problem
from tensorcse.targets.onnxruntime.problem import OnnxProblem, can_chunk
from tensorcse.targets.onnxruntime.running.bench import Bench, Feeds, Request
from tensorcse.targets.target import Measured, Target

_TRUST = 30.0  # this model's own measurements, against the cost model's prior
_WITH_SUMS = 2  # plans that come before those without


class OnnxTarget(Target[Outcome]):
    """`original` is the predicted need of the bench's model."""

    noise = 0.015

    def __init__(self, problem: OnnxProblem, bench: Bench, feeds: Feeds, original: int) -> None:
        self._problem, self._bench, self._feeds, self.original = problem, bench, feeds, original
        self._priced: Problem = problem
        self._planners: dict[tuple[Policy, bool], Planner] = {}

    def simulate(self, aim: float, policy: Policy, count: int = 1) -> list[Outcome]:
        """A sum in pieces rounds differently and may fail the check, so it is the last resort."""
        found = self._plans(aim, policy, count, may_sum=True)
        if not any(map(has_sums, found[0].state.regions)):
            return found
        plain = self._plans(aim, policy, count, may_sum=False)
        return plain if plain[0].predicted <= aim else [*found[:_WITH_SUMS], *plain][:count]

    def _plans(self, aim: float, policy: Policy, count: int, *, may_sum: bool) -> list[Outcome]:
        if (policy, may_sum) not in self._planners:
            (problem := copy.copy(self._priced)).may_sum = may_sum
            self._planners[policy, may_sum] = Planner(problem, policy)
        planner = self._planners[policy, may_sum]
        if not aim:
            return planner.leanest()[:count]
        return planner.promising(aim, count) if count > 1 else [planner.within(aim)]

    def lower(self, plan: Outcome) -> OnnxModel:
        return self._problem.export(plan.state)

    def measure(self, plans: Sequence[Outcome | None]) -> list[Measured | None]:
        requests = [
            Request("original", None, self.original)
            if plan is None
            else Request(repr(plan.key), partial(self.lower, plan), plan.predicted)
            for plan in plans
        ]
        return self._bench.run(requests, self._feeds)

    def ceiling(self, original: int) -> float:
        """What cannot be told from the original's need by measuring."""
        return original + max(self.noise * original, 1 << 20)

    def learn(self, seconds: Mapping[Outcome, float]) -> bool:
        prior, timing = self._problem.cost, self._problem.timing
        assert isinstance(prior, LearnedCost | Roofline)
        if len(seconds) < 3:
            return False
        plans = [fitting.Timed(timing.runs(plan.state), each) for plan, each in seconds.items()]
        cost = fitting.fit([fitting.Trial(plans, _TRUST)], prior, 0, steps=200)
        self._priced, self._planners = self._problem.priced_by(cost), {}
        return True

    def obstacle(self, plan: Outcome) -> str:
        module, text = self._problem.runtime.module, plan.largest_tensor()
        unranked = [
            repr(p.name) for p in module.main.params if p.type.dtype and p.type.shape is None
        ]
        if not can_chunk(module):
            text += (
                f"; computing in pieces needs opset {OLDEST_OPSET} or later, so convert the model"
            )
        elif unranked:
            text += (
                f"; planning needs the rank of {', '.join(unranked)}, so declare it in the model"
            )
        return text
