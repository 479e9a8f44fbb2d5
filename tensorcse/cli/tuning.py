"""The command that chooses a plan by measuring."""

from pathlib import Path

import click

from tensorcse.cli import options, output


@click.command()
@click.argument("source", metavar="IN", type=options.FILE)
@click.argument("target", metavar="[OUT]", type=options.FILE, required=False)
@options.inputs
@options.input_shape
@options.keep
@options.budget
@click.option(
    "--maximize",
    metavar="DIM",
    help="Find the largest value of this dynamic size that fits the budget, such as batch.",
)
@options.threads
@options.device
@click.option(
    "--time-limit",
    "seconds",
    type=click.IntRange(1, 604_800),
    metavar="SECONDS",
    default=240,
    show_default=True,
    help="No optional trial starts after it.",
)
@options.cluster
@options.save_plan
@options.report
@options.as_json
def tune(
    source: Path,
    target: Path | None,
    inputs: Path | None,
    shapes: dict[str, tuple[int, ...]],
    keep: tuple[str, ...] | None,
    budget: str | None,
    maximize: str | None,
    threads: int,
    device: str,
    seconds: int,
    cluster: str | None,
    save_plan: Path | None,
    page: Path | None,
    as_json: bool,
) -> None:
    """Measure plans for IN across budgets, and write the fastest that fits to OUT.

    After Ctrl-C, the same command resumes. Exits as `optimize` does.
    """
    import gc

    from tensorcse.cli.progress import progress
    from tensorcse.driver.onnx.tuning import Wishes, tune_onnx
    from tensorcse.plan.budget import Budget
    from tensorcse.targets.onnxruntime.running.measuring import Setting

    gc.enable()
    limit, setting = None if budget is None else Budget.parse(budget), Setting(threads, device)
    wishes = Wishes(
        inputs, shapes, limit, maximize, setting, seconds, cluster, save_plan, page, keep
    )
    with progress(long=True) as on_step:
        tuning = tune_onnx(source, target, wishes, on_step)
    output.print_result(tuning, as_json)
    output.save_page(page, source, tuning)
