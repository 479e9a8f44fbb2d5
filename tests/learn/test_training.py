"""Training, locally and on a cluster, and the environment for outside agents."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from distributed import LocalCluster
from gymnasium.utils.env_checker import check_env

import tensorcse
from tensorcse import cli
from tensorcse.driver.calibration import onnx_blocks
from tensorcse.learn import corpus, training
from tensorcse.learn.environment import PlanningEnv
from tensorcse.learn.rollouts import best_task
from tensorcse.support.executors import executor
from tests.support.attention import attention, feeds

ROUNDS = 3


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    for seed in range(3):
        model, inputs = onnx_blocks.layers(random.Random(seed), 0.05, 2)
        onnx.save(model, folder / f"layers {seed}.ONNX")
        np.savez(folder / f"layers {seed}.npz", **inputs)
    return folder


def train(folder, output, pool=None, **options):
    with ThreadPoolExecutor(1) as thread:
        options.setdefault("rounds", ROUNDS)
        return training.train(corpus.load([folder], {}), output, pool or thread, **options)


def lines(output, name):
    text = (output.parent / f"{output.name}.run" / f"{name}.jsonl").read_text()
    return list(map(json.loads, text.splitlines()))


@pytest.fixture(scope="module")
def trained(folder, tmp_path_factory):
    train(folder, output := tmp_path_factory.mktemp("trained") / "policy.json")
    return output


def mean_cost(output, number):
    return np.mean([line["greedy"] for line in lines(output, "metrics") if line["round"] == number])


@pytest.mark.parametrize("method", ["gradient", "evolution"])
def test_training_improves_on_the_clone(folder, tmp_path, method):
    result = train(folder, output := tmp_path / "policy.json", method=method, rounds=5)
    assert min(mean_cost(output, number) for number in range(2, 7)) < mean_cost(output, 1)
    assert result.gain > 0


@pytest.mark.parametrize("form", ["{}", "learned:{}", "mcts:{}"])
def test_a_trained_policy_plans(trained, form):
    options = {"memory_budget": "50%", "inputs": feeds(1, 2048), "policy": form.format(trained)}
    _, report = tensorcse.optimize(attention(), **options)
    assert report.memory.optimized <= report.memory.budget


def test_logged_trajectories_replay_to_their_cost(folder, trained):
    graphs = {graph.name: graph for graph in corpus.load([folder], {})}
    for line in lines(trained, "trajectories")[::17]:
        decision = best_task(graphs[line["graph"]].problem(), line["share"]).first()
        for choice in line["choices"]:
            decision = decision.after(choice)
        assert (decision.done, decision.cost) == (True, pytest.approx(line["cost"]))


def test_a_killed_run_resumes_to_the_same_policy(folder, trained, tmp_path):
    output = tmp_path / "policy.json"
    arguments = ["train", str(folder), "-o", str(output), "--rounds", str(ROUNDS)]
    with subprocess.Popen([sys.executable, "-m", "tensorcse", *arguments]) as process:
        while (
            process.poll() is None and not (tmp_path / "policy.json.run/checkpoint.json").exists()
        ):
            time.sleep(0.01)
        process.kill()
    assert not output.exists()
    with (tmp_path / "policy.json.run/metrics.jsonl").open("a") as log:
        log.write('{"round": ')
    assert cli.run(arguments) == 0
    assert output.read_bytes() == trained.read_bytes()
    assert lines(output, "metrics") == lines(trained, "metrics")
    assert cli.run([*arguments, "--seed", "1"]) == 2


def test_a_cluster_that_loses_a_worker_gives_the_local_result(folder, trained, tmp_path):
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with (
        LocalCluster(n_workers=2, **settings) as cluster,
        executor(cluster.scheduler_address) as pool,
    ):
        victims = [cluster.workers[0].pid]

        def kill_midway(step):
            if step.startswith("round 2") and victims:
                os.kill(victims.pop(), signal.SIGKILL)

        train(folder, tmp_path / "policy.json", pool, on_step=kill_midway)
    assert not victims
    assert (tmp_path / "policy.json").read_bytes() == trained.read_bytes()


@pytest.mark.parametrize(
    ("name", "text", "cause"), [("a.txt", "", "no .onnx"), ("a.ir", "func", "a.ir")]
)
def test_a_bad_corpus_is_refused(tmp_path, capsys, name, text, cause):
    (tmp_path / name).write_text(text)
    assert cli.run(["train", str(tmp_path), "-o", str(tmp_path / "policy.json")]) == 2
    assert cause in capsys.readouterr().err


def test_the_environment_passes_the_checker(folder):
    check_env(PlanningEnv(folder), skip_render_check=True)


@pytest.mark.parametrize("seed", range(4))
def test_an_outside_agent_can_drive_the_planner(folder, seed):
    env = PlanningEnv(folder, shares=(0.6,))

    def total(choose):
        observation, _ = env.reset(seed=seed)
        rewards, done = 0.0, False
        while not done:
            observation, reward, done, _, info = env.step(choose(observation))
            rewards += reward
        return rewards, info

    def least_regret(observation):
        return np.where(observation["mask"], observation["moves"][:, 2], np.inf).argmin()

    (idle, untouched), (busy, planned) = total(lambda _: 0), total(least_regret)
    assert untouched["moves"] == ()
    assert planned["peak"] < untouched["peak"]
    assert busy > idle
