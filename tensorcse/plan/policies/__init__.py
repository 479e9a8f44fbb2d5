"""Policies by name. Each is imported when it is asked for."""

import os
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from tensorcse.errors import InputError

if TYPE_CHECKING:
    from tensorcse.plan.policies.base import Policy

DEFAULT = "beam"
NAMES = {
    "heuristic": "base.Heuristic",
    "random": "base.Random",
    "learned": "learned.Learned",
    "beam": "beam.Beam",
    "mcts": "mcts.TreeSearch",
    "exact": "exact.Exact",
    "always-merge": "merging.AlwaysMerge",
    "never-merge": "merging.NeverMerge",
    "1mib": "merging.OneMebibyte",
}


def find_policy(choice: object) -> Policy:
    """A name, the file of a trained policy, "NAME:FILE" for a search with it, or None."""
    if not isinstance(choice, str | os.PathLike | None):
        raise InputError(f"a policy is a name or a file, not {choice!r}")
    text = DEFAULT if choice is None else os.fspath(choice)
    name, _, file = text.partition(":")
    name = name.strip().lower()
    if name not in NAMES:
        name, file = DEFAULT, text
        if not os.path.exists(file):  # noqa: PTH110 - it never raises
            raise InputError(f"{text!r} is no file and no policy; there are {', '.join(NAMES)}")
    module, _, kind = NAMES[name].partition(".")
    policy: Policy = getattr(import_module(f"{__name__}.{module}"), kind)()
    policy.name = name
    if file:
        policy.use(Path(file).expanduser())
    return policy
