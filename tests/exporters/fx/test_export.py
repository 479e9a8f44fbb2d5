from dataclasses import replace

import pytest
import torch

from tensorcse.dialects.aten.fake_values import share_storage
from tensorcse.exporters.fx import export_graph, export_in_place
from tensorcse.importers.fx import import_graph
from tensorcse.ir.program import Binding, Slot, Var
from tests.support.torch_harness import compare, simplified, traced

aten = torch.ops.aten


def mixed(x, index):
    values, order = x.sort(dim=0, descending=True)
    picked = x[:, index] * torch.tensor([2.0, -0.0])
    return torch.cat([values, picked.double().float()], 1), order.split(1)[0]


def test_round_trip_keeps_code_and_metadata():
    graph = traced(mixed, torch.randn(3, 4), torch.tensor([0, 2]))
    graph.graph.eliminate_dead_code()
    graph.recompile()
    for node in graph.graph.nodes:
        node.meta["custom"] = {"name": node.name}
    copy = export_graph(import_graph(graph, "eager"))
    assert all(node.meta["custom"] == {"name": node.name} for node in copy.graph.nodes)
    assert copy.code.partition("\n    ")[2] == graph.code.partition("\n    ")[2]


def test_in_place_keeps_nodes_and_repairs_aliasing():
    def function(x):
        return x.exp().sum() + x.exp().view(-1).sin()

    graph = traced(function, torch.randn(3, 4))
    before = list(graph.graph.nodes)
    export_in_place(simplified(graph))
    graph.graph.lint()
    assert set(graph.graph.nodes) < set(before)
    (view,) = graph.graph.find_nodes(op="call_function", target=aten.view.default)
    assert share_storage(view.meta["val"], view.args[0].meta["val"])
    compare(graph, function, torch.randn(3, 4))


@pytest.mark.parametrize("in_place", [False, True])
def test_new_and_repeated_bindings_get_fake_values(in_place):
    """What a planner does: compute a value in two pieces, and once more as a whole."""
    graph = traced(lambda x: x.exp(), torch.randn(6, 4), mode="symbolic")
    module = import_graph(graph, "eager")
    (x,), (exp,) = module.main.params, module.main.bindings
    top, bottom, first, second, joined, total = (Var() for _ in range(6))
    again = Var(exp.results[0].type)
    module.main.bindings = [
        Binding("aten.slice.Tensor", (x,), [top], {"end": 1}),
        Binding("aten.slice.Tensor", (x,), [bottom], {"dim": 0, "start": 1}),
        replace(exp, operands=(top,), results=[first]),
        replace(exp, operands=(bottom,), results=[second]),
        Binding("aten.cat.default", (first, second), [joined], {"tensors": (Slot(0), Slot(1))}),
        exp,
        replace(exp, results=[again]),
        Binding("aten.addcmul.default", (joined, exp.results[0], again), [total]),
    ]
    module.main.results = [total]
    if in_place:
        export_in_place(module)
    else:
        graph = export_graph(module)
    nodes = graph.graph.find_nodes(op="call_function", target=aten.exp.default)
    values = [node.meta["val"] for node in nodes]
    rows = x.origin.meta["val"].shape[0]
    assert [str(value.shape[0]) for value in values] == ["1", str(rows - 1), str(rows), str(rows)]
    assert not share_storage(values[2], values[3])
    compare(graph, lambda x: x.exp() + x.exp() ** 2, torch.randn(9, 4))


def test_unknown_calls_pass_through():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = torch.nn.Sequential(torch.nn.Linear(4, 4))

        def forward(self, x):
            y = torch.nn.functional.relu(self.inner(x)).add_(self.inner[0].bias)
            return {"rows": [y[1:, ...], torch.exp(y), torch.exp(y)], "none": None}

    graph, x = torch.fx.symbolic_trace(Model()), torch.randn(3, 4)
    copy = export_graph(simplified(graph))
    assert len(copy.graph.nodes) == len(graph.graph.nodes)
    torch.testing.assert_close(dict(copy(x)), dict(graph(x)))
