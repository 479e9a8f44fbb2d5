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
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.pattern_matcher import stable_topological_sort

from tensorcse.errors import InputError

Rewrite = Callable[[fx.GraphModule], None]

_HOOK = "joint_custom_post_pass"  # fires for inference too, and after attention is fused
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
) -> Callable[..., Any]:
    """`rewrite` may depend only on its graph, `key` and this package's source, as the caches do.

    A hit in the outer cache skips it. `always_rewrite` uses only the inner one, of compiled code.
    """
    compiler = _configured(mode, options)
    earlier = compiler.config.get(_HOOK, getattr(config, _HOOK))
    compiler.config[_HOOK] = _ChainedPass(earlier, rewrite, key)
    with autograd_config.patch(_RETRACE if always_rewrite else {}):
        compiled: Callable[..., Any] = compiler(module, inputs)
    return compiled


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


@functools.cache
def source_hash() -> str:
    digest = hashlib.sha256()
    package = Path(__file__).parents[1]
    for path in sorted([*package.rglob("*.py"), *package.rglob("*.json")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()
