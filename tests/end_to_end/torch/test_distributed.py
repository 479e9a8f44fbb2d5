"""Training budgets on two gloo ranks."""

import copy
import os
import warnings

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch.distributed import _functional_collectives as collectives
from torch.nn.parallel import DistributedDataParallel

from models.language_model import LanguageModel
from tests.support.torch_harness import count
from tests.support.training_steps import gradients, planned, tokens


class Gathering(LanguageModel):
    """Two equal collectives, and a cheap one that is tempting to run again."""

    def forward(self, x):
        own = self.embed(x).detach()
        sums = [collectives.all_reduce(own, "sum", dist.group.WORLD) for _ in range(2)]
        return super().forward(x) + (self.embed(x) * sums[0] * sums[1]).sin().mean()


def collectives_run(step):
    with torch.profiler.profile() as trace:
        found = step()
    return found, sum(event.name == "gloo:all_reduce" for event in trace.events())


def rank_main(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.set_num_threads(1)
    warnings.filterwarnings("error", "tensorcse")
    for kind, wrap in ((LanguageModel, DistributedDataParallel), (Gathering, lambda model: model)):
        torch.manual_seed(0)
        twin = wrap(copy.deepcopy(model := kind(1)))
        torch.manual_seed(rank)
        (function, reports), x = planned(wrap(model), "30%"), tokens()
        gradients(model, function, x)
        want, expected = collectives_run(lambda: gradients(twin, twin, x))  # noqa: B023
        got, ran = collectives_run(lambda: gradients(model, function, x))  # noqa: B023
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-6)
        assert ran == expected > 0
        assert count(reports[0].after, "all_reduce") == 2 * (kind is Gathering)
        dist.all_gather_object(plans := [None, None], reports[0].memory)
        assert plans[0] == plans[1]
        assert plans[0].regions
    dist.destroy_process_group()


def test_two_ranks_agree_with_each_other_and_with_eager_mode(tmp_path):
    torch.multiprocessing.spawn(rank_main, (tmp_path,), nprocs=2)
