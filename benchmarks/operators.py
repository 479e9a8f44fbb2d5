"""PyTorch's own operator tests (OpInfo) through the backends, with each call made twice.

python -m benchmarks.operators [NAME ...] [--backend NAME] [--samples 3] [--every 1]

Exits with 1 on a crash or a wrong result that PyTorch's own backend does not share.
"""

import argparse
import logging
import multiprocessing
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch
from tabulate import tabulate
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

STOCK = {"tensorcse_eager": "aot_eager", "tensorcse": "inductor"}
_UNDEFINED = ("empty", "resize")  # their results hold whatever was in memory
_DTYPES = (torch.float32, torch.int64, torch.complex64, torch.bool)


def doubled(operator, sample):
    """Two results that are both returned stay apart, so copies are returned."""
    leaves, tree = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def twice(*tensors):
        given = list(leaves)
        for place, tensor in zip(places, tensors):  # noqa: B905 - Dynamo traces this
            given[place] = tensor
        first, args, kwargs = pytree.tree_unflatten(given, tree)
        results = [operator(first, *args, **kwargs) for _ in range(2)]
        return [x.clone() for x in pytree.tree_leaves(results) if isinstance(x, torch.Tensor)]

    return twice, [leaves[place] for place in places]


def results(function, tensors):
    """With the inputs, which a call may have written to."""
    torch.manual_seed(0)
    copies = [tensor.detach().clone() for tensor in tensors]
    return function(*copies), copies


def fault(function, tensors, want, backend, options=None) -> str:
    torch.compiler.reset()
    try:
        got = results(torch.compile(function, backend=backend, options=options), tensors)
    except Exception as error:
        return f"crash: {error!r:.300}"
    try:
        torch.testing.assert_close(got, want, equal_nan=True, rtol=1e-4, atol=1e-4)
    except AssertionError as error:
        return f"wrong: {error!r:.300}"
    return ""


def run(index: int, backend: str, count: int) -> Counter:
    warnings.simplefilter("ignore")
    logging.disable()
    torch.set_num_threads(1)
    torch._inductor.config.fallback_random = True  # the same draws as eager mode
    info, counts = op_db[index], Counter()
    dtype = next((each for each in _DTYPES if info.supports_dtype(each, "cpu")), None)
    samples = list(info.sample_inputs("cpu", dtype)) if dtype else []
    # Its tests wrap random operators in a function that seeds them, which Dynamo cannot trace.
    is_wrapped = "wrapper_set_seed" in getattr(getattr(info.op, "__code__", None), "co_names", ())
    operator = _found(info.name) if is_wrapped else info.op
    for sample in samples[:: -max(len(samples) // count, 1)][:count]:
        function, tensors = doubled(operator, sample)
        try:
            want = results(function, tensors)
        except Exception:
            counts["fails in eager mode"] += 1
            continue
        reports = []
        found = fault(function, tensors, want, backend, {"report": reports.append})
        if found and fault(function, tensors, want, STOCK[backend]):
            counts["fails in PyTorch's backend too"] += 1
        elif found:
            counts[found.partition(":")[0]] += 1
            print(f"{info.full_name}, {sample.summary()}: {found}", flush=True)
        elif not reports:
            counts["not traced"] += 1
        else:
            counts["right, merged" if any(r.merged for r in reports) else "right, kept apart"] += 1
    return counts


def _found(name: str):
    found = torch
    for part in name.split("."):
        found = getattr(found, part, None) or getattr(torch.Tensor, f"{part}_", None)
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--backend", choices=STOCK, default="tensorcse_eager")
    parser.add_argument("--samples", type=int, default=3, help="of each operator")
    parser.add_argument("--every", type=int, default=1, help="take every nth operator")
    args = parser.parse_args()
    chosen = [
        index
        for index, info in enumerate(op_db)
        if (info.name in args.names or not args.names)
        and not any(w in info.name for w in _UNDEFINED)
    ][:: args.every]
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        job = partial(run, backend=args.backend, count=args.samples)
        counts = sum(pool.map(job, chosen), Counter())
    print(f"{args.backend}: {len(chosen)} operators, {counts.total()} samples")
    print(tabulate(counts.most_common(), ["outcome", "samples"], "github"))
    return bool(counts["crash"] or counts["wrong"])


if __name__ == "__main__":
    raise SystemExit(main())
