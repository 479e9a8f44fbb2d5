"""An ONNX workload: where its file comes from, and the inputs to run it with."""

import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from models.arrays import Feeds, MakeFeeds

Group = Literal["core", "extra", "held_out", "rows"]
Axes = Mapping[str, tuple[str | None, ...]]
"""For each tensor, the names of its leading axes; None and unlisted axes are static."""


@dataclass(frozen=True)
class Published:
    """A file on the Hugging Face Hub."""

    repo: str
    filename: str


@dataclass(frozen=True)
class Exported:
    """An export of the module that `models.onnx_modules` builds under the workload's name."""

    inputs: Axes
    outputs: Axes
    dynamo: bool = False
    external_data: bool = False
    qdq: bool = False


@dataclass(frozen=True)
class OnnxWorkload:
    name: str
    group: Group
    source: Published | Exported
    make_feeds: MakeFeeds
    dims: Mapping[str, tuple[int, ...]]

    def feeds(self, size: str) -> Feeds:
        """Valid inputs, the same on every call."""
        return self.make_feeds(np.random.default_rng(0), *self.dims[size])

    def path(self) -> Path:
        """The model file, downloaded or exported on first use."""
        if isinstance(self.source, Published):
            return _download(self.source)
        path = cache_dir() / self.name / "model.onnx"
        if not path.exists():
            self._export(self.source, path)
        return path

    def _export(self, source: Exported, path: Path) -> None:
        # Imported late, so that a process that only reads the cache never loads torch.
        from models.onnx_export import export

        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as folder:
            staged = Path(folder, path.name)
            export(self.name, source, self.feeds("odd"), staged)
            # The model moves last: its presence says that its external data is complete.
            for file in sorted(staged.parent.iterdir(), key=lambda file: file == staged):
                file.replace(path.parent / file.name)


def cache_dir() -> Path:
    return Path(os.environ.get("TENSORCSE_MODELS") or "~/.cache/tensorcse/models").expanduser()


def _download(source: Published) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    # hf_hub_download alone would ask the server for a newer revision on every call.
    cached = try_to_load_from_cache(source.repo, source.filename)
    if isinstance(cached, str):
        return Path(cached)
    return Path(hf_hub_download(source.repo, source.filename))
