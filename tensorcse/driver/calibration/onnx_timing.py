"""Times ONNX models, and plans for them, in ONNX Runtime."""

import itertools
import random
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from tensorcse.cost.fitting import Timed, Trial
from tensorcse.driver.calibration import onnx_blocks
from tensorcse.driver.calibration.random_plans import some_plan
from tensorcse.driver.onnx.program import problem_of
from tensorcse.onnx_files import reading, writing
from tensorcse.onnx_files.model import OnnxModel
from tensorcse.plan.state import State
from tensorcse.support.timing import interleaved, typical
from tensorcse.targets.onnxruntime.problem import OnnxProblem
from tensorcse.targets.onnxruntime.running import time_limits
from tensorcse.targets.onnxruntime.running.child import Child, OutOfMemoryError
from tensorcse.targets.onnxruntime.running.session import RejectedError, Session

Feeds = Mapping[str, Any]


def probes(runtime: str, device: str, threads: int, seed: int) -> Iterator[Trial]:
    with Child() as child:
        for index in itertools.count():
            rng = random.Random(f"{seed} {index}")
            (proto, feeds), plans = onnx_blocks.generate(rng)
            try:
                yield trial(reading.from_proto(proto), feeds, plans, rng, threads, device, child)
            except RejectedError, OutOfMemoryError:  # more than this build or device can do
                if index == 0:
                    raise


def trial(
    model: OnnxModel,
    feeds: Feeds,
    plans: int,
    rng: random.Random,
    threads: int,
    device: str,
    child: Child | None = None,
) -> Trial:
    problem = problem_of(model, feeds, device)
    states = [State.initial(problem), *(some_plan(problem, rng) for _ in range(plans))]
    states = list({state.moves: state for state in states}.values())
    seconds = typical(times(problem, states, feeds, threads, rounds=3, child=child))
    return Trial([Timed(problem.timing.runs(a), b) for a, b in zip(states, seconds, strict=True)])


def times(
    problem: OnnxProblem,
    states: Sequence[State],
    feeds: Feeds,
    threads: int,
    rounds: int,
    child: Child | None = None,
) -> list[list[float]]:
    """Pass a `child` to save starting one."""
    with (
        tempfile.TemporaryDirectory(prefix="tensorcse-") as folder,
        nullcontext(child) if child else Child() as child,
    ):
        paths = [Path(folder, f"{index}.onnx") for index in range(len(states))]
        for state, path in zip(states, paths, strict=True):
            writing.write(problem.export(state), path)
        child.hold(partial(_sessions, paths, threads, problem.runtime.device))
        return child.call(_time, feeds, rounds, limit=time_limits.for_finite_work())


def _sessions(paths: Sequence[Path], threads: int, device: str) -> list[Session]:
    return [Session(path, threads=threads, device=device) for path in paths]


def _time(sessions: Sequence[Session], feeds: Feeds, rounds: int) -> list[list[float]]:
    return interleaved([partial(session.run, feeds) for session in sessions], rounds)
