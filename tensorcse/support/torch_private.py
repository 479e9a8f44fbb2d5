"""Every name of PyTorch's that is private, and that a new release may therefore move or drop.

Each is looked up when it is first asked for, so that `tensorcse_eager` needs none of Inductor's.
"""

import sys
from pkgutil import resolve_name
from typing import Any

PLACES = {
    # Operators and dispatch
    "OpOverload": "torch._ops:OpOverload",
    "HigherOrderOperator": "torch._ops:HigherOrderOperator",
    "get_decompositions": "torch._decomp:get_decompositions",
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "DispatchKey": "torch._C:DispatchKey",
    "DispatchKeySet": "torch._C:DispatchKeySet",
    "has_kernel": "torch._C:_dispatch_has_computed_kernel_for_dispatch_key",
    "push_dispatch_mode": "torch._C:_push_on_torch_dispatch_stack",
    "pop_dispatch_mode": "torch._C:_pop_torch_dispatch_stack",
    "count_dispatch_modes": "torch._C:_len_torch_dispatch_stack",
    "enable_python_dispatcher": "torch._dispatch.python:enable_python_dispatcher",
    "DisableAutocast": "torch._C:_DisableAutocast",
    "is_any_autocast_enabled": "torch._C:_is_any_autocast_enabled",
    # Fake values
    "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
    "FakeTensorMode": "torch._subclasses.fake_tensor:FakeTensorMode",
    "extract_tensor_metadata": "torch.fx.passes.shape_prop:_extract_tensor_metadata",
    "tree_leaves": "torch.utils._pytree:tree_leaves",
    "tree_map_only": "torch.utils._pytree:tree_map_only",
    # Autograd and its profiler
    "next_sequence_number": "torch._C:_autograd._get_sequence_nr",
    "is_profiler_enabled": "torch._C:_autograd._profiler_enabled",
    "enable_legacy_profiler": "torch._C:_autograd._enable_profiler_legacy",
    "disable_legacy_profiler": "torch._C:_autograd._disable_profiler_legacy",
    "ProfilerConfig": "torch._C:_profiler.ProfilerConfig",
    "ProfilerState": "torch._C:_profiler.ProfilerState",
    "ExperimentalConfig": "torch._C:_profiler._ExperimentalConfig",
    "TrainingVerifier": "torch._export.verifier:TrainingIRVerifier",
    # Dynamo
    "dynamo_config": "torch._dynamo:config",
    "dynamo_errors": "torch._dynamo.exc:",
    "dynamo_thread": "torch._dynamo.symbolic_convert:tls",
    "counters": "torch._dynamo.utils:counters",
    "callback_handler": "torch._dynamo.callback:callback_handler",
    "GuardBuilder": "torch._dynamo.guards:GuardBuilder",
    "install_guard": "torch._dynamo.guards:install_guard",
    "AttrSource": "torch._dynamo.source:AttrSource",
    "GlobalSource": "torch._dynamo.source:GlobalSource",
    "CompileContext": "torch._guards:CompileContext",
    "BackendWrapper": "torch:_TorchCompileWrapper",
    # AOTAutograd
    "aot_config": "torch._functorch.config:",
    "aot_autograd": "torch._dynamo.backends.common:aot_autograd",
    "boxed_nop": "torch._dynamo.backends.debugging:boxed_nop",
    "is_primal": "torch._functorch._aot_autograd.utils:_is_primal",
    "min_cut_partition": "torch._functorch.partitioners:min_cut_rematerialization_partition",
    "extract_passes": "torch._functorch.partitioners:_extract_fwd_bwd_modules",
    # Inductor
    "InductorWrapper": "torch:_TorchCompileInductorWrapper",
    "inductor_config": "torch._inductor.config:",
    "inductor_ir": "torch._inductor.ir:",
    "inductor_prims": "torch._inductor.inductor_prims:",
    "lowering": "torch._inductor.lowering:",
    "custom_graph_pass": "torch._inductor.custom_graph_pass:",
    "V": "torch._inductor.virtualized:V",
    "cache_dir": "torch._inductor.runtime.cache_dir_utils:cache_dir",
    "list_mode_options": "torch._inductor:list_mode_options",
    "stable_topological_sort": "torch._inductor.pattern_matcher:stable_topological_sort",
}

SCHEDULER_HOOK = "_pre_fusion_custom_pass"
COMPILING_FRAME, CALLING_FRAME = "_compile", "compile_wrapper"
"""Dynamo's functions that are on the stack while it compiles, and while a compiled call runs."""


def __getattr__(name: str) -> Any:
    if name not in PLACES:
        raise AttributeError(name)
    return globals().setdefault(name, resolve_name(PLACES[name]))


def schema_of(operator: Any) -> Any:
    return operator._schema


def storage_address(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)


def write_count(tensor: Any) -> int:
    return int(tensor._version)


def as_written(number: Any) -> Any:
    """The SymPy form of a symbolic number, without what guards have found out since."""
    return number.node._expr


def sequence_number(autograd_node: Any) -> int:
    return int(autograd_node._sequence_nr())


def copy_guards(program: Any, to: Any) -> None:
    to._guards_code = list(program._guards_code)


def unwrapped_backend(backend: object) -> Any:
    return getattr(backend, "_torchdynamo_orig_backend", backend)


def generated_modules() -> list[Any]:
    """The code that Inductor has loaded, if it is in use."""
    caches = sys.modules.get("torch._inductor.codecache")
    return list(caches.PyCodeCache.modules) if caches else []
