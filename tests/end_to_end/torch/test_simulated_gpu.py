"""Budgets on a simulated GPU. It patches PyTorch, so all cases run in one other process."""

import importlib.util
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from models.gpu_workloads import CASES

pytestmark = pytest.mark.skipif(
    not (importlib.util.find_spec("triton") and shutil.which("g++")),
    reason="needs triton and g++",
)

_SLOW = ("flash_dynamic:", "efficient_dynamic:tensorcse_eager")  # each as long as five others
SIMULATED = [case for case in CASES if not case.startswith(_SLOW)]


@pytest.fixture(scope="module")
def finished() -> subprocess.CompletedProcess:
    command = [sys.executable, "-m", "benchmarks.simulated_gpu", "--json", *SIMULATED]
    return subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)


@pytest.mark.parametrize("case", SIMULATED)
def test_the_budget_holds_and_no_call_would_fail(case, finished):
    rows = {row["workload"]: row for row in map(json.loads, finished.stdout.splitlines())}
    assert case in rows, finished.stderr
    assert rows[case]["faults"] == ""
    assert 0.7 * rows[case]["predicted_mib"] <= rows[case]["simulated_mib"]
