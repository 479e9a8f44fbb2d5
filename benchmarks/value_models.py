"""The value of a partial plan: a perceptron over each slot, beside a Bi-LSTM over all of them.

python -m benchmarks.value_models

Both are fitted to the least costs that rollouts found on the training corpus, and then guide a
beam of width 1 and of width 4 on families that neither has seen.
"""

import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from tabulate import tabulate
from torch import nn

from benchmarks.cost_model import UNSEEN
from models import rebuild
from models.onnx_models import ONNX_MODELS
from tensorcse.cost.network import Network
from tensorcse.driver.onnx.program import problem_of
from tensorcse.learn import corpus
from tensorcse.learn.baselines import Baselines, fit_value, value_targets
from tensorcse.learn.rollouts import Job, best_task, roll_out
from tensorcse.onnx_files import reading
from tensorcse.plan.policies.beam import Beam
from tensorcse.plan.policies.features import SLOT_FEATURES, slot_rows
from tensorcse.plan.policies.learned import Learned, Weights
from tensorcse.support.executors import executor

SHARES = (0.35, 0.2)
_DRAWS, _EPOCHS = 8, 40


class BiLstm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(SLOT_FEATURES, 16, bidirectional=True), nn.Linear(32, 1)

    def forward(self, rows: np.ndarray) -> torch.Tensor:
        return self.head(self.lstm(torch.from_numpy(rows).float())[0])[:, 0]


def fit_lstm(slots: list, baselines: list[Baselines]):
    """With the perceptron's loss: the differences between neighbouring places."""
    torch.manual_seed(0)
    optimizer = torch.optim.Adam((model := BiLstm()).parameters(), 0.01, weight_decay=1e-5)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, _EPOCHS)
    for _ in range(_EPOCHS):
        for (rows, shares), known in zip(slots, baselines, strict=True):
            places, values = map(torch.from_numpy, value_targets(known))
            rest = torch.cat([model(rows) * torch.from_numpy(shares), torch.zeros(1)])
            errors = (rest.flip(0).cumsum(0).flip(0)[places] - values).diff()
            optimizer.zero_grad()
            errors.abs().sum().backward()
            optimizer.step()
        schedule.step()
    return lambda rows: model(rows).detach().numpy()


def main() -> None:
    shipped = Learned().weights
    with tempfile.TemporaryDirectory() as folder, executor(None) as pool:
        rebuild.write_corpus(Path(folder))
        jobs = [
            Job(graph, share, graph.problem().cost, [shipped], _DRAWS, (0,))
            for graph in corpus.load([Path(folder)], {})
            for share in SHARES
        ]
        results = list(pool.map(roll_out, jobs))
    slots, baselines = [result.slots for result in results], [Baselines() for _ in results]
    for known, result in zip(baselines, results, strict=True):
        known.add([result.heuristic, *result.greedy, *result.drawn])
    perceptron = Network.new(shipped.slots.widths, np.random.default_rng(0))
    for _ in range(4):
        perceptron = fit_value(perceptron, slots, baselines)
    values = {
        "none": lambda rows: np.zeros(len(rows)),
        "perceptron": perceptron,
        "Bi-LSTM": fit_lstm(slots, baselines),
    }
    tasks = []
    for workload in map(ONNX_MODELS.get, UNSEEN):
        problem = problem_of(reading.read(workload.path()), workload.feeds("large"))
        tasks += [best_task(problem, share) for share in SHARES]
    costs = {
        (name, width): [
            Beam(Weights(shipped.moves, value), width).finish(t.first()).cost for t in tasks
        ]
        for name, value in values.items()
        for width in (1, 4)
    }
    best, rows = np.min(list(costs.values()), axis=0), []
    for name, value in values.items():
        inputs, start = [slot_rows(task)[0] for task in tasks], time.perf_counter()
        list(map(value, inputs))
        row = {"value": name, "ms a program": 1e3 * (time.perf_counter() - start) / len(tasks)}
        for width in (1, 4):
            row[f"excess at width {width}"] = statistics.mean(
                np.minimum(costs[name, width] - best, 0.1)
            )
        rows.append(row)
    print(tabulate(rows, "keys", "github", floatfmt=".4f"))


if __name__ == "__main__":
    main()
