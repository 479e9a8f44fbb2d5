"""The options that several commands share."""

import re
from collections.abc import Sequence
from pathlib import Path

import click

from tensorcse.plan.policies import DEFAULT, NAMES

# The file layer words the errors, so click is not asked to look at the files.
FILE = click.Path(path_type=Path, readable=False)
_SHAPE = re.compile(
    r"(?:(?P<name>.*)[:=])?\s*+[(\[]?\s*+(?P<sizes>(?:[0-9]{1,18}\s*+(?:[,xX\xd7]\s*+|(?![0-9])))*+)"
    r"[)\]]?\s*+",
    re.DOTALL,
)


def _parse_shapes(
    _context: click.Context, _option: click.Parameter, values: Sequence[str]
) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for value in values:
        if not value.strip() or (match := _SHAPE.fullmatch(value)) is None:
            raise click.BadParameter(f"{value!r} is not like name:1,3,224,224 or name:1x3x224x224")
        if (name := match["name"] or "") in shapes:
            raise click.BadParameter(f"{name or 'the input'!r} has two shapes")
        shapes[name] = tuple(map(int, re.findall(r"\d+", match["sizes"])))
    return shapes


inputs = click.option("--inputs", metavar="FILE.npz", type=FILE, help="Real inputs, saved by name.")
input_shape = click.option(
    "--input-shape",
    "shapes",
    metavar="NAME:1,3,224,224",
    multiple=True,
    callback=_parse_shapes,
    help="A shape to expect; dynamic sizes stay dynamic. Repeat it for each input.",
)
budget = click.option(
    "--memory-budget",
    "budget",
    metavar="512MiB|25%|min",
    help="The working memory to stay within, at the sizes of the inputs.",
)
keep = click.option(
    "--keep",
    metavar="OUTPUT[SLICE]",
    multiple=True,
    callback=lambda _context, _option, values: values or None,
    help="An output that you read, or a slice such as 'logits[:, -1:]'. Others are dropped.",
)
policy = click.option(
    "--policy",
    metavar="NAME|FILE.json",
    help=f"What chooses the plan: {', '.join(NAMES)}, or a trained policy. Default: {DEFAULT}.",
)
plan = click.option("--plan", metavar="FILE.json", type=FILE, help="Replay a stored plan.")
save_plan = click.option(
    "--save-plan", metavar="FILE.json", type=FILE, help="Store the memory plan."
)
report = click.option(
    "--report", "page", metavar="FILE.html", type=FILE, help="Write a report with plots."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
device = click.option(
    "--device", type=click.Choice(["cpu", "cuda"], case_sensitive=False), default="cpu"
)
threads = click.option(
    "--threads",
    type=click.IntRange(1, 1024),
    metavar="N",
    default=2,
    show_default=True,
    help="How many the runtime uses.",
)
cluster = click.option(
    "--cluster", metavar="ADDRESS", help="Work on this Dask scheduler's workers."
)
