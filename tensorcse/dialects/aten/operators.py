"""What PyTorch declares about its operators, and a name for each."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from tensorcse.support.torch_private import HigherOrderOperator, OpOverload, schema_of

_PYTHON_MODULES = {"operator": operator, "math": math, "torch": torch}


@dataclass(frozen=True, slots=True)
class Parameter:
    name: str
    keyword_only: bool
    has_default: bool
    default: Any
    aliased: bool
    written: bool


@dataclass(frozen=True, slots=True)
class Schema:
    """`name` is the same for all overloads, such as "aten.add"."""

    name: str
    parameters: tuple[Parameter, ...]
    has_results: bool
    tags: frozenset[str]


def target_name(target: object) -> str | None:
    """The name by which `find_target` finds it, if there is one."""
    if isinstance(target, OpOverload):
        names = [str(target)]
    elif isinstance(target, HigherOrderOperator):
        names = [f"higher_order.{target.name()}"]
    else:
        names = [f"{module}.{getattr(target, '__name__', '')}" for module in _PYTHON_MODULES]
    return next((name for name in names if find_target(name) is target), None)


def find_target(name: str) -> Callable[..., Any] | None:
    first, *rest = name.split(".")
    if not rest:
        return None
    found: Any = _PYTHON_MODULES.get(first) or getattr(torch.ops, first)
    for part in rest:
        found = getattr(found, part, None)
    return found if callable(found) else None


def read_schema(name: str) -> Schema | None:
    target = find_target(name)
    if not isinstance(target, OpOverload):
        return None
    parameters = tuple(
        Parameter(
            argument.name,
            argument.kwarg_only,
            argument.has_default_value(),
            argument.default_value,
            aliased=argument.alias_info is not None,
            written=argument.alias_info is not None and argument.alias_info.is_write,
        )
        for argument in schema_of(target).arguments
    )
    tags = frozenset(tag.name for tag in target.tags)
    return Schema(name.rpartition(".")[0], parameters, bool(schema_of(target).returns), tags)
