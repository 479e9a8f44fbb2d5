"""The workspace of PyTorch's CPU kernels, measured: which algorithm runs depends on the machine."""

import functools
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch

from tensorcse.dialects.aten import AtenDialect, calls, layouts, tables
from tensorcse.dialects.aten.operators import find_target
from tensorcse.ir.dialect import Permit
from tensorcse.ir.program import Atom, Binding
from tensorcse.ir.sample import Sample
from tensorcse.targets.torch.allocations import Profiler

_SMALLEST = 1 << 14  # bytes of operands and results, below which no workspace matters


class _Zeros(NamedTuple):
    """Zero is a valid index, and pages that are only read take no memory."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def make(self) -> torch.Tensor:
        dtype = getattr(torch, self.dtype)
        span = 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))
        flat = torch.frombuffer(np.zeros(span * dtype.itemsize, np.uint8), dtype=dtype)
        return flat.as_strided(self.shape, self.strides)


def measured(binding: Binding, dialect: AtenDialect, sample: Sample, largest: int) -> int | None:
    """None for a kernel that may not be run, or whose results exceed `largest` bytes."""
    name, results = calls.operator_name(binding), sum(map(sample.nbytes, binding.defines()))
    if results > largest or results + sum(map(sample.nbytes, binding.uses())) < _SMALLEST:
        return None
    if not name.startswith("aten.") or name in tables.UNINITIALIZED:
        return None
    if Permit.MERGE not in dialect.permits(_unpinned(binding)):  # it draws numbers, or writes
        return None
    operands = tuple(_operand(atom, sample) for atom in binding.uses())
    if None in operands:
        return None
    arguments = calls.given_arguments(binding, dialect.schemas[binding.op])
    settings = torch.get_num_threads(), torch.backends.mkldnn.enabled
    return _workspace(binding.op, tuple(arguments.items()), operands, settings)


def _unpinned(binding: Binding) -> Binding:
    attrs = {name: value for name, value in binding.attrs.items() if name != calls.PINNED}
    return Binding(binding.op, binding.operands, binding.results, attrs)


def _operand(atom: Atom, sample: Sample) -> _Zeros | int | None:
    dtype, _, contents, layout = atom.type
    if layout == layouts.NUMBER:
        return sample.size(contents[0]) if contents else None
    shape = sample.shape(atom)
    if not isinstance(layout, layouts.Strided) or layout.device != "cpu" or not math.prod(shape):
        return None
    return _Zeros(str(dtype), shape, tuple(map(sample.size, layout.strides)))


@functools.lru_cache(maxsize=1 << 14)
def _workspace(
    op: str, arguments: tuple[tuple[str, Any], ...], operands: tuple[Any, ...], _settings: object
) -> int | None:
    def run() -> int:
        values: list[Any] = [x.make() if isinstance(x, _Zeros) else x for x in operands]
        kernel: Any = find_target(op)
        decoded = {name: calls.decode(value, values, (), list) for name, value in arguments}
        (profiler := Profiler("cpu")).start()
        try:
            results = kernel(**decoded)
        finally:
            rise = profiler.stop()
        del results
        return rise.peak - rise.held

    # A new thread is outside the tracing, autocast and profiler of the caller's.
    with ThreadPoolExecutor(1) as thread:
        done = thread.submit(run)
    return None if done.exception() else done.result()
