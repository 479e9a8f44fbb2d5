"""The view of a model's sizes that chunks are planned in, and the run-time test that it holds.

Nothing proves that a mask is as long as its tokens, or that a batch is not empty. So the planner
assumes what the sample shows, and a loop whose inputs break that runs as one piece.
"""

from collections.abc import Iterator, Mapping
from functools import reduce

from tensorcse.dialects.onnx.code import Code
from tensorcse.ir import sizes
from tensorcse.ir.facts import Facts
from tensorcse.ir.program import Atom, Module, Var
from tensorcse.ir.sizes import Applied, Factor, Size
from tensorcse.ir.types import UNKNOWN, Type

_MAX_ROUNDS = 4


class Assumptions:
    """Retypes the main function in place, and keeps the proven types in `proven`."""

    def __init__(self, module: Module, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._module, main = module, module.main
        variables = [*main.params, *(var for binding in main.bindings for var in binding.defines())]
        self.proven: dict[Atom, Type] = {var: var.type for var in variables}
        self.sources: dict[Factor, tuple[Var, int]] = {}
        self.values: dict[Factor, int] = {}
        self._equal: dict[Factor, Size] = {}
        self._assumed: list[tuple[Factor, Size]] = []
        self._positive: list[Size] = []
        for factor, (param, axis) in input_sizes(module).items():
            self.sources[factor], self.values[factor] = (param, axis), shapes[param.name][axis]
            if self.values[factor]:
                self._equal[factor] = size = sizes.symbol(str(factor), low=1)
                (positive,) = sizes.factors(size)
                self.sources[positive], self.values[positive] = (param, axis), self.values[factor]
                self._positive.append(size)
        for _ in range(_MAX_ROUNDS):
            applied, count = self._retype(), len(self._assumed)
            for factor in applied:
                self._relate(factor)
            if len(self._assumed) == count:
                return
        self._retype()

    def guard(self, code: Code) -> Atom | None:
        """A boolean that is true where the assumptions hold; None if nothing was assumed."""
        free = [size for size in self._positive if sizes.substitute(size, self._equal) == size]
        tests = [code.emit("Less", 0, code.size(size)) for size in free]
        pairs = ((code.size(sizes.of_factor(a)), code.size(b)) for a, b in self._assumed)
        tests += [code.emit("Equal", a, b) for a, b in pairs]
        return reduce(lambda a, b: code.emit("And", a, b), tests) if tests else None

    def _retype(self) -> list[Applied]:
        """Return the sizes that could not be reduced, oldest first."""
        main, dialect, facts = self._module.main, self._module.dialect, Facts()
        for param in main.params:
            type = self.proven[param]
            shape = type.shape and tuple(sizes.substitute(size, self._equal) for size in type.shape)
            param.type = Type(type.dtype, shape)
        seen: dict[Size, None] = {}
        for binding in main.bindings:
            for atom in binding.uses():
                atom.type = facts.resolve_type(atom.type)
            types = [*(dialect.infer(binding, facts) or ()), *[UNKNOWN] * len(binding.results)]
            for var, type in zip(binding.results, types, strict=False):
                if var is not None:
                    var.type = type
                    facts.note_extents(type.shape or ())
                    seen.update(dict.fromkeys(type.shape or ()))
        for atom in self.proven:
            atom.type = facts.resolve_type(atom.type)
        return list(
            dict.fromkeys(
                f for size in seen for f in nested_factors(size) if isinstance(f, Applied)
            )
        )

    def _relate(self, applied: Applied) -> None:
        args = sorted((sizes.substitute(arg, self._equal) for arg in applied.args), key=sizes.show)
        symbols = {f for arg in args for f in nested_factors(arg) if f in self.sources}
        ordered = sorted(symbols, key=lambda symbol: -symbol.age)
        for index, symbol in enumerate(ordered):
            size, value = sizes.of_factor(symbol), self.values[symbol]
            older = ordered[index + 1 :]
            candidates: list[Size] = [
                sizes.of_factor(f) for f in older if self._name(f) == self._name(symbol) != ""
            ]
            if applied.function == "broadcast" and size in args:
                candidates += [arg for arg in args if symbol not in nested_factors(arg)]
                if any(sizes.substitute(arg, self.values) != 1 for arg in args):
                    candidates.append(1)  # it is stretched
            for other in candidates:
                plain = all(factor in self.sources for factor in sizes.factors(other))
                if plain and sizes.substitute(other, self.values) == value:
                    self._equal[symbol] = other
                    self._assumed.append((symbol, other))
                    return self._relate(applied)
        return None

    def _name(self, symbol: Factor) -> str:
        param, axis = self.sources[symbol]
        return str(param.origin.type.tensor_type.shape.dim[axis].dim_param)


def input_sizes(module: Module) -> dict[Factor, tuple[Var, int]]:
    """The symbol of each dynamic input axis."""
    return {
        factor: (param, axis)
        for param in module.main.params
        for axis, size in enumerate(param.type.shape or ())
        for factor in sizes.factors(size)
    }


def nested_factors(size: Size) -> Iterator[Factor]:
    for factor in sorted(sizes.factors(size), key=lambda f: (f.age, f.complexity)):
        if isinstance(factor, Applied):
            for arg in factor.args:
                yield from nested_factors(arg)
        yield factor
