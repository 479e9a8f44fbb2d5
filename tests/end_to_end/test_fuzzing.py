"""What users type or store is understood, or refused with a message. Nothing else may happen."""

import json
from contextlib import suppress

import click
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorcse
from tensorcse.cli.options import _parse_shapes
from tensorcse.cost import profiles
from tensorcse.driver.onnx.optimizing import explain_onnx
from tensorcse.driver.onnx.options import Options
from tensorcse.errors import InputError
from tensorcse.ir.parser import parse
from tensorcse.ir.printer import to_text
from tensorcse.ir.syntax import _TOKEN
from tensorcse.learn.corpus import Graph, load
from tensorcse.plan.budget import Budget
from tensorcse.support.documents import SHIPPED
from tests.support.attention import attention
from tests.support.small_models import save
from tests.support.toy_dialect import EVERYTHING, Toy

SHAPES = {"x": (1, 256, 32), "mask": (1, 1, 256)}
JUNK = st.sampled_from(
    [None, True, -1, 0, 1, 3, 2**39, 10**400, 0.5, 1e308, float("nan"), "", "y", "\ud800", [], {}]
) | st.lists(st.sampled_from([0, -1, "scores", None, []]), max_size=3)


def seeded(count):
    return settings(max_examples=count, derandomize=True, database=None, deadline=None)


def typed(*parts):
    return st.lists(st.sampled_from(parts) | st.text(max_size=2), max_size=8).map("".join)


@seeded(500)
@given(typed("1", "0", "9" * 20, ".", ",", " ", "%", "MiB", "gb", "k", "min", "e9", "-", "\xa0"))
def test_budgets(text):
    with suppress(InputError):
        budget = Budget.parse(text)
        assert budget.is_least or budget.in_bytes(1e30) > 0


@seeded(500)
@given(typed("x", ":", "=", ",", "1", "0", "9" * 18, " ", "[", "]", "(", ")", "-", "\xd7", "\n"))
def test_shapes(text):
    with suppress(click.BadParameter):
        ((name, shape),) = _parse_shapes(None, None, [text]).items()
        assert _parse_shapes(None, None, [f"{name}:{','.join(map(str, shape))}"]) == {name: shape}


@pytest.mark.parametrize(
    "text",
    ["x:1,3", "x:1x3", "x:1X3", "x: 1, 3 ", "x:[1, 3]", "x=(1, 3)", "x:1 \xd7 3", "x:(1,3,)"],
)
def test_shapes_as_users_type_them(text):
    assert _parse_shapes(None, None, [text]) == {"x": (1, 3)}


@st.composite
def edited(draw, text):
    """With a few tokens dropped, or taken from elsewhere."""
    tokens = [match.group() for match in _TOKEN.finditer(text)]
    places = st.sampled_from([i for i, token in enumerate(tokens) if token.strip()])
    for _ in range(draw(st.integers(1, 3))):
        other = st.sampled_from(["", "9" * 400, "-1", "0", "1e999", tokens[draw(places)]])
        tokens[draw(places)] = draw(other)
    return "".join(tokens)


@seeded(600)
@given(edited(EVERYTHING))
def test_ir_text(text):
    with suppress(InputError):
        printed = to_text(parse(text, lambda _: Toy))
        assert to_text(parse(printed, lambda _: Toy)) == printed


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save(attention(), (folder := tmp_path_factory.mktemp("fuzzing")) / "in.onnx")
    return folder


def test_captured_graphs(folder):
    @seeded(300)
    @given(edited(load([folder / "in.onnx"], SHAPES)[0].text))
    def check(text):
        with suppress(InputError):
            assert Graph("graph", text).problem().timing.unplanned > 0

    check()


@st.composite
def damaged(draw, document):
    """With one value, at any depth, replaced or left out."""
    root = holder = json.loads(document)
    while True:
        key = draw(
            st.sampled_from(list(holder if isinstance(holder, dict) else range(len(holder))))
        )
        if not (holder[key] and isinstance(holder[key], dict | list) and draw(st.integers(0, 4))):
            break
        holder = holder[key]
    if draw(st.integers(0, 5)):
        holder[key] = draw(JUNK)
    else:
        del holder[key]
    return json.dumps(root)


def test_plans(folder):
    source, path = folder / "in.onnx", folder / "plan.json"
    tensorcse.optimize(source, input_shapes=SHAPES, save_plan=path)
    order = ["q", "scores", "masked", "weights", "mixed", "y"]
    moves = [
        {"move": "schedule", "order": order},
        {"move": "chunk", "members": order[1:5], "axis": 1, "piece": 16},
        {"move": "reserve", "nbytes": 1 << 20},
    ]
    path.write_text(
        plan := json.dumps(json.loads(path.read_text()) | {"moves": moves, "for_budget": True})
    )
    assert tensorcse.optimize(source, plan=path)[1].memory.regions == 1

    checked = set()

    @seeded(200)
    @given(damaged(plan))
    def check(text):
        path.write_text(text)
        with suppress(InputError):
            result = tensorcse.optimize(source, plan=path)[0].SerializeToString()
            if result not in checked:  # a check starts a process
                checked.add(result)
                assert tensorcse.optimize(source, plan=path, check=True)[1].checked

    check()


def explained(folder, policy=None):
    options = Options(False, None, SHAPES, Budget(fraction=0.9), policy=policy, predict_only=True)
    with suppress(tensorcse.BudgetError):
        json.dumps(found := explain_onnx(folder / "in.onnx", options).to_dict(), allow_nan=False)
        return found["optimized"]["predicted"]["latency_ms"]
    return 1


@seeded(60)
@given(text=damaged((SHIPPED / "policy.json").read_text()))
def test_policies(folder, text):
    (path := folder / "policy.json").write_text(text)
    with suppress(InputError):
        assert explained(folder, path) > 0


@seeded(80)
@given(text=damaged((SHIPPED / "onnxruntime-cpu.json").read_text()))
def test_profiles(folder, text):
    (folder / "onnxruntime-cpu.json").write_text(text)
    profiles._load.cache_clear()
    with pytest.MonkeyPatch.context() as patch, suppress(InputError):
        patch.setenv("TENSORCSE_PROFILES", str(folder))
        assert explained(folder) > 0
