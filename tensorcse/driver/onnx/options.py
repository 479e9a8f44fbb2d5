"""What a user asks for one ONNX model. Bad options are refused here, before any long work."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from tensorcse.check.signature import Feeds, load_feeds, require_shapes, signature_of
from tensorcse.driver.onnx.program import shapes_of
from tensorcse.driver.run_files import PLAN, policy_inputs, profile_inputs
from tensorcse.errors import InputError
from tensorcse.ir.program import Module
from tensorcse.onnx_files.model import OnnxModel
from tensorcse.onnx_files.reading import naming
from tensorcse.passes.cse import MayMerge
from tensorcse.plan import stored
from tensorcse.plan.budget import Budget
from tensorcse.plan.policies import NAMES, find_policy
from tensorcse.plan.policies.base import Policy
from tensorcse.support.files import Input, Output, data_inputs, require_outputs
from tensorcse.targets.onnxruntime.lowering.assumptions import input_sizes
from tensorcse.targets.onnxruntime.problem import (
    default_shapes,
    nominal_shapes,
    sample_of,
)
from tensorcse.targets.onnxruntime.running.session import require_installed


@dataclass(frozen=True)
class Options:
    """See `tensorcse.optimize`. `page` is where the caller will write the HTML report."""

    check: bool = False
    inputs: str | PathLike[str] | Mapping[str, Any] | None = None
    input_shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    budget: Budget | None = None
    plan: Path | None = None
    save_plan: Path | None = None
    policy: str | PathLike[str] | None = None
    predict_only: bool = False
    details: bool = False
    original_fits: bool = True
    page: Path | None = None
    keep: str | Sequence[str] | None = None


class Asked:
    """The options, read against the model.

    Attributes:
        replayed: The stored plan to follow, if any.
        given, given_shapes: The user's inputs and shapes, for the check.
        feeds: The inputs to plan for, if there are any.
        fingerprint: Of the model, where a plan is read or saved.
    """

    def __init__(self, options: Options, module: Module, model: OnnxModel) -> None:
        self._options, self._module, self._model = options, module, model
        self.policy, plan = _policy_and_plan(options)
        if options.budget is not None and plan is not None:
            raise InputError("a saved plan has its own memory need; leave the budget out")
        signature = signature_of(model.proto)
        self.given = None if options.inputs is None else load_feeds(signature, options.inputs)
        self.given_shapes = require_shapes(signature, options.input_shapes)
        self.checks = (options.check or self.given is not None) and not options.predict_only
        if self.checks:
            require_installed()
        is_stored = plan is not None or options.save_plan is not None
        self.fingerprint = stored.fingerprint(module.main) if is_stored else ""
        self.replayed = None if plan is None else self._load(plan)
        self.replays_moves = self.replayed is not None and self.replayed.for_budget
        if self.replayed is not None:
            self.policy = find_policy(self.replayed.merging)
        self.feeds = self._sample_feeds()
        if self.replays_moves and self.feeds is None:
            raise InputError(f"{plan}: the plan does not fit this model's inputs")

    def shapes(self) -> dict[str, tuple[int, ...]]:
        arrays = shapes_of(self.feeds or {})
        shapes = default_shapes(self._module) | arrays
        needed = {param.name for param, _ in input_sizes(self._module).values()}
        return {name: shape for name, shape in shapes.items() if name in needed or name in arrays}

    def merging(self) -> MayMerge | None:
        if self.policy.may_merge is None:
            return None
        shapes = nominal_shapes(self._module) | self.shapes()
        return self.policy.merging(sample_of(self._module, shapes))

    def _load(self, path: Path) -> stored.Plan:
        plan = stored.load(path)
        if plan.model != self.fingerprint:
            raise InputError(f"{path}: the plan was made for another model, or another --keep")
        with naming(f"{path}: the plan does not fit this model's"):
            require_shapes(signature_of(self._model.proto), plan.input_shapes)
        return plan

    def _sample_feeds(self) -> Feeds | None:
        """The inputs to plan for. A budget or a prediction cannot do without."""
        needs_sample = self._options.budget is not None or self._options.predict_only
        shapes = self.given_shapes if self.replayed is None else self.replayed.input_shapes
        if self.given is not None and not shapes:
            return self.given
        if not (shapes or needs_sample or self.replayed or self._options.details):
            return None
        from tensorcse.check.samples import sample_feeds

        given = {name: np.shape(value) for name, value in (self.given or {}).items()}
        if given and all(given.get(name) == shape for name, shape in shapes.items()):
            return self.given
        try:
            return sample_feeds(self._model.proto, shapes)
        except InputError:
            if needs_sample and not self.replays_moves:
                raise
            return None


def require_files(
    model: OnnxModel, path: Path | None, output: Path | None, options: Options
) -> None:
    """A model may be optimized in place, and a replayed plan may be saved where it came from."""
    source = Input("the input model", path)
    sample = Path(options.inputs) if isinstance(options.inputs, str | PathLike) else None
    inputs = [source, Input("the sample of inputs", sample), Input(PLAN, options.plan)]
    inputs += [*data_inputs(model.data_files), *policy_inputs(options.policy), *profile_inputs()]
    outputs = [
        Output("the optimized model", output, updates=source.role, has_data=True),
        Output("the saved plan", options.save_plan, updates=PLAN),
        Output("the report", options.page),
    ]
    require_outputs(outputs, inputs)
    if options.page is not None:
        from tensorcse.report import page

        page.require(options.page)


def _policy_and_plan(options: Options) -> tuple[Policy, Path | None]:
    """Replay is chosen by a plan's file, under either option."""
    choice, plan = options.policy, options.plan
    if choice == "replay":
        if plan is None:
            raise InputError("the policy 'replay' needs the stored plan; pass --plan FILE.json")
        choice = None
    if choice is not None and plan is not None:
        raise InputError("a saved plan has made its choices; leave the policy out")
    if (
        isinstance(choice, str | os.PathLike)
        and choice not in NAMES
        and stored.is_plan(Path(choice))
    ):
        plan, choice = Path(choice), None
    return find_policy(choice), plan
