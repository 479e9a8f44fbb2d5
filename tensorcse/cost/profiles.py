"""Where cost models are kept: the user's profiles first, then those that ship."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path

from tensorcse.cost.learned import LearnedCost
from tensorcse.cost.roofline import ROOFLINES, CostModel
from tensorcse.support.documents import SHIPPED, Format

FORMAT = Format("profile", 1, "run `tensorcse calibrate` again, or delete the file")
_CHOSEN: ContextVar[Mapping[tuple[str, str], CostModel]] = ContextVar("cost models")


def folder() -> Path:
    from platformdirs import user_config_path

    chosen = os.environ.get("TENSORCSE_PROFILES")
    return Path(chosen).expanduser() if chosen else user_config_path("tensorcse")


def file_name(runtime: str, device: str) -> str:
    return f"{runtime}-{device}.json"


@contextmanager
def using(models: Mapping[tuple[str, str], CostModel]) -> Iterator[None]:
    """These, by runtime and device, in place of whatever is stored."""
    token = _CHOSEN.set(models)
    try:
        yield
    finally:
        _CHOSEN.reset(token)


def cost_model(runtime: str, device: str) -> CostModel:
    if chosen := _CHOSEN.get({}).get((runtime, device)):
        return chosen
    path = folder() / file_name(runtime, device)
    if os.path.exists(path):  # noqa: PTH110 - this one is false in a folder that cannot be read
        return _load(path, path.stat().st_mtime_ns, "calibrated")
    return default(runtime, device)


def default(runtime: str, device: str) -> CostModel:
    return shipped(runtime, device) or ROOFLINES["cpu" if device == "cpu" else "cuda"]


def shipped(runtime: str, device: str) -> LearnedCost | None:
    path = SHIPPED / file_name(runtime, device)
    return _load(path, 0, "shipped") if path.exists() else None


@lru_cache(8)
def _load(path: Path, _modified: int, source: str) -> LearnedCost:
    return FORMAT.load(path, lambda data: LearnedCost.from_data(data, source))
