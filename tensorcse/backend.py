"""The `torch.compile` backends "tensorcse" and "tensorcse_eager".

The rest of the package is imported only where an error in it is caught, since it uses names of
PyTorch's that a new release may drop.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from tensorcse.errors import InputError
from tensorcse.support import torch_private
from tensorcse.support.torch_private import dynamo_errors
from tensorcse.targets.torch import PLANNING_OPTIONS

if TYPE_CHECKING:
    from tensorcse.driver.torch.compilation import Compilation

_OWN_OPTIONS = (*PLANNING_OPTIONS, "report")
_SIGNALS = (dynamo_errors.RestartAnalysis, dynamo_errors.SkipFrame)  # meant for Dynamo


def inductor_backend(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Remove repeated work, then compile with Inductor.

    `options` are Inductor's own, "mode", "memory_budget", "policy", "capture", and "report", a
    function that gets each graph's Report or the path of an HTML page.
    """
    own, rest = _split(options)
    mode = rest.pop("mode", mode)

    def ours() -> Compilation:
        from tensorcse.driver.torch.inductor_compilation import InductorCompilation

        return InductorCompilation(module, inputs, own, mode, rest)

    def theirs() -> Any:
        return torch_private.InductorWrapper(mode, rest, None)(module, inputs)

    return _compile(ours, theirs)


def _release_cuda_graphs() -> None:
    if torch.cuda.is_initialized():
        torch_private.InductorWrapper("reduce-overhead", None, None).reset()


# `torch.compiler.reset` looks for it.
inductor_backend.reset = _release_cuda_graphs  # type: ignore[attr-defined]


def eager_backend(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Remove repeated work, and run what is left on PyTorch's own kernels."""
    own, rest = _split(options)
    if unknown := [*rest, *(["mode"] if mode else [])]:
        raise InputError(
            f"tensorcse_eager has no option {unknown[0]!r}; "
            "it takes 'memory_budget', 'policy', 'capture' and 'report'"
        )

    def ours() -> Compilation:
        from tensorcse.driver.torch.compilation import EagerCompilation

        return EagerCompilation(module, inputs, own)

    return _compile(ours, lambda: module.forward)


def _split(options: Mapping[str, Any] | None) -> tuple[dict[str, Any], dict[str, Any]]:
    rest = dict(options or {})
    return {name: rest.pop(name) for name in _OWN_OPTIONS if name in rest}, rest


def _compile(ours: Callable[[], Compilation], theirs: Callable[[], Any]) -> Callable[..., Any]:
    """An error that `theirs` raises as well is the program's own."""
    try:
        compiled = (compilation := ours()).compile()
    except (InputError, *_SIGNALS):
        raise
    except Exception as error:
        compiled = theirs()
        _report_failure(error)
    else:
        compilation.deliver()
    return compiled


def _report_failure(error: Exception) -> None:
    cause = str(error).strip().partition("\n")[0][:200]
    warnings.warn(
        "tensorcse: this graph was compiled without tensorcse, and has no memory budget, "
        f"after an error of ours: {type(error).__name__}: {cause}",
        stacklevel=3,
    )


def _warn_of_uncompiled(backend: object, options: Mapping[str, Any]) -> None:
    if backend in (inductor_backend, eager_backend) and options.get("memory_budget") is not None:
        warnings.warn(
            "tensorcse: a graph break leaves the memory budget unenforced: Dynamo runs the whole "
            "function uncompiled, as after a break in a loop; fullgraph=True shows the break",
            stacklevel=1,
        )


with suppress(ImportError, AttributeError):  # the first compilation then reports it
    from tensorcse.targets.torch.dynamo import on_giving_up

    on_giving_up(_warn_of_uncompiled)
