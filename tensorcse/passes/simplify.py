"""The fixpoint: share everything that is provably equal, and drop the rows that are wasted."""

from collections.abc import Callable

from tensorcse.ir.constants import ConstantPool
from tensorcse.ir.program import Module
from tensorcse.passes.cse import Changes, MayMerge, Rewrites, cse
from tensorcse.passes.folding import fold_weights
from tensorcse.passes.lifting import lift
from tensorcse.passes.rows import RowRemoval

MAX_ROUNDS = 32
"""Real models settle in two to four. Stopping early loses savings, never correctness."""


def simplify(
    module: Module,
    rewrites: Rewrites | None = None,
    *,
    after_pass: Callable[[Module], object] = lambda _: None,
    may_merge: MayMerge | None = None,
    rows: RowRemoval | None = None,
) -> Changes:
    """Rewrite `module` in place, and leave every value typed and every function closed."""
    pool, changes = ConstantPool(), Changes()
    rewrites = rewrites or Rewrites()
    lift(module)
    after_pass(module)
    for _ in range(MAX_ROUNDS):
        before = changes.total()
        cse(module.main, module.dialect, rewrites, pool, changes, may_merge)
        after_pass(module)
        folded = fold_weights(module, pool)
        after_pass(module)
        if not folded and changes.total() == before:
            if rows is not None and rows.run(module):
                after_pass(module)
                continue
            rows = None
            # Last, because it hides forms that the rules above would have looked through.
            removed = rewrites.restructure(module.main)
            after_pass(module)
            if not removed:
                break
            changes.simplified.update(removed)
    return Changes(+changes.merged, +changes.simplified, +changes.hoisted, changes.merges)
