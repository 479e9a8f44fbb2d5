"""Times ONNX models, and plans for them, in ONNX Runtime."""

from __future__ import annotations

import itertools
import random
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tensorcse.cost.fitting import Timed, Trial
from tensorcse.importers.onnx import import_onnx
from tensorcse.onnx_files import reading, writing
from tensorcse.onnx_files.model import OnnxModel
from tensorcse.onnx_planning import OnnxProblem
from tensorcse.passes.simplify import simplify
from tensorcse.plan.state import State
from tensorcse.probes import onnx_blocks
from tensorcse.probes.trials import interleaved, some_plan, typical
from tensorcse.runtimes.onnxruntime import RejectedError, Session

Feeds = Mapping[str, Any]


def probes(runtime: str, device: str, threads: int, seed: int) -> Iterator[Trial]:
    for index in itertools.count():
        rng = random.Random(f"{seed} {index}")
        (proto, feeds), plans = onnx_blocks.generate(rng)
        try:
            yield trial(reading.from_proto(proto), feeds, plans, rng, threads, device)
        except RejectedError:  # a kernel that this build or device lacks
            if index == 0:
                raise


def problem_of(model: OnnxModel, feeds: Feeds, device: str = "cpu") -> OnnxProblem:
    module = import_onnx(model)
    simplify(module)
    return OnnxProblem(module, {name: array.shape for name, array in feeds.items()}, feeds, device)


def trial(
    model: OnnxModel, feeds: Feeds, plans: int, rng: random.Random, threads: int, device: str
) -> Trial:
    problem = problem_of(model, feeds, device)
    states = [State.initial(problem), *(some_plan(problem, rng) for _ in range(plans))]
    states = list({state.moves: state for state in states}.values())
    seconds = typical(times(problem, states, feeds, threads, rounds=3))
    return Trial([Timed(problem.timing.runs(a), b) for a, b in zip(states, seconds, strict=True)])


def times(
    problem: OnnxProblem, states: Sequence[State], feeds: Feeds, threads: int, rounds: int
) -> list[list[float]]:
    with tempfile.TemporaryDirectory(prefix="tensorcse-") as folder:
        sessions = []
        for index, state in enumerate(states):
            writing.write(problem.export(state), path := Path(folder, f"{index}.onnx"))
            sessions.append(Session(path, threads=threads, device=problem.runtime.device))
        return interleaved([partial(session.run, feeds) for session in sessions], rounds)
