"""A training run's folder: its logs, and the checkpoint that a killed run resumes from."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tensorcse.errors import InputError
from tensorcse.learn.baselines import Baselines
from tensorcse.plan.policies.learned import Weights
from tensorcse.support.documents import Format
from tensorcse.support.files import Output, reporting

FORMAT = Format("checkpoint", 1, "delete it to start again")
LOGS = ("metrics.jsonl", "trajectories.jsonl")


@dataclass
class Checkpoint:
    """`run` identifies the corpus and settings; `logged` is how many bytes of each log count."""

    run: str
    rounds: int
    weights: Weights
    best: Weights
    best_gain: float
    baselines: list[Baselines]
    logged: list[int] = field(default_factory=lambda: [0] * len(LOGS))

    def to_data(self) -> dict[str, Any]:
        tables = [[[*place, value] for place, value in each.items()] for each in self.baselines]
        networks = {"weights": self.weights.to_data(), "best": self.best.to_data()}
        return {**vars(self), **networks, "baselines": tables}

    @staticmethod
    def from_data(data: dict[str, Any]) -> Checkpoint:
        return Checkpoint(
            str(data["run"]),
            int(data["rounds"]),
            Weights.from_data(data["weights"]),
            Weights.from_data(data["best"]),
            float(data["best_gain"]),
            [Baselines({(int(a), int(b)): float(v) for a, b, v in t}) for t in data["baselines"]],
            [int(data["logged"][index]) for index in range(len(LOGS))],
        )


class Journal:
    def __init__(self, policy: Path) -> None:
        self.folder = policy.parent / f"{policy.name}.run"
        self._checkpoint = self.folder / "checkpoint.json"

    def outputs(self) -> list[Output]:
        logs = [Output("a log", self.folder / name) for name in LOGS]
        folder = Output("the folder of logs", self.folder)
        return [folder, Output("the checkpoint", self._checkpoint), *logs]

    def resume(self, run: str) -> Checkpoint | None:
        if not self._checkpoint.exists():
            return None
        checkpoint = FORMAT.load(self._checkpoint, Checkpoint.from_data)
        if checkpoint.run != run:
            raise InputError(
                f"{self.folder} holds a run with another corpus, method, seed or calibration; "
                "delete it, or choose another output"
            )
        return checkpoint

    def record(self, checkpoint: Checkpoint, *logs: Iterable[Mapping[str, Any]]) -> None:
        """What a killed round had logged is written over."""
        with reporting(self.folder):
            self.folder.mkdir(exist_ok=True)
            for index, (name, lines) in enumerate(zip(LOGS, logs, strict=True)):
                with (self.folder / name).open("ab") as file:
                    file.truncate(min(file.tell(), checkpoint.logged[index]))
                    file.writelines(json.dumps(line).encode() + b"\n" for line in lines)
                checkpoint.logged[index] = (self.folder / name).stat().st_size
        FORMAT.save(self._checkpoint, checkpoint.to_data())
