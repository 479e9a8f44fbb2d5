"""TENSORCSE_SEEDS=10 runs ten times as many random PyTorch programs."""

import os

import pytest


def seeds(number):
    return pytest.mark.parametrize(
        "seed", range(number * int(os.environ.get("TENSORCSE_SEEDS", 1)))
    )
