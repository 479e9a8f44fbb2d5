"""Runs rewritten ATen graphs one operator at a time, with no compiler."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

from tensorcse.support import torch_private
from tensorcse.targets.torch.training.partitioning import Partition


def compile_graph(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    rewrite: Callable[[fx.GraphModule], None],
    partition: Partition | None = None,
) -> Callable[..., Any]:
    """`rewrite` gets the inference graph, or forward and backward pass as one graph."""

    def inference(graph: fx.GraphModule, examples: list[Any]) -> Any:
        rewrite(graph)
        return torch_private.boxed_nop(graph, examples)

    def split(joint: fx.GraphModule, examples: Any, **options: Any) -> Any:
        rewrite(joint)
        stock = partial(torch_private.min_cut_partition, joint, examples, **options)
        with torch_private.aot_config.patch(cse=False):  # it takes 0.0 and -0.0 for one number
            return partition(joint, stock, options["num_fwd_outputs"]) if partition else stock()

    # As one operator, a mean loss over all rows could not run on pieces of them.
    rowwise = torch_private.get_decompositions(
        [torch.ops.aten.nll_loss_forward] if partition else []
    )
    compiler = torch_private.aot_autograd(
        fw_compiler=torch_private.boxed_nop,
        inference_compiler=inference,
        partition_fn=split,
        decompositions=rowwise,
        keep_inference_input_mutations=True,
    )
    compiled: Callable[..., Any] = compiler(module, inputs)
    return compiled
