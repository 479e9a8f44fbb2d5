"""Constant folding that never inflates the file.

`Transpose(w)` becomes a constant if w then dies. `Expand(1.0, [4096, 4096])` stays as it is.
"""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from tensorcse.ir.constants import NUMPY_DTYPES, Array, Computed, Const, ConstantPool
from tensorcse.ir.dialect import Dialect
from tensorcse.ir.program import Atom, Binding, Module
from tensorcse.ir.types import Type
from tensorcse.passes.lifting import rewire

SMALL_BYTES = 128
"""A tensor that takes about as much room in a file as the node that it replaces."""
MAX_FOLDED_BYTES = 64 << 20
_HELD_BYTES = 64 << 10  # larger results are computed again when they are written
_MAX_RECOMPUTED_DEPTH = 8  # keeps a long chain of folds from costing quadratic time


def fold(binding: Binding, dialect: Dialect, limit: int = SMALL_BYTES) -> Const | None:
    """The value of a pure, typed binding on constants, if it takes at most `limit` bytes."""
    operands = [atom for atom in binding.operands if atom is None or isinstance(atom, Const)]
    if len(operands) < len(binding.operands) or len(binding.results) != 1:
        return None
    result = binding.results[0]
    if result is None or result.type.dtype not in NUMPY_DTYPES:
        return None
    dtype, shape = result.type.dtype, result.type.static_shape
    if shape is None or (nbytes := math.prod(shape) * np.dtype(dtype).itemsize) > limit:
        return None
    if any(c and (not c.readable or c.nbytes > MAX_FOLDED_BYTES) for c in operands):
        return None
    if (evaluate := dialect.evaluator(binding)) is None:
        return None

    def compute() -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(evaluate([c.array() if c else None for c in operands]), dtype)

    try:
        value = compute()
    except ValueError, IndexError, ArithmeticError:
        return None  # the runtime reports it, if this code ever runs
    if value.shape != shape:
        return None
    depths = (c.data.depth for c in operands if c and isinstance(c.data, Computed))
    depth = max(depths, default=0) + 1
    if nbytes <= _HELD_BYTES or depth > _MAX_RECOMPUTED_DEPTH:
        return Const.of(value, name=result.name)
    data = Computed(nbytes, lambda: compute().tobytes(), depth)
    return Const(Type(dtype, shape), data, result.name)


def fold_weights(module: Module, pool: ConstantPool) -> int:
    """Fold larger results where the constants that become unused pay for them."""
    uses: Counter[Atom] = Counter()
    for function in module.functions():
        uses.update(function.results)
        uses.update(atom for binding in function.bindings for atom in binding.uses())
    values: dict[Atom, Atom] = {}
    main, kept = module.main, []
    for binding in main.bindings:
        if values:
            rewire(binding, lambda atom: values.get(atom, atom))
        freed = _freed_bytes(binding.operands, uses)
        limit = min(freed + SMALL_BYTES, MAX_FOLDED_BYTES)
        if freed and (const := fold(binding, module.dialect, limit)):
            (result,) = binding.defines()
            values[result] = pool.intern(const)
            uses[values[result]] += uses[result]
            uses.subtract(binding.uses())
        else:
            kept.append(binding)
    main.bindings, main.results = kept, [values.get(atom, atom) for atom in main.results]
    return len(values)


def _freed_bytes(operands: Sequence[Atom | None], uses: Counter[Atom]) -> int:
    constants = [atom for atom in operands if isinstance(atom, Const)]
    if not constants:
        return 0
    return sum(c.stored_bytes for c, n in Counter(constants).items() if uses[c] == n)
