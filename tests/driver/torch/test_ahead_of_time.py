import io

import pytest
import torch
from torch import nn

from models.repeated_work import REPEATED_WORK
from tensorcse.driver.torch.ahead_of_time import optimize_exported, optimize_graph_module
from tensorcse.errors import InputError
from tests.support.torch_harness import Wrapped, compare, count

DYNAMIC_BATCH = ({0: torch.export.Dim("batch")},)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)

    def forward(self, x):
        features = self.layer(x).relu() + self.layer(x).relu()
        with torch.no_grad():
            frozen = self.layer(x)
        return {"out": self.norm(features) - self.norm(features) * frozen}


def test_exported_program_keeps_its_interface_and_its_original():
    workload = REPEATED_WORK["shared_trunk"]
    model = workload.build()
    program = torch.export.export(model, workload.inputs("odd"), dynamic_shapes=DYNAMIC_BATCH)
    before = str(program)
    optimized, report = optimize_exported(program)
    assert str(program) == before
    assert (count(report.before, "linear"), count(report.after, "linear")) == (9, 5)
    assert str(optimized.graph_signature) == str(program.graph_signature)
    assert optimized.range_constraints == program.range_constraints
    file = io.BytesIO()
    torch.export.save(optimized, file)
    file.seek(0)
    loaded = torch.export.load(file)
    for batch in (0, 1, 5):
        x = torch.randn(batch, 256)
        torch.testing.assert_close(loaded.module()(x), model(x))
    assert not optimize_exported(loaded)[1].merged


@pytest.mark.parametrize("decomposed", [False, True])
def test_state_and_gradients_follow_the_original(decomposed):
    model, reference, x = Stateful(), Stateful(), torch.randn(5, 4)
    reference.load_state_dict(model.state_dict())
    program = torch.export.export(model, (x,))
    optimized = optimize_exported(program.run_decompositions() if decomposed else program)[
        0
    ].module()
    got, want = optimized(x)["out"], reference(x)["out"]
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(optimized.state_dict(), reference.state_dict())
    if not decomposed:  # decomposing drops no_grad
        gradients = [
            torch.autograd.grad(out.square().sum(), each.layer.weight)
            for out, each in ((got, optimized), (want, reference))
        ]
        torch.testing.assert_close(*gradients)


def test_output_that_replaces_a_repeat_keeps_its_name():
    program = torch.export.export(Wrapped(lambda x: (x.exp().sum(), x.exp())), (torch.randn(3),))
    optimized, report = optimize_exported(program)
    assert count(report.after, "exp") == 1
    assert optimized.graph_signature.user_outputs == program.graph_signature.user_outputs


def test_preserved_submodules_can_still_be_unflattened():
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = (Wrapped(lambda x, k=k: x.exp() * k) for k in (2, 3))
            self.third = nn.Tanh()

        def forward(self, x):
            return self.left(x) + self.right(x) + x.tanh() + self.third(x)

    model, inputs = Pair(), (torch.randn(3),)
    program = torch.export.export(model, inputs, preserve_module_call_signature=("right", "third"))
    unflattened = torch.export.unflatten(optimize_exported(program)[0])
    torch.testing.assert_close(unflattened(*inputs), model(*inputs))


def test_graph_module_stays_dynamic_and_untouched():
    workload = REPEATED_WORK["shared_trunk"]
    graph = torch.fx.symbolic_trace(workload.build())
    before = graph.code
    optimized, report = optimize_graph_module(graph, workload.inputs("odd"))
    assert graph.code == before
    assert count(report.merged, "linear") == 4
    compare(optimized, graph, torch.randn(3, 256))


def test_one_example_given_twice_is_two_inputs():
    graph, x = torch.fx.symbolic_trace(lambda a, b: a.exp() - b.exp()), torch.randn(3)
    compare(optimize_graph_module(graph, (x, x))[0], graph, x, x + 1)


@pytest.mark.parametrize("inputs", [torch.ones(2, 4), (torch.ones(2, 5),), ()])
def test_unfit_examples_are_input_errors(inputs):
    with pytest.raises(InputError, match="example"):
        optimize_graph_module(torch.fx.symbolic_trace(nn.Linear(4, 4)), inputs)
