"""What PyTorch allocates during a call, seen without touching the user's profiler or counters."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterable
from contextlib import ExitStack
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import torch
from torch._C import _autograd, _profiler
from torch.utils._python_dispatch import TorchDispatchMode

from tensorcse.runtimes.fake_values import is_strided, leaves


class Rise(NamedTuple):
    """In bytes, above what was held at the start."""

    peak: int
    held: int


class Recorder(Protocol):
    """Each `stop` gives the rise since the latest `start`, on the same thread."""

    def start(self, given: Iterable[object]) -> None: ...

    def stop(self) -> Rise: ...


def recorder(device: str) -> Recorder:
    """A thread has room for one profiler, and the user's comes first."""
    return _Counter(device) if _autograd._profiler_enabled() else Profiler(device)


def may_resume(earlier: Recorder) -> bool:
    """Another kind could not see the frees of what that one saw allocated."""
    return isinstance(earlier, _Counter) or not _autograd._profiler_enabled()


class Profiler:
    """PyTorch's older profiler, which unlike Kineto belongs to one thread alone."""

    def __init__(self, device: str) -> None:
        self._usage = f"{device}_memory_usage"

    def start(self, given: Iterable[object] = ()) -> None:
        flags = False, True, False, False, False  # shapes, memory, stacks, flops, modules
        state, extra = _profiler.ProfilerState.CPU, _profiler._ExperimentalConfig()
        _autograd._enable_profiler_legacy(_profiler.ProfilerConfig(state, *flags, extra))

    def stop(self) -> Rise:
        threads: Any = _autograd._disable_profiler_legacy()
        events = [e for thread in threads for e in thread if e.kind() == "memory_alloc"]
        events.sort(key=lambda event: event.start_us())
        levels = list(accumulate((getattr(e, self._usage)() for e in events), initial=0))
        return Rise(max(levels), levels[-1])


class _Counter(TorchDispatchMode):
    """Follows the tensors that operators and Inductor's code make; not a C++ kernel's workspace."""

    supports_higher_order_operators = True

    def __init__(self, device: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device, self._live, self._peak = device, 0, 0
        self._known: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._restoring = ExitStack()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def start(self, given: Iterable[object]) -> None:
        self._known.update(self._storages(given))
        self._live = self._peak = 0
        # Inductor's code allocates past the dispatcher, through a global of its module.
        name, caches = f"empty_strided_{self._device}", sys.modules.get("torch._inductor.codecache")
        for module in caches.PyCodeCache.modules if caches else ():
            if hasattr(module, name):
                self._restoring.callback(setattr, module, name, getattr(module, name))
                setattr(module, name, self._allocate)
        torch._C._push_on_torch_dispatch_stack(self)

    def stop(self) -> Rise:
        torch._C._pop_torch_dispatch_stack(None)
        self._restoring.close()
        return Rise(self._peak, self._live)

    def _allocate(self, size: Any, stride: Any, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(size, stride, dtype=dtype, device=self._device)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        given = self._storages((args, kwargs))
        self._known.update(given)
        if given and self._is_custom(func):  # its own calls count too
            torch._C._push_on_torch_dispatch_stack(self)
            try:
                key = getattr(torch._C.DispatchKey, self._device.upper())
                result = func._op_dk(key, *args, **kwargs)
            finally:
                torch._C._pop_torch_dispatch_stack(None)
        else:
            result = func(*args, **kwargs)
        for storage in self._storages(result):
            if storage not in self._known:
                self._known.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _is_custom(self, func: Any) -> bool:
        if not isinstance(func, torch._ops.OpOverload) or func.namespace in ("aten", "prims"):
            return False
        key = self._device.upper()
        return bool(torch._C._dispatch_has_computed_kernel_for_dispatch_key(func.name(), key))

    def _add(self, nbytes: int) -> None:
        self._live += nbytes
        self._peak = max(self._peak, self._live)

    def _storages(self, values: object) -> list[torch.UntypedStorage]:
        tensors = (v for v in leaves(values) if isinstance(v, torch.Tensor) and is_strided(v))
        return [each.untyped_storage() for each in tensors if each.device.type == self._device]
