"""The commands and their options. Each imports its work late, to keep `--help` quick."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

import click

from tensorcse import __version__
from tensorcse.report.text import printable

# The file layer words the errors, so click is not asked to look at the files.
_FILE = click.Path(path_type=Path, readable=False)
_SIZES = re.compile(r"\s*(\d{1,18}(\s*[,x]\s*\d{1,18})*)?\s*", re.ASCII | re.IGNORECASE)


def _parse_shapes(
    _context: click.Context, _option: click.Parameter, values: Sequence[str]
) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for value in values:
        name, colon, sizes = value.rpartition(":")
        if not _SIZES.fullmatch(sizes) or not (colon or sizes):
            raise click.BadParameter(f"{value!r} is not like name:1,3,224,224 or name:1x3x224x224")
        if name in shapes:
            raise click.BadParameter(f"{name or 'the input'!r} has two shapes")
        shapes[name] = tuple(map(int, re.findall(r"\d+", sizes)))
    return shapes


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="%(prog)s %(version)s")
def tensorcse() -> None:
    """Remove repeated work from ONNX models, and fit them into a memory budget."""


@tensorcse.command()
@click.argument("source", metavar="IN", type=_FILE)
@click.argument("output", metavar="OUT", type=_FILE)
@click.option(
    "--check", is_flag=True, help="Compare the outputs in ONNX Runtime, at several shapes."
)
@click.option(
    "--inputs", metavar="FILE.npz", type=_FILE, help="Check on these inputs, saved by name."
)
@click.option(
    "--input-shape",
    "shapes",
    metavar="NAME:1,3,224,224",
    multiple=True,
    callback=_parse_shapes,
    help="A shape to expect; dynamic sizes stay dynamic. Repeat it for each input.",
)
@click.option(
    "--memory-budget",
    "budget",
    metavar="512MiB|25%|min",
    help="The working memory to stay within, at the sizes of --inputs or --input-shape.",
)
@click.option("--save-plan", metavar="FILE.json", type=_FILE, help="Store the memory plan.")
@click.option("--plan", metavar="FILE.json", type=_FILE, help="Replay a stored plan.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def optimize(
    source: Path,
    output: Path,
    check: bool,
    inputs: Path | None,
    shapes: dict[str, tuple[int, ...]],
    budget: str | None,
    save_plan: Path | None,
    plan: Path | None,
    as_json: bool,
) -> None:
    """Optimize the model IN and write it to OUT.

    Exits with 1 if the check fails, 2 on bad input, and 3 if the budget cannot be met. Nothing is
    written in those cases.
    """
    import json

    from tensorcse.cli.progress import progress
    from tensorcse.onnx_api import Options, optimize_onnx
    from tensorcse.plan.budget import Budget

    limit = None if budget is None else Budget.parse(budget)
    options = Options(check, inputs, shapes, limit, plan, save_plan)
    with progress() as on_step:
        _, report = optimize_onnx(source, output, options, on_step)
    click.echo(json.dumps(report.to_dict(), indent=2) if as_json else str(report))


@tensorcse.command()
@click.argument("model", type=_FILE)
def show(model: Path) -> None:
    """Print MODEL in the text form of the IR."""
    from tensorcse.ir.printer import to_text
    from tensorcse.onnx_api import import_named
    from tensorcse.onnx_files.reading import read

    text = to_text(import_named(read(model), model))
    click.echo("\n".join(map(printable, text.rstrip("\n").split("\n"))))
