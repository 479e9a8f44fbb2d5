"""The finder and the footprint."""

import pytest

from tensorcse.errors import InputError
from tensorcse.ir.axes import Cut
from tensorcse.plan.moves import Chunk, apply_region
from tensorcse.plan.regions.footprint import footprint
from tests.support.region_cases import CASES, WIDE, heads, start_of
from tests.support.regions import around, in_pieces, upstream
from tests.support.small_models import model_of, weight

X = weight(1024, 8)


def names(bindings):
    return [binding.defines()[0].name for binding in bindings]


def results(region):
    return {var.name: cut for var, cut in region.outputs}


def test_upstream_stops_at_a_value_that_another_reads():
    state, values = start_of(heads(CASES["two heads"]), x=X)
    assert names(upstream(state, values["y"], 0)[-1].members) == ["y"]
    assert names(upstream(state, values["h"], 0)[-1].members) == ["m", "h"]


@pytest.mark.parametrize(
    ("case", "want"),
    [
        ("two heads", {"y": Cut(0), "z": Cut(0)}),
        ("a head and a sum", {"y": Cut(0), "z": None}),
        ("a gram matrix", {"y": None, "z": Cut(0)}),
        ("a reader between", {"p": Cut(0), "z": Cut(0)}),
    ],
)
def test_around_takes_in_all_readers(case, want):
    state, values = start_of(heads(CASES[case]), x=X)
    assert results(around(state, values["h"], 0)[-1]) == want


def test_what_reads_a_result_between_two_members_waits_for_the_region():
    program = f"{WIDE} p = MatMul(h, a) y = Softmax<axis = 0>(p) z = MatMul(h, b)"
    state, values = start_of(heads(program), x=X)
    state = state.with_slots(
        [state.producer(values[n]) for n in "mhpyz"], state.results, state.steps
    )
    region = around(state, values["h"], 0)[-1]
    assert names(region.tail) == ["y"]
    assert names(apply_region(state, in_pieces(region, 4)).planned().function.bindings) == [
        "p",
        "y",
    ]


def test_a_sum_that_a_member_needs_ends_the_region():
    program = f"{WIDE} z = ReduceSum(h, zero) d = Div(h, z) y = MatMul(d, a)"
    state, values = start_of(heads(program), x=X)
    assert all("h" in results(region) for region in around(state, values["h"], 0))


@pytest.mark.parametrize(("taps", "layers", "halo"), [(1, 3, 0), (3, 1, 1), (3, 3, 3), (5, 2, 4)])
def test_the_halo_is_the_sum_of_the_margins(taps, layers, halo):
    pads = f"<pads = [{taps // 2}, {taps // 2}]>"
    program = " ".join(f"v{i + 1} = Conv{pads}(v{i}, w)" for i in range(layers))
    text = f"g (float[1, 2, n] v0) => (float[1, 2, n] v{layers}) {{ {program} }}"
    state, values = start_of(model_of(text, w=weight(2, 2, taps)), v0=weight(1, 2, 64))
    region = upstream(state, values[f"v{layers}"], 2)[-1]
    assert (len(region.members), region.tiling.halo) == (layers, halo)


def test_the_footprint_is_the_results_and_a_share_of_the_rest():
    state, values = start_of(heads(CASES["two heads"]), x=X)
    found = footprint(state, around(state, values["h"], 0)[-1])
    stored, wide = 4 * 1024 * (4 + 3), 4 * 1024 * 512
    assert (found.live[-1], found.fixed, found.joining) == (0, stored, 2 * stored)
    assert wide <= found.inner <= 1.05 * wide


@pytest.mark.parametrize("case", CASES)
def test_a_stored_move_finds_its_region_again(case):
    state, values = start_of(heads(CASES[case]), x=X)
    planned = apply_region(state, in_pieces(around(state, values["h"], 0)[-1], 4))
    (move,) = planned.moves
    again = move.apply(start_of(heads(CASES[case]), x=X)[0])
    assert (again.moves, again.peak) == (planned.moves, planned.peak)
    with pytest.raises(InputError, match="does not fit"):
        Chunk(move.members[1:], 1, move.piece, 9).apply(start_of(heads(CASES[case]), x=X)[0])
