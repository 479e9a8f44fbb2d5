"""Symbolic integers in a canonical form, so that equal sizes are found by hashing.

A size is an int or a polynomial over factors. A factor is a symbol, or a function such as
`min` applied to sizes. Equal forms prove equal values; different forms prove nothing.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping

INF = math.inf
MAX_COMPLEXITY = 256
"""A size with more terms than this, nested ones included, is replaced by a new symbol."""

_serials = itertools.count()


class Symbol:
    """An unknown integer, compared by identity."""

    __slots__ = ("age", "low", "name")
    high = INF
    complexity = 1

    def __init__(self, name: str, low: float) -> None:
        self.name, self.low, self.age = name, low, next(_serials)

    def __str__(self) -> str:
        return self.name or f"s{self.age}"


class Applied:
    """One of `FUNCTIONS` on arguments that it could not be reduced for."""

    __slots__ = ("_hash", "age", "args", "complexity", "function", "high", "low")

    def __init__(
        self, function: str, args: tuple[Size, ...] | frozenset[Size], low: float, high: float
    ) -> None:
        self.function, self.args, self.low, self.high = function, args, low, high
        symbolic = [arg for arg in args if isinstance(arg, Expr)]
        self.age: int = max((arg.age for arg in symbolic), default=0)
        self.complexity: int = 1 + sum(arg.complexity for arg in symbolic)
        self._hash = hash((function, args))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Applied)
            and self.function == other.function
            and self.args == other.args
        )


type Factor = Symbol | Applied
type Monomial = frozenset[tuple[Factor, int]]
_ONE: Monomial = frozenset()


class Expr:
    """A polynomial with at least one factor. Build it with `symbol` and arithmetic."""

    __slots__ = ("_hash", "age", "complexity", "factor", "high", "low", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))
        self.age = self.complexity = 0
        self.low: float = 0
        self.high: float = 0
        self.factor: Factor | None = None  # set where the polynomial is just one factor
        for monomial, coefficient in terms.items():
            low: float = coefficient
            high: float = coefficient
            for factor, power in monomial:
                self.age = max(self.age, factor.age)
                self.complexity += factor.complexity * power
                for _ in range(power):
                    ends = [a * b if a and b else 0 for a in (low, high) for b in bounds(factor)]
                    low, high = min(ends), max(ends)
                if len(terms) == len(monomial) == coefficient == power == 1:
                    self.factor = factor
            self.low += low
            self.high += high

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Expr) and self.terms == other.terms)

    def __add__(self, other: Size) -> Size:
        terms = dict(self.terms)
        for monomial, coefficient in _terms(other).items():
            terms[monomial] = terms.get(monomial, 0) + coefficient
        return _polynomial(terms)

    def __mul__(self, other: Size) -> Size:
        if other == 1:
            return self
        terms: dict[Monomial, int] = {}
        for left, a in self.terms.items():
            for right, b in _terms(other).items():
                monomial = _combine(left, right, 1)
                terms[monomial] = terms.get(monomial, 0) + a * b
        return _polynomial(terms)

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    __radd__ = __add__
    __rmul__ = __mul__

    def __repr__(self) -> str:
        return show(self)


type Size = int | Expr


def symbol(name: str = "", *, low: float = 0) -> Expr:
    """A new unknown. Pass `low=-INF` for a value that is not known to be a tensor's size."""
    return of_factor(Symbol(name, low))


def of_factor(factor: Factor) -> Expr:
    return Expr({frozenset({(factor, 1)}): 1})


def bounds(size: Size | Factor) -> tuple[float, float]:
    return (size, size) if isinstance(size, int) else (size.low, size.high)


def factors(size: Size) -> Iterator[Factor]:
    return (factor for monomial in _terms(size) for factor, _ in monomial)


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


def arguments(size: Size, function: str) -> tuple[Size, ...]:
    """The arguments, if `size` is nothing but one application of `function`."""
    factor = None if isinstance(size, int) else size.factor
    return tuple(factor.args) if isinstance(factor, Applied) and factor.function == function else ()


def at_most(a: Size, b: Size) -> bool:
    """Whether a <= b is proven."""
    return (
        a == b
        or bounds(b - a)[0] >= 0
        or any(at_most(part, b) for part in arguments(a, "min"))
        or any(at_most(a, part) for part in arguments(b, "max"))
    )


def exact_quotient(a: Size, b: Size) -> Size | None:
    """The polynomial q with a = q * b, where b is one term or a multiple of it is a."""
    if b == 0:
        return None
    divisor, scale = next(iter(_terms(b).items()))
    quotient = {}
    for monomial, coefficient in _terms(a).items():
        rest = _combine(monomial, divisor, -1)
        if coefficient % scale == 0 and all(power > 0 for _, power in rest):
            quotient[rest] = coefficient // scale
    whole = _polynomial(quotient)
    return whole if whole * b == a else None


def floordiv(a: Size, b: Size) -> Size:
    if (exact := exact_quotient(a, b)) is not None:
        return exact
    if not isinstance(b, int) or b <= 0:
        return _apply("floordiv", (a, b), 0 if at_most(0, a) and at_most(0, b) else -INF, INF)
    whole = _polynomial({monomial: c // b for monomial, c in _terms(a).items()})
    rest = a - whole * b
    if isinstance(rest, int):
        return whole
    common = math.gcd(b, *(c for monomial, c in rest.terms.items() if monomial))
    rest, b = Expr({m: c // common for m, c in rest.terms.items() if c >= common}), b // common
    low, high = (end if math.isinf(end) else end // b for end in bounds(rest))
    return whole + _apply("floordiv", (rest, b), low, high)


def truncdiv(a: Size, b: Size) -> Size:
    """Division that rounds toward zero."""
    if at_most(0, a) and at_most(0, b):
        return floordiv(a, b)
    if (exact := exact_quotient(a, b)) is not None:
        return exact
    if isinstance(a, int) and isinstance(b, int) and b:
        return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
    low, least = bounds(a)[0], bounds(b)[0]
    return _apply("truncdiv", (a, b), -(-low // least) if low > -INF and least >= 1 else -INF, INF)


def minimum(*sizes: Size) -> Size:
    return _extreme("min", sizes, at_most, min)


def maximum(*sizes: Size) -> Size:
    return _extreme("max", sizes, lambda a, b: at_most(b, a), max)


def broadcast(*sizes: Size) -> Size:
    """The size that these broadcast to, given that they do."""
    parts = {part for size in sizes for part in arguments(size, "broadcast") or (size,)} - {1}
    if fixed := [part for part in parts if isinstance(part, int)]:
        return max(fixed)
    # Beside n itself, or_else(n, k) and min(n, k) are either n or stretched to it.
    parts -= {part for part in parts if _yields_to(part, parts)}
    if len(parts) <= 1:
        return parts.pop() if parts else 1
    low = min(bounds(part)[0] for part in parts)
    return _apply("broadcast", frozenset(parts), max(low, 0), INF)


def or_else(size: Size, fallback: Size) -> Size:
    """`size`, or `fallback` where that is zero."""
    if size == fallback or bounds(size)[0] > 0:
        return size
    if size == 0:
        return fallback
    if vanishes_with(fallback, size):
        return size
    return _apply("or_else", (size, fallback), min(bounds(size)[0] or 1, bounds(fallback)[0]), INF)


def vanishes_with(size: Size, cause: Size) -> bool:
    """Whether `size` is proven zero wherever `cause` is."""
    if size == 0 or exact_quotient(size, cause) is not None:
        return True
    if isinstance(size, int) or isinstance(cause, int):
        return False
    if cause.factor is None:
        return len(cause.terms) == 1 and all(
            vanishes_with(size, of_factor(factor)) for factor in factors(cause)
        )
    if parts := arguments(cause, "broadcast"):
        return all(vanishes_with(size, part) for part in parts)
    return substitute(size, {cause.factor: 0}) == 0


FUNCTIONS: dict[str, Callable[..., Size]] = {
    "floordiv": floordiv,
    "truncdiv": truncdiv,
    "min": minimum,
    "max": maximum,
    "broadcast": broadcast,
    "or_else": or_else,
}


def substitute(size: Size, values: Mapping[Factor, Size]) -> Size:
    """Replace factors, at any depth, and reduce what that allows."""
    if isinstance(size, int):
        return size
    changed: dict[Factor, Size] = {}
    for factor in factors(size):
        if factor in values:
            changed[factor] = substitute(values[factor], values)
        elif isinstance(factor, Applied):
            args = [substitute(arg, values) for arg in factor.args]
            if args != list(factor.args):
                changed[factor] = substitute(FUNCTIONS[factor.function](*args), values)
    if not changed:
        return size
    total: Size = 0
    for monomial, coefficient in size.terms.items():
        parts = (
            changed[f] if f in changed else of_factor(f) for f, n in monomial for _ in range(n)
        )
        total = total + product(parts) * coefficient
    return total


def show(size: Size, name: Callable[[Symbol], str] = str) -> str:
    """Text that does not depend on the order in which the size was built."""

    def show_factor(factor: Factor) -> str:
        if isinstance(factor, Symbol):
            return name(factor)
        args = [show(arg, name) for arg in factor.args]
        ordered = args if isinstance(factor.args, tuple) else sorted(args)
        return f"{factor.function}({', '.join(ordered)})"

    terms = []
    for monomial, coefficient in _terms(size).items():
        parts = sorted(show_factor(factor) for factor, power in monomial for _ in range(power))
        scale = [str(abs(coefficient))] if abs(coefficient) != 1 or not parts else []
        terms.append(
            (not parts, parts, ("-" if coefficient < 0 else "+") + "*".join(scale + parts))
        )
    return "".join(text for *_, text in sorted(terms)).removeprefix("+") or "0"


def _terms(size: Size) -> dict[Monomial, int]:
    if isinstance(size, int):
        return {_ONE: size} if size else {}
    return size.terms


def _polynomial(terms: dict[Monomial, int]) -> Size:
    terms = {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}
    if not any(terms):
        return terms.get(_ONE, 0)
    result = Expr(terms)
    if result.complexity > MAX_COMPLEXITY:
        return symbol(low=0 if result.low >= 0 else -INF)
    return result


def _combine(left: Monomial, right: Monomial, sign: int) -> Monomial:
    if not right:
        return left
    powers = dict(left)
    for factor, power in right:
        powers[factor] = powers.get(factor, 0) + sign * power
    return frozenset(item for item in powers.items() if item[1])


def _apply(
    function: str, args: tuple[Size, ...] | frozenset[Size], low: float, high: float
) -> Size:
    if low == high:
        return int(low)
    return _polynomial({frozenset({(Applied(function, args, low, high), 1)}): 1})


def _extreme(
    function: str,
    sizes: Iterable[Size],
    beats: Callable[[Size, Size], bool],
    pick: Callable[[Iterable[float]], float],
) -> Size:
    kept: list[Size] = []
    for part in (part for size in sizes for part in arguments(size, function) or (size,)):
        if not any(beats(other, part) for other in kept):
            kept = [other for other in kept if not beats(part, other)] + [part]
    if len(kept) == 1:
        return kept[0]
    lows, highs = zip(*map(bounds, kept), strict=True)
    return _apply(function, frozenset(kept), pick(lows), pick(highs))


def _yields_to(part: Size, parts: set[Size]) -> bool:
    if choice := arguments(part, "or_else"):
        return parts.issuperset(arguments(choice[0], "broadcast") or choice[:1])
    symbolic = [arg for arg in arguments(part, "min") if not (isinstance(arg, int) and arg >= 1)]
    return len(symbolic) == 1 and symbolic[0] in parts
