"""What `explain` and the HTML page say, in a model's own names."""

import json
import os
import shutil
import subprocess
from html.parser import HTMLParser

import pytest

from tensorcse import cli
from tests.support.small_models import model_of, save, weight

HOSTILE = "<script>document.title='x'</script>$\\frac$\x1b[2J"


@pytest.fixture
def model(tmp_path):
    proto = model_of(
        """g (float[1024, 32] x) => (float[1024, 32] y) {
            [query] q = MatMul(x, w)
            [query_again] r = MatMul(x, w)
            [keys] k = Transpose(r)
            [scoring] scores = MatMul(q, k)
            [curve] weights = Sin(scores)
            [mixing] mixed = MatMul(weights, x)
            [noise] a = RandomNormalLike(x)
            [more_noise] b = RandomNormalLike(x)
            y = Sum(mixed, a, b)
        }""",
        w=weight(32, 32),
    )
    proto.graph.node[4].name = HOSTILE
    return str(save(proto, tmp_path / "<b>.onnx"))


def test_explain_names_the_peak_and_the_decisions(model, capsys):
    assert cli.run(["explain", model, "--memory-budget=50%", "--json"]) == 0
    details = json.loads(capsys.readouterr().out)["details"]
    assert [t["node"] for t in details["before"]["at_peak"][:2]] == ["scoring", HOSTILE]
    assert details["before"]["at_peak"][0]["nbytes"] == 4 * 1024**2
    assert max(details["after"]["live_bytes"]) <= 0.6 * max(details["before"]["live_bytes"])
    decided = {d["kind"]: (d["node"], d["reason"]) for d in details["decisions"]}
    assert decided["merged"] == ("query_again", "equals query")
    assert decided["kept"][0] == "more_noise"
    assert "random" in decided["kept"][1]
    assert "pieces along axis" in decided["chunked"][1]


def test_names_stay_text_in_the_terminal(model, capsys):
    assert cli.run(["explain", model]) == 0
    output = capsys.readouterr().out
    assert "\\x1b[2J" in output
    assert "\x1b" not in output


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("command", [["explain"], ["optimize", "out.onnx"]])
def test_the_page_in_a_browser(model, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    assert cli.run([command[0], model, *command[1:], "--memory-budget=60%", "--report=r.html"]) == 0
    if (browser := shutil.which("chromium")) is None:
        pytest.skip("needs chromium")
    quiet = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags = [f"--{flag}" for flag in f"{quiet} disable-component-update disable-sync".split()]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    shown = [browser, *flags, f"--user-data-dir={tmp_path}/profile", "--dump-dom"]
    url = (tmp_path / "r.html").as_uri()
    page = Page(subprocess.run([*shown, url], capture_output=True, text=True, check=True).stdout)
    assert {"svg", "table"} <= page.tags
    assert not {"script", "b", "img", "link"} & page.tags
    assert all(link.startswith("#") for link in page.links)
    assert "<script>document.title='x'</script>$\\frac$" in page.text
    assert "budget" in page.text
