"""The manual's examples run as they are written, on small models, and its links lead somewhere."""

import re
import shlex
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import pytest
import torch

import tensorcse
from models.demo import demo_model
from tensorcse import cli

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SHORTER = {
    "tune": ["--time-limit=1"],
    "calibrate": ["--time-limit=2", "--runtime=onnxruntime"],
    "train": ["--rounds=1"],
}


def examples(language):
    return [
        pytest.param(text, id=f"{page.stem}-{index}")
        for page in PAGES
        for index, text in enumerate(
            re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)
        )
    ]


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TENSORCSE_PROFILES", str(tmp_path / "profiles"))
    Path("models").mkdir()
    for name in ("model", "whisper", "deberta", "models/model"):
        onnx.save(demo_model(), f"{name}.onnx")
    (language_model := demo_model()).graph.output[0].name = "logits"
    language_model.graph.node.add(op_type="Identity", input=["tags"], output=["logits"])
    onnx.save(language_model, "gpt2.onnx")
    for name, length in {"sample": 1536, "clips": 256, "tokens": 512, "models/model": 512}.items():
        np.savez(name, input_ids=np.arange(length)[None] % 100)


@pytest.mark.parametrize("text", examples("sh"))
def test_commands(text, files):
    lines = [shlex.split(line, comments=True) for line in text.splitlines()]
    for _, *words in (line for line in lines if line[:1] == ["tensorcse"]):
        assert cli.run([*words, *SHORTER.get(words[0], ())]) == 0, words


class Output(NamedTuple):
    loss: torch.Tensor


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(8, 512)

    def forward(self, x, labels=None):
        if labels is None:
            return self.head(x).amax(1) + self.head(x).amin(1)
        return Output(torch.nn.functional.cross_entropy(self.head(x), labels))


@pytest.mark.filterwarnings("error:tensorcse")
@pytest.mark.parametrize("text", examples("python"))
def test_python(text, files, monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(tensorcse, "tune", partial(tensorcse.tune, time_limit=0))
    model, x, labels = Model(), torch.randn(2048, 8), torch.randint(512, (2048,))
    scope = {"torch": torch, "tensorcse": tensorcse, "model": model, "x": x, "labels": labels}
    scope |= {"inputs": (x,), "graph_module": torch.export.export(model, (x,)).module()}
    exec(text, scope)
    if isinstance(scope["model"], torch.nn.Module):
        with torch.no_grad():
            torch.testing.assert_close(scope["model"](x), model(x))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles], (
            anchor
        )
