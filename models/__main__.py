"""Downloads or exports ONNX workloads into the cache, and prints their paths."""

import argparse

from models.onnx_models import ONNX_MODELS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m models", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="a model or a group; default: all")
    names = set(parser.parse_args().names)
    known = {*ONNX_MODELS, *(workload.group for workload in ONNX_MODELS.values())}
    if unknown := sorted(names - known):
        parser.error(f"unknown name {', '.join(unknown)}; choose from {', '.join(sorted(known))}")
    for workload in ONNX_MODELS.values():
        if not names or names & {workload.name, workload.group}:
            print(f"{workload.name:<17}{workload.path()}", flush=True)


if __name__ == "__main__":
    main()
