"""What `make cuda` checks, on the CPU: the same workloads and code, with real values."""

import pytest
import torch

from benchmarks import cuda
from models.gpu_workloads import CASES

pytestmark = pytest.mark.usefixtures("cuda_kernels")
EAGER = [case for case in CASES if case.endswith("eager") and "triton" not in case]


@pytest.mark.parametrize("case", [case for case in EAGER if "dynamic" not in case])
def test_values_and_budget(case):
    row = cuda.check(case, "cpu", torch.float32)
    assert row["faults"] == ""
    assert row["error"] < (1e-2 if "experts" in case else 1e-4)  # those are in bfloat16


@pytest.mark.parametrize("name", ["one_sequence", "experts", "int4", "odd_offsets_dynamic"])
def test_values_under_inductor(name):
    row = cuda.check(f"{name}:tensorcse", "cpu", torch.float32)
    assert "without tensorcse" not in row["faults"]
    assert row["error"] < (1e-2 if name in ("experts", "int4") else 1e-4)


def test_a_wrong_row_or_nan_is_an_error():
    want = [torch.ones(()), torch.ones(1000, 2)]
    for value, expected in ((0.0, 1.0), (torch.nan, torch.nan)):
        got = [want[0], want[1].index_fill(0, torch.tensor(5), value)]
        assert cuda.largest_error(got, want) == pytest.approx(expected, nan_ok=True)


def test_each_case_has_a_process_and_a_crash_is_reported():
    right, crashed = cuda.check_all(["odd_offsets:tensorcse_eager", "none:tensorcse"], "cpu")
    assert (right["faults"], right["error"] < 0.05) == ("", True)
    assert crashed["faults"].startswith("status 2")


def test_checking_ends_in_time():
    (row,) = cuda.check_all(["flash:tensorcse"], "cpu", seconds=0)
    assert row["faults"] == "no time was left for it"


def test_timing_puts_a_budget_beside_inductor():
    stock, planned = cuda.timed("odd_offsets", "cpu", rounds=1)
    assert planned["peak_mib"] < 0.5 * stock["peak_mib"]
