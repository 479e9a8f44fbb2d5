"""Everything that needs a GPU, in under ten minutes and with no download: python -m benchmarks.cuda

It runs the CUDA tests, calibrates into build/profiles, and measures budgets on built-in models.
"""

import importlib.util
import os
import subprocess
import sys
from functools import partial

import torch
from tabulate import tabulate

from benchmarks.torch_training import step
from benchmarks.yardsticks.torch_compare import compare
from models.language_model import LanguageModel


def budgets(training: bool) -> list[dict]:
    torch.compiler.reset()
    model = LanguageModel(layers=4, width=512, words=32000).cuda()
    tokens, steps, reports = torch.randint(32000, (16, 1024), device="cuda"), {}, {}
    for budget in (None, "50%", "30%"):
        options = {"memory_budget": budget, "report": partial(reports.__setitem__, budget)}
        settings = {"backend": "tensorcse", "options": options} if budget else {}
        compiled = torch.compile(model, dynamic=False, **settings)
        steps[budget] = partial(step, compiled, [tokens]) if training else partial(compiled, tokens)
    with torch.set_grad_enabled(training):
        rows = compare(steps, "cuda")
    return [
        {"training": training, "budget": budget or "Inductor", **row}
        | ({"predicted_mib": reports[budget].memory.optimized / 2**20} if budget else {})
        for budget, row in rows.items()
    ]


def main() -> int:
    if not torch.cuda.is_available():
        print("There is no CUDA device; nothing was measured.")
        return 1
    os.environ["TENSORCSE_PROFILES"] = "build/profiles"
    python = [sys.executable, "-m"]
    commands = [[*python, "tensorcse", "calibrate", "--device=cuda", "--time-limit=90"]]
    if importlib.util.find_spec("pytest"):
        commands.insert(0, [*python, "pytest", "-q", "tests/pytorch/test_cuda.py"])
    failed = [subprocess.call(command) for command in commands]
    print(torch.cuda.get_device_name(), torch.__version__)
    print(tabulate([*budgets(False), *budgets(True)], "keys", "github"))
    return max(failed)


if __name__ == "__main__":
    raise SystemExit(main())
