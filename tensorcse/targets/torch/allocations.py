"""What PyTorch allocates during a call, seen without touching the user's profiler or counters."""

import weakref
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import torch

from tensorcse.dialects.aten.fake_values import is_strided, leaves
from tensorcse.support import torch_private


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
    return Counter(device) if torch_private.is_profiler_enabled() else Profiler(device)


def may_resume(earlier: Recorder) -> bool:
    """Another kind could not see the frees of what that one saw allocated."""
    return isinstance(earlier, Counter) or not torch_private.is_profiler_enabled()


def storages(values: object) -> list[torch.UntypedStorage]:
    tensors = (v for v in leaves(values) if isinstance(v, torch.Tensor) and is_strided(v))
    return [tensor.untyped_storage() for tensor in tensors]


def own_bytes(values: Iterable[torch.Tensor | None]) -> int:
    """A slice counts for its part of a storage, and a stretched tensor for no more than that."""
    tensors = {each for each in values if each is not None and is_strided(each)}
    return sum(min(each.nbytes, each.untyped_storage().nbytes()) for each in tensors)


class Profiler:
    """PyTorch's older profiler, which unlike Kineto belongs to one thread alone."""

    def __init__(self, device: str) -> None:
        self._usage = f"{device}_memory_usage"

    def start(self, given: Iterable[object] = ()) -> None:
        flags = False, True, False, False, False  # shapes, memory, stacks, flops, modules
        torch_private.enable_legacy_profiler(
            torch_private.ProfilerConfig(
                torch_private.ProfilerState.CPU, *flags, torch_private.ExperimentalConfig()
            )
        )

    def stop(self) -> Rise:
        threads = torch_private.disable_legacy_profiler()
        events = [e for thread in threads for e in thread if e.kind() == "memory_alloc"]
        events.sort(key=lambda event: event.start_us())
        levels = list(accumulate((getattr(e, self._usage)() for e in events), initial=0))
        return Rise(max(levels), levels[-1])


class Counter(torch_private.TorchDispatchMode):  # type: ignore[misc]
    """Follows the tensors that operators and Inductor's code make; not a C++ kernel's workspace."""

    supports_higher_order_operators = True

    def __init__(self, device: str) -> None:
        super().__init__()
        self._device, self._live, self._peak = device, 0, 0
        self._known: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._restoring = ExitStack()
        weakref.finalize(self, self._restoring.close)  # an error in a backward pass skips `stop`

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def start(self, given: Iterable[object]) -> None:
        self._known.update(self._storages(given))
        self._live = self._peak = 0
        # Inductor's code allocates past the dispatcher, through a global of its module.
        name = f"empty_strided_{self._device}"
        for module in torch_private.generated_modules():
            if hasattr(module, name):
                self._restoring.callback(setattr, module, name, getattr(module, name))
                setattr(module, name, partial(_allocate, self._device))
        torch_private.push_dispatch_mode(self)

    def stop(self) -> Rise:
        torch_private.pop_dispatch_mode(None)
        self._restoring.close()
        return Rise(self._peak, self._live)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        given = self._storages((args, kwargs))
        self._known.update(given)
        if given and self._is_custom(func):  # its own calls count too
            torch_private.push_dispatch_mode(self)
            try:
                key = getattr(torch_private.DispatchKey, self._device.upper())
                result = func.redispatch(torch_private.DispatchKeySet(key), *args, **kwargs)
            finally:
                torch_private.pop_dispatch_mode(None)
        else:
            result = func(*args, **kwargs)
        for storage in self._storages(result):
            if storage not in self._known:
                self._known.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _is_custom(self, func: Any) -> bool:
        if self._device == "meta" or not isinstance(func, torch_private.OpOverload):
            return False
        if func.namespace in ("aten", "prim", "prims"):
            return False
        key = self._device.upper()
        return bool(torch_private.has_kernel(func.name(), key))

    def _add(self, nbytes: int) -> None:
        self._live += nbytes
        self._peak = max(self._peak, self._live)

    def _storages(self, values: object) -> list[torch.UntypedStorage]:
        return [each for each in storages(values) if each.device.type == self._device]


def _allocate(device: str, size: Any, stride: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(size, stride, dtype=dtype, device=device)
