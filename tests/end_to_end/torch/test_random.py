"""Random programs against eager mode. TENSORCSE_SEEDS=10 runs ten times as many."""

import torch

from tensorcse.exporters.fx import export_graph, export_in_place
from tensorcse.targets.torch.exported import with_graph
from tests.support.random_torch import random_program
from tests.support.seeds import seeds
from tests.support.torch_harness import Wrapped, compare, compiled, simplified, traced


def inputs(rows, **options):
    return torch.randn(rows, 4, **options), torch.randn(rows, 4, **options)


def seeded(function):
    def call(*arguments):
        with torch.random.fork_rng():
            torch.manual_seed(1)
            return function(*arguments)

    return call


@seeds(60)
def test_graphs_with_views_and_writes(seed):
    program, rows = random_program(seed), (5, 5, 3, 1, 0)[seed % 5]
    graph = traced(program, *inputs(rows))
    export_in_place(simplified(graph))
    compare(seeded(graph), seeded(program), *inputs(rows))
    x = inputs(rows)[0]
    twice = [seeded(lambda x, each=each: each(x, x))(x.clone()) for each in (graph, program)]
    torch.testing.assert_close(*twice)


@seeds(8)
def test_exported_programs_at_other_sizes(seed):
    function = random_program(seed, control=seed % 2 == 0, length=10)
    rows = {0: torch.export.Dim("rows")}
    program = torch.export.export(Wrapped(function), inputs(5), dynamic_shapes=((rows, rows),))
    optimized = with_graph(program, export_graph(simplified(program.graph_module, "export")))
    got, want = seeded(optimized.module()), seeded(program.module())
    for size in (0, 1, 2, 7):
        compare(got, want, *inputs(size))


@seeds(6)
def test_eager_backend(seed):
    training = seed % 2 == 0
    program = random_program(seed, writes=not training, control=seed % 3 == 1, length=10)
    function, _ = compiled(program, dynamic=seed % 3 != 0, fullgraph=True)
    compare(seeded(function), seeded(program), *inputs(5, requires_grad=training))
