"""Compiles with Inductor, and rewrites each graph on its way there."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._functorch import config as autograd_config
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass, CustomPartitionerFn
from torch._inductor.pattern_matcher import stable_topological_sort
from torch._inductor.runtime.cache_dir_utils import cache_dir

from tensorcse.errors import InputError
from tensorcse.runtimes.partitioning import Partition

Rewrite = Callable[[fx.GraphModule], None]

_HOOK = "joint_custom_post_pass"  # fires for inference too, and after attention is fused
_PARTITIONER = "custom_partitioner_fn"
_RETRACE = {"enable_autograd_cache": False, "enable_remote_autograd_cache": False}


def compile_graph(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    rewrite: Rewrite,
    mode: str | None,
    options: Mapping[str, Any],
    *,
    key: object,
    always_rewrite: bool,
    partition: Partition | None = None,
) -> Callable[..., Any]:
    """`rewrite` may depend only on its graph, `key` and this package's source, as the caches do.

    A hit in the outer cache skips it. `always_rewrite` uses only the inner one, of compiled code.
    """
    compiler = _configured(mode, options)
    earlier = compiler.config.get(_HOOK, getattr(config, _HOOK))
    compiler.config[_HOOK] = _ChainedPass(earlier, rewrite, key)
    if partition is not None:
        stock = compiler.config.get(_PARTITIONER, getattr(config, _PARTITIONER))
        compiler.config[_PARTITIONER] = _Partitioner(stock, partition)
    # The partitioner's own merging takes 0.0 and -0.0 for one number.
    settings = {"cse": False, **(_RETRACE if always_rewrite else {})}
    if partition is not None:
        settings["enable_remote_autograd_cache"] = False  # marks are local
        # A subgraph of the backward pass would overwrite the inputs that share an index with a
        # donated one of its caller.
        settings["donated_buffer"] = False
    with autograd_config.patch(settings):
        compiled: Callable[..., Any] = compiler(module, inputs)
    return compiled


def mark_of(module: fx.GraphModule, key: object) -> Path:
    """A file beside Inductor's caches, to note that a graph has to be rewritten every time."""
    digest = hashlib.sha256(repr((module.code, key)).encode()).hexdigest()
    return Path(cache_dir(), f"tensorcse-{digest[:32]}")


def sizes_at_hand(inputs: Sequence[Any]) -> list[int]:
    """What the dynamic sizes are in this call. The caches leave that out."""
    return [each.node.hint for each in inputs if isinstance(each, torch.SymInt)]


def release_cuda_graphs() -> None:
    if torch.cuda.is_initialized():
        _configured("reduce-overhead", {}).reset()


def _configured(mode: str | None, options: Mapping[str, Any]) -> Any:
    compiler = torch._TorchCompileInductorWrapper(None, None, None)
    try:
        compiler.apply_mode(mode)
        compiler.apply_options(dict(options))
    except RuntimeError as error:
        # The message goes on to list several hundred options.
        raise InputError(str(error).partition(", known options")[0]) from None
    return compiler


class _ChainedPass(CustomGraphPass):
    """The user's passes and then ours, as one, since PyTorch 2.11 takes no list."""

    def __init__(self, earlier: Any, rewrite: Rewrite, key: object) -> None:
        passes = earlier if isinstance(earlier, list | tuple) else [earlier]
        self._earlier = [each for each in passes if each is not None]
        self._rewrite, self._key = rewrite, key

    def __call__(self, graph: fx.Graph) -> None:
        for each in self._earlier:
            each(graph)
        # The hook also fires for each subgraph, which is rewritten together with its caller.
        if "desc" in graph.output_node().meta:
            stable_topological_sort(graph)  # Inductor's patterns leave it unsorted
            assert graph.owning_module is not None
            self._rewrite(graph.owning_module)

    def uuid(self) -> Any:
        """None turns the caches off, as a user's pass without a key does in Inductor."""
        keys = [p.uuid() if isinstance(p, CustomGraphPass) else None for p in self._earlier]
        return None if None in keys else (source_hash(), repr(self._key), *keys)


class _Partitioner(CustomPartitionerFn):
    def __init__(self, stock: Any, partition: Partition) -> None:
        self._stock, self._partition = stock or min_cut_rematerialization_partition, partition

    def __call__(self, gm: fx.GraphModule, joint_inputs: Sequence[object], **options: Any) -> Any:
        stock = functools.partial(self._stock, gm, joint_inputs, **options)
        if "desc" not in gm.graph.output_node().meta:  # a subgraph
            return stock()
        return self._partition(gm, stock, options["num_fwd_outputs"])

    def uuid(self) -> Any:
        """It runs on every compilation; each pass's code is cached by that pass's graph."""
        return source_hash()

    def __deepcopy__(self, memo: object) -> _Partitioner:
        return self

    def __reduce__(self) -> tuple[type, tuple[str]]:
        """Inductor pickles its configuration to make a cache key."""
        return str, (self.uuid(),)


@functools.cache
def source_hash() -> str:
    digest = hashlib.sha256()
    package = Path(__file__).parents[1]
    for path in sorted([*package.rglob("*.py"), *package.rglob("*.json")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()
