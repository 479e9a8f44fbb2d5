"""`tensorcse.tune`: compiles a module under several budgets, and measures each in this process."""

import math
import time

from tensorcse.driver.trials import Trials
from tensorcse.driver.tuning import Tuner
from tensorcse.errors import BudgetError
from tensorcse.plan.budget import Budget
from tensorcse.report.tuning import Tuning
from tensorcse.targets.torch.target import TorchTarget, Variant


def tune_module(target: TorchTarget, budget: Budget | None, seconds: float) -> Tuning:
    deadline, trials = time.monotonic() + seconds, Trials(target, lambda _: None)
    with target.trying():
        original = trials.original()
        trials.measure(target.simulate(math.inf, target.policy))
        need = _predicted_need(trials, target) if original is None else original
        tuner = Tuner(trials, target.policy, may_keep_original=False)
        chosen = tuner.tune(budget, need, deadline)[0]
    assert chosen is not None
    tuning = tuner.result(chosen, has_budget=budget is not None)
    tuning.killed = target.killed
    tuning.report = max(chosen.reports, key=lambda report: report.nodes_before, default=None)
    return tuning


def _predicted_need(trials: Trials[Variant], target: TorchTarget) -> int:
    """Of an original that ran out of memory, from the first variant that does not."""
    for aim in (math.inf, 0):
        (variant,) = target.simulate(aim, target.policy)
        if (need := trials.need(variant)) < math.inf:
            return sum(r.memory.original for r in variant.reports if r.memory) or int(need)
    raise BudgetError("the module runs out of memory under every plan")
