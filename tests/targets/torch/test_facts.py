"""Facts about PyTorch that the dialect and the backends rely on."""

import pytest
import torch
from torch._functorch.compile_utils import fx_graph_cse
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

from tensorcse.dialects.aten import tables
from tensorcse.dialects.aten.operators import find_target, read_schema
from tests.support.torch_harness import Wrapped, traced

aten = torch.ops.aten


def graphs_at_the_hook(function, *inputs):
    seen = []

    def record(graph):
        seen.append({node.name: dict(node.meta) for node in graph.nodes})

    torch.compile(function, options={"joint_custom_post_pass": record})(*inputs)
    return seen


@pytest.mark.parametrize(("backend", "products"), [("inductor", 3), ("tensorcse", 2)])
def test_inductor_alone_repeats_work_in_inference(backend, products):
    function = torch.compile(lambda x: (x @ x) @ (x @ x), backend=backend)
    _, (code,) = run_and_get_code(function, torch.randn(4, 4))
    assert code.count("extern_kernels.mm(") == products


def test_hook_sees_subgraphs_first_and_only_the_outer_graph_is_described():
    def function(flag, x):
        return torch.cond(flag, lambda: x @ x, lambda: x @ x.t())

    seen = graphs_at_the_hook(function, torch.tensor(True), torch.randn(4, 4))
    assert ["desc" in graph["output"] for graph in seen] == [False, False, True]


def test_joint_graph_tags_phases_and_checkpoints():
    def function(x):
        return checkpoint(lambda x: x @ x.detach(), x, use_reentrant=False)

    (seen,) = graphs_at_the_hook(function, torch.randn(4, 4, requires_grad=True))
    assert {"recompute", "ac_graph_id"} <= seen["mm"].keys()
    assert [seen[name]["partitioner_tag"] for name in ("mm", "mm_1")] == [
        "is_forward",
        "is_backward",
    ]


def test_stock_cse_confuses_signed_zeros():
    graph = traced(lambda x: (x * 0.0).reciprocal() + (x * -0.0).sign(), torch.ones(2))
    merged = len(fx_graph_cse(graph.graph).nodes) < len(graph.graph.nodes)
    assert merged == (torch.__version__ < "2.14")


def test_schemas_hide_aliasing_and_writes():
    x, mean = torch.ones(4, 2), torch.zeros(2)
    assert aten._unsafe_view(x, [8]).data_ptr() == x.data_ptr()
    aten.native_batch_norm(x, None, None, mean, torch.ones(2), True, 0.5, 1e-5)
    assert mean.all()
    for op in ("aten._unsafe_view.default", "aten.native_batch_norm.default"):
        assert not any(parameter.aliased for parameter in read_schema(op).parameters)


def test_tags_mislead_about_randomness():
    attention = read_schema("aten._scaled_dot_product_flash_attention_for_cpu.default")
    assert "nondeterministic_seeded" in attention.tags
    assert "nondeterministic_seeded" not in read_schema("aten.empty.memory_format").tags


def test_operand_order_decides_strides():
    x = torch.ones(3, 3)
    assert (x + x.t()).stride() != (x.t() + x).stride()


def test_exported_programs_check_neither_strides_nor_small_sizes():
    shapes = (({0: torch.export.Dim.DYNAMIC},),)
    program = torch.export.export(Wrapped(torch.exp), (torch.ones(3, 4),), dynamic_shapes=shapes)
    for x in (torch.ones(4, 3).t(), torch.ones(1, 4), torch.ones(0, 4)):
        assert program.module()(x).shape == x.shape


def test_tables_name_real_operators():
    names = {n for table in vars(tables).values() if isinstance(table, frozenset) for n in table}
    aten_names = {name for name in names | tables.SWAPPED.keys() if name.startswith("aten.")}
    assert not {name for name in aten_names if find_target(name) is None}


def test_views_decide_which_of_inductors_patterns_fire():
    def fuses_bias(between):
        torch.compiler.reset()
        function = torch.compile(lambda x, bias: between(x @ x) + bias)
        _, (code,) = run_and_get_code(function, torch.randn(4, 4), torch.randn(4))
        return "extern_kernels.addmm(" in code

    assert fuses_bias(lambda product: product)
    assert not fuses_bias(lambda product: product.view(4, 1, 4).squeeze(1))
