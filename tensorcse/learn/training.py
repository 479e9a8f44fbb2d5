"""Rounds of collecting with frozen weights, then updating them."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tensorcse.cost.network import Network
from tensorcse.cost.roofline import CostModel
from tensorcse.driver.run_files import profile_inputs
from tensorcse.errors import InputError
from tensorcse.learn import evolution, gradient
from tensorcse.learn.baselines import Baselines, fit_value
from tensorcse.learn.corpus import Graph
from tensorcse.learn.journal import Checkpoint, Journal
from tensorcse.learn.rollouts import Job, Rollouts, roll_out
from tensorcse.plan.policies import features, learned
from tensorcse.plan.policies.learned import Weights
from tensorcse.support.files import Input, Output, require_apart, require_outputs

SHARES = (0.6, 0.35, 0.2, 0.1)
"""The targets that each graph is planned for, as shares of its peak."""
_DRAWS, _HIDDEN = 4, 16
_WORST_GAIN = 0.05  # the heuristic's plan stays a candidate, so one bad task cannot cost more


class Trained(NamedTuple):
    """`gain` is the mean share of a program's time that the policy saves over the heuristic."""

    tasks: int
    rounds: int
    gain: float
    logs: Path


class _Task(NamedTuple):
    graph: Graph
    share: float
    cost: CostModel


def require_files(output: Path, inputs: list[Input]) -> None:
    policy = Output("the policy", output)
    require_apart([policy, *Journal(output).outputs()], [*inputs, *profile_inputs()])
    require_outputs([policy], [])


def train(
    corpus: Sequence[Graph],
    output: Path,
    executor: Executor,
    *,
    method: str = "gradient",
    rounds: int = 12,
    seed: int = 0,
    on_step: Callable[[str], object] = lambda _: None,
) -> Trained:
    """Round 0 clones the heuristic. The weights that planned best are written to `output`."""
    require_files(output, [])
    problems = [graph.problem() for graph in corpus]
    tasks = [_Task(g, s, p.cost) for g, p in zip(corpus, problems, strict=True) for s in SHARES]
    identity = (
        method,
        seed,
        [(g.text, p.timing.unplanned) for g, p in zip(corpus, problems, strict=True)],
    )
    run = hashlib.sha256(repr(identity).encode()).hexdigest()
    journal = Journal(output)
    state = journal.resume(run) or _start(run, len(tasks), seed)
    while state.rounds <= rounds + 1:  # the last round only judges the last update
        number, rng = state.rounds, np.random.default_rng([seed, state.rounds])
        evolves = method == "evolution" and number > 0
        population = evolution.population(state.weights, rng) if evolves else [state.weights]
        draws = _DRAWS if number else 0
        jobs = [Job(*task, population, draws, (seed, number, i)) for i, task in enumerate(tasks)]
        results = []
        for result in executor.map(roll_out, jobs):
            results.append(result)
            on_step(f"round {number} of {rounds + 1}: task {len(results)} of {len(tasks)}")
        if not any(len(step.rows) > 1 for result in results for step in result.heuristic.steps):
            raise InputError("no graph of the corpus has a move to choose; give larger sizes")
        _update(state, population, results)
        journal.record(
            state, _metrics(number, tasks, results), _trajectories(number, tasks, results)
        )
    learned.FORMAT.save(output, state.best.to_data())
    return Trained(len(tasks), state.rounds - 2, state.best_gain, journal.folder)


def _start(run: str, tasks: int, seed: int) -> Checkpoint:
    rng, counts = np.random.default_rng(seed), (features.MOVE_FEATURES, features.SLOT_FEATURES)
    weights = Weights(*(Network.new((count, _HIDDEN), rng).rounded() for count in counts))
    return Checkpoint(run, 0, weights, weights, -1.0, [Baselines() for _ in range(tasks)])


def _update(state: Checkpoint, population: Sequence[Weights], results: Sequence[Rollouts]) -> None:
    gains = [result.heuristic.cost - result.greedy[0].cost for result in results]
    gain = float(np.clip(gains, -_WORST_GAIN, _WORST_GAIN).mean())
    if state.rounds and gain >= state.best_gain:
        state.best, state.best_gain = state.weights, gain
    for baselines, result in zip(state.baselines, results, strict=True):
        baselines.add([result.heuristic, result.greedy[0], *result.drawn])
    if not state.rounds:
        moves = gradient.clone(state.weights.moves, results)
    elif len(population) > 1:
        moves = evolution.evolve(population, results)
    else:
        moves = gradient.reinforce(state.weights.moves, results, state.baselines)
    slots = fit_value(state.weights.slots, [result.slots for result in results], state.baselines)
    # Rounded as in the checkpoint, so that a resumed run goes on exactly as this one would.
    state.weights, state.rounds = Weights(moves.rounded(), slots.rounded()), state.rounds + 1


def _metrics(
    number: int, tasks: Sequence[_Task], results: Sequence[Rollouts]
) -> Iterator[dict[str, Any]]:
    for task, result in zip(tasks, results, strict=True):
        greedy = result.greedy[0]
        yield {
            "round": number,
            "graph": task.graph.name,
            "share": task.share,
            "heuristic": result.heuristic.cost,
            "greedy": greedy.cost,
            "best_drawn": min((episode.cost for episode in result.drawn), default=None),
            "reached": greedy.reached,
        }


def _trajectories(
    number: int, tasks: Sequence[_Task], results: Sequence[Rollouts]
) -> Iterator[dict[str, Any]]:
    for task, result in zip(tasks, results, strict=True):
        for episode in (result.greedy[0], *result.drawn) if number else (result.heuristic,):
            yield {
                "round": number,
                "graph": task.graph.name,
                "share": task.share,
                "choices": episode.choices,
                "cost": episode.cost,
            }
