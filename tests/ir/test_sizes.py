"""Whatever the size algebra claims must hold for plain integers."""

import itertools
import operator
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorcse.ir import sizes
from tensorcse.ir.facts import Facts
from tensorcse.ir.sizes import INF, broadcast, floordiv, maximum, minimum, or_else, symbol, truncdiv
from tensorcse.ir.types import Type
from tests.support import integers

n, m, k = symbol("n"), symbol("m"), symbol("k", low=-INF)
POINTS = [
    dict(zip((n.factor, m.factor, k.factor), values, strict=True))
    for values in itertools.product((0, 1, 2, 7), (0, 1, 2, 7), (-3, -1, 0, 1, 2))
]
ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul}

seeded = settings(max_examples=150, derandomize=True, database=None, deadline=None)
trees = st.recursive(
    st.sampled_from([n, m, k]) | st.integers(-2, 4),
    lambda inner: st.tuples(st.sampled_from([*ARITHMETIC, *sizes.FUNCTIONS]), inner, inner),
    max_leaves=6,
)


def build(tree):
    if not isinstance(tree, tuple):
        return tree
    return (ARITHMETIC | sizes.FUNCTIONS)[tree[0]](*map(build, tree[1:]))


def plain(tree, point):
    if not isinstance(tree, tuple):
        return integers.evaluate(tree, point)
    return (ARITHMETIC | integers.FUNCTIONS)[tree[0]](*(plain(part, point) for part in tree[1:]))


def samples(*trees):
    """Each point at which all the trees are defined, with their values there."""
    for point in POINTS:
        with suppress(integers.UndefinedError):
            values = [plain(tree, point) for tree in trees]
            yield point, *values


@settings(seeded, max_examples=500)
@given(trees)
def test_value_and_bounds(tree):
    size = build(tree)
    low, high = sizes.bounds(size)
    for point, value in samples(tree):
        assert integers.evaluate(size, point) == value, (size, point)
        assert low <= value <= high, (size, point)


@seeded
@given(trees, trees)
def test_relations(left, right):
    a, b = build(left), build(right)
    ordered, vanishes = sizes.at_most(a, b), sizes.vanishes_with(a, b)
    quotient = sizes.exact_quotient(a, b)
    for point, x, y in samples(left, right):
        assert not ordered or x <= y, (a, b)
        assert not vanishes or y != 0 or x == 0, (a, b)
        assert quotient is None or integers.evaluate(quotient, point) * y == x, (a, b)


@seeded
@given(trees, st.sampled_from([0, 1, 2, 7, m]))
def test_substitution(tree, replacement):
    size = sizes.substitute(build(tree), {n.factor: replacement})
    for point, value, old, new in samples(tree, n, replacement):
        if old == new:
            assert integers.evaluate(size, {**point, n.factor: None}) == value


@seeded
@given(st.lists(st.tuples(trees, trees), min_size=1, max_size=2), trees)
def test_equalities_hold_where_they_were_forced(pairs, probe):
    facts = Facts()
    simpler = [facts.equate(build(a), build(b)) for a, b in pairs]
    resolved = facts.resolve(build(probe))
    for point, value, *sides in samples(probe, *itertools.chain(*pairs)):
        if sides[::2] == sides[1::2]:
            assert integers.evaluate(resolved, point) == value
            assert [integers.evaluate(size, point) for size in simpler] == sides[::2]


@seeded
@given(trees, trees, trees)
def test_signs_hold_where_they_were_forced(positive, extent, probe):
    facts = Facts()
    facts.note_positive(build(positive))
    facts.note_extents((build(extent),))
    queries = [n, m, k, probe, positive, extent, ("*", probe, positive), ("-", positive, 1)]
    claims = [(facts.positive(size), facts.nonnegative(size)) for size in map(build, queries)]
    for _, noted, length, *values in samples(positive, extent, *queries):
        if noted > 0 and length >= 0:
            for query, value, claim in zip(queries, values, claims, strict=True):
                assert not claim[0] or value > 0, build(query)
                assert not claim[1] or value >= 0, build(query)


@pytest.mark.parametrize(
    ("size", "text"),
    [
        ((n + 1) * (n - 1) - n * n, "-1"),
        (sizes.product([m, 2, n]) + n * m, "3*m*n"),
        (floordiv(12 * n * m, 4 * m), "3*n"),
        (floordiv(4 * n + 3, 2), "2*n+1"),
        (floordiv(2 * n + 1, 4), "floordiv(n, 2)"),
        (truncdiv(n, 2), "floordiv(n, 2)"),
        (truncdiv(k, 2), "truncdiv(k, 2)"),
        (truncdiv(-1, n + 1), "truncdiv(-1, n+1)"),
        (maximum(truncdiv(n - 1, 2), 0), "truncdiv(n-1, 2)"),
        (minimum(or_else(n, k), 0), "min(0, or_else(n, k))"),
        (minimum(n, n + 1, minimum(m, n)), "min(m, n)"),
        (maximum(n, 0), "n"),
        (broadcast(1, n, broadcast(m, n)), "broadcast(m, n)"),
        (broadcast(n, 3), "3"),
        (broadcast(n, minimum(n, 512)), "n"),
        (or_else(n + 1, m), "n+1"),
        (or_else(n, n * m), "n"),
    ],
)
def test_canonical_forms(size, text):
    assert sizes.show(size) == text


def test_symbols_of_one_name_differ():
    assert symbol("n") != n


def test_a_size_stops_growing():
    size = n
    for _ in range(40):
        size = size * (size + m)
    assert size.complexity <= sizes.MAX_COMPLEXITY
    assert size.low == 0


def test_an_equality_reaches_whole_types():
    facts = Facts()
    facts.equate(m + 1, n)
    resolved = facts.resolve_type(Type("int64", (2,), (2 * m, minimum(n, m))))
    assert resolved.contents == (2 * n - 2, n - 1)


def test_nothing_is_learned_from_code_that_may_not_run():
    facts = Facts()
    facts.learning = False
    facts.equate(n, m)
    facts.note_positive(n)
    facts.note_extents((n - 2,))
    assert facts.resolve(m) == m
    assert not facts.positive(n)
    assert not facts.nonnegative(n - 2)


def test_a_size_is_not_rewritten_to_a_multiple_of_itself():
    facts = Facts()
    facts.equate(n, 2 * n)
    assert facts.resolve(n) == n
