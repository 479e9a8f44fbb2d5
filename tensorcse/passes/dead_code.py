"""Removal of bindings and optional results that nothing reads."""

from tensorcse.ir.dialect import Dialect, Permit, permits
from tensorcse.ir.program import Atom, Function


def remove_dead_code(function: Function, dialect: Dialect, cache: dict[object, Permit]) -> None:
    """One reverse pass over a function whose bodies are closed."""
    live: set[Atom | None] = set(function.results)
    kept = []
    for binding in reversed(function.bindings):
        results = binding.results
        if live.isdisjoint(results):
            if Permit.DELETE in permits(dialect, binding, cache):
                continue
        elif len(results) > 1:
            for index, result in enumerate(results):
                if result not in live and dialect.optional_result(binding, index):
                    results[index] = None
        live.update(binding.uses())
        kept.append(binding)
    function.bindings = kept[::-1]
