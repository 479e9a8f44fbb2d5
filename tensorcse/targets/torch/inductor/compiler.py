"""Compiles with Inductor, and rewrites each graph on its way there."""

import functools
import hashlib
import operator
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import fx

from tensorcse.errors import InputError
from tensorcse.support import torch_private
from tensorcse.targets.torch.training.partitioning import Partition

Rewrite = Callable[[fx.GraphModule], None]
CustomGraphPass = torch_private.custom_graph_pass.CustomGraphPass
CustomPartitionerFn = torch_private.custom_graph_pass.CustomPartitionerFn

_HOOK = "joint_custom_post_pass"  # fires for inference too, and after attention is fused
_PARTITIONER = "custom_partitioner_fn"
_RETRACE = {"enable_autograd_cache": False, "enable_remote_autograd_cache": False}


class Compiled(NamedTuple):
    """`skipped` names the hooks that Inductor should have called, and did not."""

    run: Callable[..., Any]
    is_cached: bool
    skipped: list[str]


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
    steering: Mapping[str, Any] | None = None,
    backward_at_once: bool = False,
) -> Compiled:
    """`rewrite` may depend only on its graph, `key` and this package's source, as the caches do.

    A hit in the outer cache skips it. `always_rewrite` uses only the inner one, of compiled code.
    `steering` are options that give way to the user's, and a pass that runs after theirs.
    """
    compiler, steering = _configured(mode, options), dict(steering or {})

    def users(name: str) -> Any:
        return compiler.config.get(name, getattr(torch_private.inductor_config, name))

    rewriting = compiler.config[_HOOK] = _ChainedPass(users(_HOOK), rewrite, key)
    if partition is not None:
        compiler.config[_PARTITIONER] = _Partitioner(users(_PARTITIONER), partition)
    scheduling = None
    if (own := steering.pop(torch_private.SCHEDULER_HOOK, None)) is not None:
        scheduling = _chained_scheduling(users(torch_private.SCHEDULER_HOOK), own)
        compiler.config[torch_private.SCHEDULER_HOOK] = scheduling
    compiler.config = steering | compiler.config
    # The partitioner's own merging takes 0.0 and -0.0 for one number.
    settings = {"cse": False, **(_RETRACE if always_rewrite else {})}
    if partition is not None:
        settings["enable_remote_autograd_cache"] = False  # marks are local
        # A subgraph of the backward pass would overwrite the inputs that share an index with a
        # donated one of its caller.
        settings["donated_buffer"] = False
    if backward_at_once:  # an error in it can then be caught, and no measured step compiles
        settings["force_non_lazy_backward_lowering"] = True
    traced, generated = _cache_hits()
    with torch_private.aot_config.patch(settings):
        run = compiler(module, inputs)
    is_cached, has_cached_code = map(operator.gt, _cache_hits(), (traced, generated), strict=True)
    skipped = [] if rewriting.has_run or is_cached else [_HOOK]
    if scheduling is not None and not (scheduling.has_run or has_cached_code):
        skipped.append(torch_private.SCHEDULER_HOOK)
    return Compiled(run, is_cached, skipped)


def _cache_hits() -> tuple[int, int]:
    return torch_private.counters["aot_autograd"]["autograd_cache_hit"], torch_private.counters[
        "inductor"
    ]["fxgraph_cache_hit"]


def mark_of(module: fx.GraphModule, key: object) -> Path:
    """A file beside Inductor's caches, for what a hit in them would not tell about a graph."""
    text = module.print_readable(print_output=False, include_stride=True, include_device=True)
    inputs = (n.meta.get("example_value") for n in module.graph.find_nodes(op="placeholder"))
    trained = [getattr(value, "requires_grad", False) for value in inputs]
    modes = torch.is_grad_enabled(), torch_private.is_any_autocast_enabled(), torch.__version__
    attention = torch.backends.cuda.flash_sdp_enabled(), torch.backends.cuda.cudnn_sdp_enabled()
    named = repr((text, trained, modes, attention, key, source_hash()))
    digest = hashlib.sha256(named.encode()).hexdigest()
    return Path(torch_private.cache_dir(), f"tensorcse-{digest[:32]}")


def _configured(mode: str | None, options: Mapping[str, Any]) -> Any:
    compiler = torch_private.InductorWrapper(None, None, None)
    try:
        compiler.apply_mode(mode)
        compiler.apply_options(dict(options))
    except RuntimeError as error:
        # The message goes on to list several hundred options.
        raise InputError(str(error).partition(", known options")[0]) from None
    return compiler


class _ChainedPass(CustomGraphPass):  # type: ignore[misc, valid-type]
    """The user's passes and then ours, as one, since PyTorch 2.11 takes no list."""

    def __init__(self, earlier: Any, rewrite: Rewrite, key: object) -> None:
        passes = earlier if isinstance(earlier, list | tuple) else [earlier]
        self._earlier = [each for each in passes if each is not None]
        self._rewrite, self._key, self.has_run = rewrite, key, False

    def __call__(self, graph: fx.Graph) -> None:
        for each in self._earlier:
            each(graph)
        # The hook also fires for each subgraph, which is rewritten together with its caller.
        if "desc" in graph.output_node().meta:
            torch_private.stable_topological_sort(graph)  # Inductor's patterns leave it unsorted
            assert graph.owning_module is not None
            self.has_run = True
            self._rewrite(graph.owning_module)

    def uuid(self) -> Any:
        """None turns the caches off, as a user's pass without a key does in Inductor."""
        keys = [p.uuid() if isinstance(p, CustomGraphPass) else None for p in self._earlier]
        return None if None in keys else (source_hash(), repr(self._key), *keys)


_SchedulerPass: Any = getattr(  # PyTorch 2.11 has one kind of pass for both
    torch_private.custom_graph_pass, "CustomSchedulerPass", CustomGraphPass
)


class _Scheduling:
    """The user's pass over the scheduler's nodes, and then ours."""

    def __init__(self, theirs: Any, own: Any) -> None:
        self._passes, self.has_run = [each for each in (theirs, own) if each is not None], False

    def __call__(self, nodes: list[Any]) -> list[Any]:
        self.has_run = True
        return functools.reduce(lambda nodes, each: each(nodes), self._passes, nodes)

    def __deepcopy__(self, memo: object) -> _Scheduling:
        return self


class _KeyedScheduling(_Scheduling, _SchedulerPass):  # type: ignore[misc]
    def uuid(self) -> Any:
        return tuple(each.uuid() for each in self._passes)


def _chained_scheduling(theirs: Any, own: Any) -> _Scheduling:
    """A user's pass without a key turns the caches off, as it does in Inductor."""
    has_key = theirs is None or (isinstance(theirs, _SchedulerPass) and theirs.uuid())
    return (_KeyedScheduling if has_key else _Scheduling)(theirs, own)


class _Partitioner(CustomPartitionerFn):  # type: ignore[misc, valid-type]
    def __init__(self, stock: Any, partition: Partition) -> None:
        self._stock, self._partition = stock or torch_private.min_cut_partition, partition

    def __call__(self, gm: fx.GraphModule, joint_inputs: Sequence[object], **options: Any) -> Any:
        stock = functools.partial(self._stock, gm, joint_inputs, **options)
        if "desc" not in gm.graph.output_node().meta:  # a subgraph
            return stock()
        return self._partition(gm, stock, options["num_fwd_outputs"])

    def uuid(self) -> Any:
        if self._stock is torch_private.min_cut_partition:
            return source_hash()
        theirs = self._stock.uuid() if isinstance(self._stock, CustomPartitionerFn) else None
        return theirs and (source_hash(), theirs)

    def __deepcopy__(self, memo: object) -> _Partitioner:
        return self

    def __reduce__(self) -> tuple[type, tuple[str]]:
        """Inductor pickles its configuration to make a cache key."""
        return str, (str(self.uuid()),)


@functools.cache
def source_hash() -> str:
    digest = hashlib.sha256()
    package = Path(__file__).parents[3]
    for path in sorted([*package.rglob("*.py"), *package.rglob("*.json")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()
