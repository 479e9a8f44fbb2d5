"""A command's result: as text, as JSON, and as a page."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click


def print_result(result: Any, as_json: bool) -> None:
    import json

    click.echo(json.dumps(result.to_dict(), indent=2) if as_json else str(result))


def save_page(page: Path | None, model: Path, result: Any, lead: Sequence[str] = ()) -> None:
    if page is not None:
        from tensorcse.report.page import save

        save(page, model.name, [result], lead)
