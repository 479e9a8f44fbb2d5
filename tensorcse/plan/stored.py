"""Plans as versioned JSON."""

from __future__ import annotations

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tensorcse.errors import InputError
from tensorcse.ir.program import Atom, Function
from tensorcse.plan.moves import Chunk, Move, Reserve, Schedule
from tensorcse.plan.problem import Problem
from tensorcse.plan.state import State

FORMAT, VERSION = "tensorcse plan", 1
MAX_FILE_BYTES = 256 << 20


@dataclass(frozen=True)
class Plan:
    """Moves, and the shapes that they were chosen for.

    Attributes:
        model: The fingerprint of the program before any rewriting.
        for_budget: If not, there are no moves, and the shapes alone decide the result.
    """

    model: str
    input_shapes: dict[str, tuple[int, ...]]
    moves: tuple[Move, ...]
    for_budget: bool = False

    def to_json(self) -> str:
        moves = [{"move": type(move).__name__.lower(), **asdict(move)} for move in self.moves]
        head = {
            "format": FORMAT,
            "version": VERSION,
            "model": self.model,
            "for_budget": self.for_budget,
        }
        return (
            json.dumps({**head, "input_shapes": self.input_shapes, "moves": moves}, indent=1) + "\n"
        )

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


def load(path: Path) -> Plan:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path}: a plan is at most {MAX_FILE_BYTES >> 20} MiB")
        data = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{path}: not a plan: {error}") from error
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise InputError(f"{path}: not a plan; --save-plan writes one")
    if data.get("version") != VERSION:
        raise InputError(f"{path}: plan version {data.get('version')!r} needs another tensorcse")
    try:
        shapes = {name: _all(int, shape) for name, shape in data["input_shapes"].items()}
        return Plan(
            str(data["model"]), shapes, tuple(map(_move, data["moves"])), data["for_budget"] is True
        )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path}: the plan is damaged ({error!r})") from error


def _move(data: dict[str, Any]) -> Move:
    if data["move"] == "schedule":
        return Schedule(_all(str, data["order"]))
    if data["move"] == "reserve":
        return Reserve(*_all(int, [data["nbytes"]]))
    if data["move"] != "chunk" or not data["members"]:
        raise ValueError(data["move"])
    return Chunk(_all(str, data["members"]), *_all(int, [data["axis"], data["piece"]]))


def _all(kind: type, values: object) -> tuple[Any, ...]:
    if not isinstance(values, list) or not all(type(value) is kind for value in values):
        raise TypeError(f"expected a list of {kind.__name__}")
    if kind is int and not all(0 <= value < 1 << 40 for value in values):
        raise ValueError("a size is out of range")
    return tuple(values)
