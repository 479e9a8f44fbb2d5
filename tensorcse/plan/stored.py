"""Plans as versioned JSON."""

import hashlib
import json
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from tensorcse.errors import InputError
from tensorcse.ir.program import Atom, Function
from tensorcse.plan.moves import Move, Schedule
from tensorcse.plan.policies import NAMES, find_policy
from tensorcse.plan.problem import Problem
from tensorcse.plan.state import State
from tensorcse.support.documents import Format

FORMAT = Format("plan", 2, "--save-plan writes one")
AS_IT_WAS: tuple[Move, ...] = (Schedule(()),)
"""The moves that stand for the unchanged original, where no plan is as lean."""
_MOVES = {kind.__name__.lower(): kind for kind in Move.__subclasses__()}


@dataclass(frozen=True)
class Plan:
    """Moves, and the shapes that they were chosen for.

    Attributes:
        model: The fingerprint of the program before any rewriting.
        for_budget: If not, there are no moves, and the shapes alone decide the result.
        merging: The policy whose fixed rule decided what is shared, if one did.
        removes_rows: Whether its moves name the program without its wasted rows. Not in version 1.
    """

    model: str
    input_shapes: dict[str, tuple[int, ...]]
    moves: tuple[Move, ...]
    for_budget: bool = False
    merging: str | None = None
    removes_rows: bool = True

    def to_json(self) -> str:
        moves = [{"move": type(move).__name__.lower(), **vars(move)} for move in self.moves]
        return FORMAT.dumps({**asdict(replace(self, moves=())), "moves": moves}, indent=1)

    def replay(self, problem: Problem) -> State:
        state = State.initial(problem).copy()
        for move in self.moves:
            state = move.apply(state)
        return state


def fingerprint(function: Function) -> str:
    """Of the operators, their wiring and the weights' shapes; retraining keeps a plan valid."""
    digest = hashlib.sha256()
    numbers: dict[Atom | None, int] = {param: i for i, param in enumerate(function.params)}
    for binding in function.bindings:
        operands = [
            numbers.get(atom, atom.type.static_shape) if atom else None for atom in binding.operands
        ]
        digest.update(json.dumps([binding.op, operands]).encode())
        for result in binding.defines():
            numbers[result] = len(numbers)
    return digest.hexdigest()


def is_plan(path: Path) -> bool:
    try:
        return path.is_file() and FORMAT.describes(FORMAT.read(path))
    except InputError, OSError:
        return False


def load(path: Path) -> Plan:
    return FORMAT.load(path, _plan)


def _plan(data: dict[str, Any]) -> Plan:
    shapes = {name: _all(int, shape) for name, shape in data["input_shapes"].items()}
    moves, merging = tuple(map(_move, data["moves"])), data.get("merging")
    if merging is not None and (merging not in NAMES or find_policy(merging).may_merge is None):
        raise ValueError(f"no rule for merging is called {merging!r}")
    for_budget, removes_rows = _all(bool, [data["for_budget"], data.get("removes_rows", False)])
    if moves and not for_budget:
        raise ValueError("it has moves, but is not for a budget")
    return Plan(str(data["model"]), shapes, moves, for_budget, merging, removes_rows)


def _move(data: dict[str, Any]) -> Move:
    """Each field is a number or a tuple of labels. Version 1 lacks those that have a default."""
    kind: Any = _MOVES[data["move"]]
    data = {field.name: field.default for field in fields(kind)} | data
    values = (
        _all(int, [data[field.name]])[0] if field.type is int else _all(str, data[field.name])
        for field in fields(kind)
    )
    move: Move = kind(*values)
    return move


def _all(kind: type, values: object) -> tuple[Any, ...]:
    if not isinstance(values, list) or not all(type(value) is kind for value in values):
        raise TypeError(f"expected a list of {kind.__name__}")
    if kind is int and not all(0 <= value < 1 << 40 for value in values):
        raise ValueError("a size is out of range")
    return tuple(values)
