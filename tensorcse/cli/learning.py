"""The commands that fit the cost model and train policies."""

from pathlib import Path

import click

from tensorcse.cli import options
from tensorcse.support.text import printable


@click.command()
@click.option(
    "--runtime",
    "runtimes",
    type=click.Choice(["onnxruntime", "eager", "inductor"], case_sensitive=False),
    multiple=True,
    help="Give all the time to this one. Default: all that are installed.",
)
@options.device
@options.threads
@click.option(
    "--time-limit",
    "seconds",
    type=click.IntRange(1, 86_400),
    metavar="SECONDS",
    default=110,
    show_default=True,
    help="More gives a closer fit.",
)
def calibrate(runtimes: tuple[str, ...], device: str, threads: int, seconds: int) -> None:
    """Fit the cost model to this machine, for all later runs. Keep the machine idle meanwhile."""
    import gc

    from tensorcse.cli.progress import progress
    from tensorcse.driver import calibration

    gc.enable()
    with progress(long=True) as on_step:
        results = list(calibration.calibrate(runtimes, device, threads, seconds, on_step))
    for result in results:
        if not isinstance(result, str):
            result = (
                f"{result.runtime}: median error {result.error_before:.1%} -> "
                f"{result.error_after:.1%} on {result.programs} programs; wrote {result.path}"
            )
        click.echo(printable(result))


@click.command()
@click.argument("corpus", nargs=-1, required=True, type=options.FILE)
@click.option("-o", "--output", metavar="POLICY.json", required=True, type=options.FILE)
@options.input_shape
@click.option(
    "--method",
    type=click.Choice(["gradient", "evolution"], case_sensitive=False),
    default="gradient",
    show_default=True,
    help="Policy gradient, or evolution strategies.",
)
@click.option(
    "--rounds", type=click.IntRange(0, 10_000), metavar="N", default=12, show_default=True
)
@click.option("--seed", type=click.IntRange(0), metavar="N", default=0, show_default=True)
@options.cluster
def train(
    corpus: tuple[Path, ...],
    output: Path,
    shapes: dict[str, tuple[int, ...]],
    method: str,
    rounds: int,
    seed: int,
    cluster: str | None,
) -> None:
    """Train a policy on CORPUS: ONNX files, captured PyTorch graphs, or folders of them.

    The sizes for NAME.onnx come from NAME.npz beside it, or from --input-shape. After a kill, the
    same command resumes.
    """
    import gc

    from tensorcse.cli.progress import progress
    from tensorcse.learn import training
    from tensorcse.learn.corpus import inputs, load
    from tensorcse.support.executors import executor

    gc.enable()
    training.require_files(output, inputs(corpus))
    with executor(cluster) as pool, progress(long=True) as on_step:
        graphs = load(corpus, shapes, on_step)
        trained = training.train(
            graphs, output, pool, method=method, rounds=rounds, seed=seed, on_step=on_step
        )
    click.echo(
        printable(
            f"Wrote {output} after {trained.rounds} rounds on {trained.tasks} tasks. Its plans are "
            f"predicted to take {-trained.gain:+.2%} of a program's time beside the heuristic's."
        )
    )
    click.echo(printable(f"Logs: {trained.logs}"))
