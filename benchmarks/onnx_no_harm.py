"""Working memory of each model and of its result with no budget and no sample, over many shapes.

python -m benchmarks.onnx_no_harm [MODEL | GROUP ...]

It exits with 1 if a result needs more than the original plus the larger of 5% and 32 MiB.
"""

import multiprocessing
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from tabulate import tabulate

from benchmarks import peers
from benchmarks.yardsticks.onnx_compare import Feeds, memory_mib
from models.onnx_models import OnnxWorkload

BATCHES, LENGTHS = (1, 8), (128, 512, 1024)
_MOST_MIB = 6 << 10
_POSITIONS = {"minilm": 512, "distilbert": 512, "reranker": 512}
_AXES: dict[str, Callable[[int], tuple[int, ...]]] = {
    "t5": lambda length: (length, length // 4),
    "bart": lambda length: (length, length // 4),
    "decoder_kv": lambda length: (length // 4, length - length // 4),
    "wav2vec2": lambda frames: (320 * frames,),
    "unet": lambda pixels: (pixels // 8, pixels // 8),
}
"""What a length means, where it is not the size of every axis after the batch."""


def feeds_at(workload: OnnxWorkload, batch: int, length: int) -> Feeds:
    count = len(workload.dims["large"]) - 1
    axes = _AXES[workload.name](length) if workload.name in _AXES else (length,) * count
    return workload.make_feeds(np.random.default_rng(0), batch, *axes)


def lengths_of(workload: OnnxWorkload) -> list[int]:
    """Only the first for a model whose one dynamic axis is the batch."""
    if len(workload.dims["large"]) == 1:
        return [LENGTHS[0]]
    return [length for length in LENGTHS if length <= _POSITIONS.get(workload.name, length)]


def working_mib(original: Path, result: Path, feeds: Feeds) -> tuple[float, float]:
    """As `onnx_compare.compare` has it, without the sessions that it opens for timing."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        loaded, before = pool.submit(memory_mib, str(original), feeds, 2).result()
        ours, after = pool.submit(memory_mib, str(result), feeds, 2).result()
    return before, after + max(0.0, ours - loaded)


def row_of(workload: OnnxWorkload, result: Path) -> tuple[dict[str, str], int]:
    """Also the number of misses."""
    row, misses = {"model": workload.name}, 0
    needs: dict[tuple[int, int], float] = {}
    for batch in BATCHES:
        for length in lengths_of(workload):
            column = f"{batch} x {length}"
            if _expected(needs, batch, length) > _MOST_MIB:
                row[column] = "too large"
                needs[batch, length] = float("inf")
                continue
            before, after = working_mib(workload.path(), result, feeds_at(workload, batch, length))
            needs[batch, length] = before
            row[column] = f"{before:,.0f} → {after:,.0f}"
            if after > before + max(32, 0.05 * before):
                row[column], misses = f"**{row[column]}**", misses + 1
    return row, misses


def _expected(needs: dict[tuple[int, int], float], batch: int, length: int) -> float:
    """From smaller shapes: linear in the batch, and at worst quadratic in the length."""
    if (1, length) in needs:
        return batch * needs[1, length]
    if shorter := [other for _, other in needs if other > LENGTHS[0]]:
        return needs[1, shorter[-1]] * (length / shorter[-1]) ** 2
    return 0


def main() -> int:
    rows, misses = [], 0
    for workload in peers.workloads(sys.argv[1:] or ["core", "held_out"]):
        with tempfile.TemporaryDirectory() as folder:
            result = Path(folder, "result.onnx")
            command = peers.command("tensorcse", workload.path(), result)
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            row, missed = row_of(workload, result)
        print(row, file=sys.stderr)
        rows.append(row)
        misses += missed
    columns = ["model", *(f"{batch} x {length}" for batch in BATCHES for length in LENGTHS)]
    print(tabulate([[row.get(name, "") for name in columns] for row in rows], columns, "github"))
    print(f"\nMiB, original → optimized; {misses} misses, in bold. Too large: about 6 GiB or more.")
    return int(misses > 0)


if __name__ == "__main__":
    raise SystemExit(main())
