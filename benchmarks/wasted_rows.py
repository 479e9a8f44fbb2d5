"""Stock models that compute rows in vain, beside the ONNX peers and beside Inductor.

python -m benchmarks.wasted_rows [MODEL ...] [--route onnx|torch] [--size small]

The peers get the same slice of an output as `--keep` gives us, appended to their model.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import torch
from tabulate import tabulate

import tensorcse
from benchmarks import peers
from benchmarks.processes import measure
from benchmarks.yardsticks import onnx_compare, torch_compare
from models.onnx_models import ONNX_MODELS, OnnxWorkload
from models.onnx_modules import BUILDERS
from models.sizes import SIZES
from models.torch_helpers import build_seeded
from tensorcse.onnx_files import reading, writing
from tensorcse.onnx_files.keeping import keeping

MODELS = ("reranker", "distilbert", "vit", "reward_model", "distilgpt2", "sam_decoder", "detr")
_LAST_TOKEN_ONLY = ("distilgpt2",)
_PEERS = ("onnxslim", "onnxsim", "onnxscript")
_ROUNDS = {"small": 41, "odd": 15, "large": 11}


def in_onnx_runtime(workload: OnnxWorkload, size: str, folder: Path) -> dict[str, object]:
    source, feeds = workload.path(), workload.feeds(size)
    keep = "logits[:, -1:]" if workload.name in _LAST_TOKEN_ONLY else None
    shapes = {name: array.shape for name, array in feeds.items()}
    _, report = tensorcse.optimize(
        source, output=folder / "sized.onnx", keep=keep, input_shapes=shapes
    )
    ours = measure(
        [
            *peers.command("tensorcse", source, folder / "ours.onnx"),
            *(["--keep", keep] if keep else []),
        ]
    )
    if keep:
        writing.write(keeping(reading.read(source), keep), source := folder / "sliced.onnx")
    used = {tool: measure(peers.command(tool, source, folder / f"{tool}.onnx")) for tool in _PEERS}
    working = [
        tool for tool in _PEERS if not used[tool].status and peers.loads(folder / f"{tool}.onnx")
    ]
    paths = [source, *(folder / f"{name}.onnx" for name in ("ours", *working))]
    before, after, *others = onnx_compare.compare([*map(str, paths)], feeds, rounds=_ROUNDS[size])
    return {
        "model": workload.name,
        "arithmetic": 1 - sum(each.share for each in report.removed_rows),
        "latency": after["latency_ratio"],
        "over the best peer's": after["latency_ratio"] / min(r["latency_ratio"] for r in others),
        "original MiB": before["working_mib"],
        "best peer's": min(row["working_mib"] for row in others),
        "ours": after["working_mib"],
        "optimizing time": ours.seconds / min(used[tool].seconds for tool in working),
        "error": after["relative_error"],
    }


@torch.no_grad()
def under_inductor(workload: OnnxWorkload, size: str, _folder: Path) -> dict[str, object]:
    feeds, reports = workload.feeds(size), []
    model = build_seeded(lambda: BUILDERS[workload.name](list(feeds)))

    def call(*inputs: torch.Tensor) -> torch.Tensor:
        return model(*inputs)[:, -1:] if workload.name in _LAST_TOKEN_ONLY else model(*inputs)

    torch.compiler.reset()
    inputs = [torch.from_numpy(array) for array in feeds.values()]
    steps = {
        "inductor": partial(torch.compile(call), *inputs),
        "ours": partial(
            torch.compile(call, backend="tensorcse", options={"report": reports.append}), *inputs
        ),
    }
    torch.testing.assert_close(steps["ours"](), call(*inputs), rtol=1e-3, atol=1e-3)
    rows = torch_compare.compare(steps, rounds=_ROUNDS[size])
    return {
        "model": workload.name,
        "arithmetic": 1 - sum(each.share for each in reports[-1].removed_rows),
        "latency": rows["ours"]["latency_ratio"],
        "Inductor's MiB": rows["inductor"]["peak_mib"],
        "ours": rows["ours"]["peak_mib"],
    }


ROUTES = {"onnx": in_onnx_runtime, "torch": under_inductor}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--route", choices=ROUTES, action="append")
    parser.add_argument("--size", choices=SIZES, default="large")
    args = parser.parse_args()
    for route in args.route or ROUTES:
        rows = []
        for name in args.models:
            with tempfile.TemporaryDirectory() as folder:
                rows.append(ROUTES[route](ONNX_MODELS[name], args.size, Path(folder)))
        print(tabulate(rows, "keys", "github", floatfmt=".3g"), "\n", flush=True)


if __name__ == "__main__":
    main()
