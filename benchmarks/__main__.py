"""Every figure of docs/benchmarks.md, as Markdown: python -m benchmarks [SECTION ...] > figures.md

It takes about three hours on two cores, which have to be idle. A benchmark that misses an aim or
fails is marked, and the others go on.
"""

import argparse
import os
import platform
import subprocess
import sys
import tempfile
from importlib.metadata import distributions
from pathlib import Path

SECTIONS = {
    "onnx": ["onnx_peers core held_out", "onnx_no_harm", "onnx_scale", "onnx_conformance"],
    "onnx-budgets": [
        "onnx_budget 25% minilm whisper_encoder t5 deberta unet",
        "onnx_budget min core extra held_out",
    ],
    "rows": ["wasted_rows"],
    "pytorch": [
        "torch_backend",
        "torch_budget",
        "torch_shapes",
        "torch_shapes --backend tensorcse --seeds 1",
    ],
    "training": ["torch_training --plot docs/training.png"],
    "simulated-gpu": ["simulated_gpu"],
    "breadth": ["breadth", "operators", "operators --backend tensorcse --samples 1 --every 5"],
    "waiting": ["interfaces"],
    "rematerialization": ["remat {graphs}"],
    "cost-model": ["cost_model --ablation"],
    "policies": ["policies t5 deberta unet bart", "policies --small", "value_models"],
    "tuning": ["tuning"],
}
PACKAGES = ("tensorcse", "torch", "onnx", "transformers", "timm", "diffusers", "numpy")


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    versions = {f"{d.name} {d.version}" for d in distributions() if d.name.startswith(PACKAGES)}
    hardware = f"{len(os.sched_getaffinity(0))} cores of {next(names, platform.machine())}"
    return f"{hardware}; Python {platform.python_version()}; {', '.join(sorted(versions))}."


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"default: {' '.join(SECTIONS)}")
    parser.add_argument("--graphs", help="the folder of Moccasin's graphs, for 'rematerialization'")
    args = parser.parse_args()
    if unknown := set(args.sections) - SECTIONS.keys():
        parser.error(f"unknown sections: {', '.join(sorted(unknown))}")
    print(f"# Figures\n\n{machine()}")
    failed = False
    for section in args.sections or SECTIONS:
        print(f"\n## {section}", flush=True)
        if section == "rematerialization" and args.graphs is None:
            print("\nLeft out: it needs --graphs.")
            continue
        with tempfile.TemporaryDirectory() as profiles:  # not the user's own calibration
            environment = os.environ | {
                "TENSORCSE_PROFILES": profiles,
                "ORT_DISABLE_TELEMETRY": "1",
            }
            if section == "cost-model":
                calibrate = [
                    sys.executable,
                    "-m",
                    "tensorcse",
                    "calibrate",
                    "--runtime=onnxruntime",
                ]
                subprocess.run(calibrate, env=environment, check=True)
            for command in SECTIONS[section]:
                print(f"\n`python -m benchmarks.{command}`\n", flush=True)
                module, *words = (word.format(graphs=args.graphs) for word in command.split())
                run = [sys.executable, "-m", f"benchmarks.{module}", *words]
                if status := subprocess.call(run, env=environment):
                    print(f"\n**It exited with {status}.**")
                    failed = True
    return failed


if __name__ == "__main__":
    raise SystemExit(main())
