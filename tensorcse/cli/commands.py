"""The commands and their options. Each imports its work late, to keep `--help` quick."""

from pathlib import Path

import click

from tensorcse import __version__
from tensorcse.cli import learning, options, tuning
from tensorcse.cli.options import FILE
from tensorcse.cli.output import print_result, save_page
from tensorcse.support.text import printable


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="%(prog)s %(version)s")
def tensorcse() -> None:
    """Remove repeated work from ONNX models, and fit them into a memory budget."""


@tensorcse.command()
@click.argument("source", metavar="IN", type=FILE)
@click.argument("output", metavar="OUT", type=FILE)
@click.option(
    "--check", is_flag=True, help="Compare the outputs in ONNX Runtime, at several shapes."
)
@options.inputs
@options.input_shape
@options.keep
@options.budget
@options.policy
@options.save_plan
@options.plan
@options.report
@options.as_json
def optimize(
    source: Path,
    output: Path,
    check: bool,
    inputs: Path | None,
    shapes: dict[str, tuple[int, ...]],
    keep: tuple[str, ...] | None,
    budget: str | None,
    policy: str | None,
    save_plan: Path | None,
    plan: Path | None,
    page: Path | None,
    as_json: bool,
) -> None:
    """Optimize the model IN and write it to OUT.

    Exits with 1 if the check fails, 2 on bad input, and 3 if the budget cannot be met. Nothing is
    written in those cases.
    """
    from tensorcse.cli.progress import progress
    from tensorcse.driver.onnx.optimizing import optimize_onnx
    from tensorcse.driver.onnx.options import Options
    from tensorcse.plan.budget import Budget

    limit = None if budget is None else Budget.parse(budget)
    asked = Options(
        check,
        inputs,
        shapes,
        limit,
        plan,
        save_plan,
        policy,
        details=bool(page),
        page=page,
        keep=keep,
    )
    with progress() as on_step:
        _, report = optimize_onnx(source, output, asked, on_step)
    print_result(report, as_json)
    save_page(page, source, report)


@tensorcse.command()
@click.argument("model", type=FILE)
@options.inputs
@options.input_shape
@options.keep
@options.budget
@options.policy
@options.plan
@options.report
@options.as_json
def explain(
    model: Path,
    inputs: Path | None,
    shapes: dict[str, tuple[int, ...]],
    keep: tuple[str, ...] | None,
    budget: str | None,
    policy: str | None,
    plan: Path | None,
    page: Path | None,
    as_json: bool,
) -> None:
    """Predict MODEL's latency and working memory, and say where it goes. Nothing is run."""
    from tensorcse.cli.progress import progress
    from tensorcse.driver.onnx.optimizing import explain_onnx
    from tensorcse.driver.onnx.options import Options
    from tensorcse.plan.budget import Budget

    limit = None if budget is None else Budget.parse(budget)
    asked = Options(
        False, inputs, shapes, limit, plan, None, policy, predict_only=True, page=page, keep=keep
    )
    with progress() as on_step:
        explanation = explain_onnx(model, asked, on_step)
    print_result(explanation, as_json)
    save_page(page, model, explanation.report, explanation.remarks())


@tensorcse.command()
@click.argument("model", type=FILE)
def show(model: Path) -> None:
    """Print MODEL in the text form of the IR."""
    from tensorcse.driver.onnx.program import import_named
    from tensorcse.ir.printer import to_text
    from tensorcse.onnx_files.reading import read

    text = to_text(import_named(read(model), model))
    click.echo("\n".join(map(printable, text.rstrip("\n").split("\n"))))


tensorcse.add_command(tuning.tune)
tensorcse.add_command(learning.calibrate)
tensorcse.add_command(learning.train)
