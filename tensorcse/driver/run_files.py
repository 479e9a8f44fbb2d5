"""The files that a run reads without being given their paths outright."""

import os
from pathlib import Path

from tensorcse.cost import profiles
from tensorcse.cost.roofline import ROOFLINES
from tensorcse.plan import stored
from tensorcse.plan.policies import NAMES
from tensorcse.support.files import Input

PLAN = "the plan to replay"

_RUNTIMES = ("onnxruntime", "eager", "inductor")


def policy_inputs(choice: object) -> list[Input]:
    """The file in "FILE" or "NAME:FILE", which holds weights or a stored plan."""
    if not isinstance(choice, str | os.PathLike):
        return []
    name, _, file = (text := os.fspath(choice)).partition(":")
    if name.strip().lower() not in NAMES:
        file = text
    if not file:
        return []
    path = Path(os.path.expanduser(file))  # noqa: PTH111 - it never raises
    return [Input(PLAN if stored.is_plan(path) else "the policy", path)]


def profile_inputs() -> list[Input]:
    names = (profiles.file_name(runtime, device) for runtime in _RUNTIMES for device in ROOFLINES)
    folder = profiles.folder()
    return [Input("a calibrated profile", folder / name) for name in names]
