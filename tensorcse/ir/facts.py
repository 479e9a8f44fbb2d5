"""What has been learned about sizes from operators that would have failed otherwise."""

from tensorcse.ir import sizes
from tensorcse.ir.sizes import Factor, Size
from tensorcse.ir.types import Shape, Type

_MAX_CHAIN = 64  # equalities that resolving follows one after another, by recursion


class Facts:
    """Holds from the operator that taught it onward.

    `learning` must be off in code that may not run, such as a branch.
    """

    def __init__(self) -> None:
        self.learning = True
        self._equal: dict[Factor, Size] = {}
        self._chain_to: dict[Factor, int] = {}
        self._resolved: dict[Size, Size] = {}
        self._positive: set[Size] = set()
        self._extents: set[Size] = set()

    def resolve(self, size: Size) -> Size:
        if isinstance(size, int) or not self._equal:
            return size
        if size not in self._resolved:
            self._resolved[size] = sizes.substitute(size, self._equal)
        return self._resolved[size]

    def resolve_type(self, type: Type) -> Type:
        if not self._equal:
            return type
        shape, contents = self._resolve_all(type.shape), self._resolve_all(type.contents)
        return Type(type.dtype, shape, contents, type.layout)

    def _resolve_all(self, shape: Shape | None) -> Shape | None:
        return shape and tuple(map(self.resolve, shape))

    def equate(self, a: Size, b: Size) -> Size:
        """Record that an operator forces a = b, and return the simpler of the two."""
        a, b = self.resolve(a), self.resolve(b)
        if a == b:
            return a
        if _rank(a) > _rank(b) or (_rank(a) == _rank(b) and sizes.show(a) > sizes.show(b)):
            a, b = b, a
        # Only a later factor is rewritten to earlier ones, so that resolving ends.
        if self.learning and not isinstance(b, int):
            latest = max(sizes.factors(b), key=_rank)
            rest = b - sizes.of_factor(latest)
            two_factors = rest == 0 and not isinstance(a, int) and a.factor is not None
            if two_factors or max(_rank(a), _rank(rest)) < _rank(latest):
                self._record(latest, a - rest)
        return a

    def _record(self, factor: Factor, value: Size) -> None:
        length = self._chain_to.get(factor, 0) + 1
        if length > _MAX_CHAIN and not isinstance(value, int):
            return
        for earlier in () if isinstance(value, int) else sizes.factors(value):
            self._chain_to[earlier] = max(length, self._chain_to.get(earlier, 0))
        self._equal[factor] = value
        self._resolved.clear()

    def note_positive(self, size: Size) -> None:
        if self.learning and not isinstance(size, int):
            self._positive.add(size)
            if len(size.terms) == 1:
                parts = [sizes.of_factor(f) for f in sizes.factors(size) if f.low >= 0]
                for part in parts:
                    self._positive.add(part)
                    for inner in sizes.arguments(part, "broadcast") + sizes.arguments(part, "min"):
                        self.note_positive(inner)

    def note_extents(self, shape: Shape) -> None:
        """A size such as n-2 is not negative once a tensor has it."""
        if self.learning:
            self._extents.update(s for s in shape if not isinstance(s, int) and s.low < 0)

    def nonnegative(self, size: Size) -> bool:
        return sizes.bounds(size)[0] >= 0 or size in self._extents or self._exceeds(size, 0)

    def positive(self, size: Size) -> bool:
        if sizes.bounds(size)[0] > 0 or size in self._positive:
            return True
        if (choice := sizes.arguments(size, "or_else")) and self.nonnegative(choice[0]):
            return any(map(self.positive, choice))
        if parts := sizes.arguments(size, "broadcast") + sizes.arguments(size, "min"):
            return all(map(self.positive, parts))
        return self._exceeds(size, 1)

    def _exceeds(self, size: Size, least: int) -> bool:
        """Whether a sum of products of positive factors, plus a number, is at least `least`."""
        if isinstance(size, int) or size.factor is not None:
            return False
        total = 0
        for monomial, coefficient in size.terms.items():
            if monomial and (coefficient < 0 or any(f.low < 0 for f, _ in monomial)):
                return False
            if all(self.positive(sizes.of_factor(factor)) for factor, _ in monomial):
                total += coefficient
        return total >= least


def _rank(size: Size | Factor) -> tuple[int, int]:
    return (-1, 0) if isinstance(size, int) else (size.age, size.complexity)
