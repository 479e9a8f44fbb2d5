"""Programs to train policies on, as IR text with every size written as its number."""

import hashlib
from pathlib import Path

from tensorcse.ir.printer import to_text
from tensorcse.ir.program import Module
from tensorcse.ir.sample import Sample
from tensorcse.support.files import reporting
from tensorcse.support.staging import staging

SUFFIX = ".ir"


def save_graph(module: Module, sample: Sample, folder: Path) -> None:
    """Named by its contents, so that compiling a model again adds no file."""
    data = to_text(module, at=sample.size).encode()
    with reporting(folder):
        folder.mkdir(parents=True, exist_ok=True)
    with staging(folder / f"{hashlib.sha256(data).hexdigest()[:16]}{SUFFIX}", ()) as stage:
        stage.write_model([data])
