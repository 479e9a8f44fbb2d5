"""Tuning beside `optimize`, and the longest input that fits: python -m benchmarks.tuning"""

import json
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.processes import TENSORCSE
from benchmarks.yardsticks.onnx_compare import compare
from models.onnx_models import ONNX_MODELS


def run(command: str, name: str, output: Path, *options: str) -> dict:
    workload = ONNX_MODELS[name]
    np.savez(inputs := output.with_suffix(".npz"), **workload.feeds("large"))
    words = [TENSORCSE, command, workload.path(), output, "--inputs", inputs, "--json", *options]
    return json.loads(subprocess.check_output(words))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        first, tuned = Path(folder, "first.onnx"), Path(folder, "tuned.onnx")
        run("optimize", "whisper_encoder", first, "--memory-budget=25%")
        start = time.perf_counter()
        found = run("tune", "whisper_encoder", tuned, "--memory-budget=25%")
        seconds = time.perf_counter() - start
        _, row = compare([str(first), str(tuned)], ONNX_MODELS["whisper_encoder"].feeds("large"))
        print(
            f"Whisper encoder, budget {found['budget'] / 2**20:.0f} MiB: {len(found['points'])} "
            f"plans in {seconds:.0f} s; measured again, {row['working_mib']} MiB at "
            f"{row['latency_ratio']} of the latency of what `optimize` writes.\n"
        )
        found = run("tune", "deberta", tuned, "--memory-budget=100%", "--maximize=length")
        print(f"DeBERTa, in {found['budget'] / 2**20:.0f} MiB: {found['largest']}")


if __name__ == "__main__":
    main()
