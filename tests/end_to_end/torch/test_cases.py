from functools import partial

import pytest
import torch

from tests.support.torch_cases import CASES, STRICT_CASES

# PyTorch's own tracing fails the other strict case.
STRICT = [
    "signed_zero_in_training",
    "twin_tuple_outputs",
    "checkpoint_keeps_dropout_mask",
    "pointwise_recompute_after_mutation",
]


@pytest.mark.parametrize("name", [*CASES, *STRICT])
def test_eager_backend(name):
    (CASES | STRICT_CASES)[name](partial(torch.compile, backend="tensorcse_eager", fullgraph=True))


@pytest.mark.parametrize(
    "name",
    [
        "read_across_mutation",
        "branch_captures",
        "twin_scratch_buffers",
        "pointwise_recompute_after_mutation",
    ],
)
def test_inductor_backend(name):
    (CASES | STRICT_CASES)[name](partial(torch.compile, backend="tensorcse", fullgraph=True))
