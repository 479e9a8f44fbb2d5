"""Runs rewritten ATen graphs one operator at a time, with no compiler."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._functorch import config
from torch._functorch.partitioners import min_cut_rematerialization_partition


def compile_graph(
    module: fx.GraphModule, inputs: Sequence[Any], rewrite: Callable[[fx.GraphModule], None]
) -> Callable[..., Any]:
    """`rewrite` gets the inference graph, or forward and backward pass as one graph."""

    def inference(graph: fx.GraphModule, examples: list[Any]) -> Any:
        rewrite(graph)
        return boxed_nop(graph, examples)

    def partition(joint: fx.GraphModule, examples: Any, **options: Any) -> Any:
        rewrite(joint)
        with config.patch(cse=False):  # it takes 0.0 and -0.0 for one number
            return min_cut_rematerialization_partition(joint, examples, **options)

    compiler = aot_autograd(
        fw_compiler=boxed_nop,
        inference_compiler=inference,
        partition_fn=partition,
        keep_inference_input_mutations=True,
    )
    return compiler(module, inputs)
