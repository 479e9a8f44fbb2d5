"""Budgets on a simulated H100, in bfloat16: python -m benchmarks.simulated_gpu [WORKLOAD ...]

No figure is measured on a device: see yardsticks/fakecuda.py. The default workloads have real
sizes, and need transformers. Those of models/gpu_workloads.py can be named too.
"""

from benchmarks.yardsticks import fakecuda

# isort: split
import argparse
import json
import warnings
from functools import partial

import torch
from tabulate import tabulate
from torch import nn
from torch.nn import functional

from models import gpu_workloads
from models.gpu_workloads import Built, Workload

_SCALE = 16
_SLACK = 1.05  # of what a step holds, over its prediction


class Call(nn.Module):
    def __init__(self, model: nn.Module, how) -> None:
        super().__init__()
        self.model, self.how = model, how

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.how(self.model, *inputs)


def _tokens(*shape: int) -> torch.Tensor:
    return torch.zeros(shape, dtype=torch.int64)


def bert(dtype: torch.dtype, scale: int) -> Built:
    """BERT base, on 64 padded sequences of 512 tokens."""
    import transformers

    model = transformers.BertModel(transformers.BertConfig(), add_pooling_layer=False)
    call = Call(model, lambda model, x, mask: model(x, attention_mask=mask)[0])
    return call.to(dtype).eval(), (_tokens(64, 512), _tokens(64, 512))


def llama(dtype: torch.dtype, scale: int) -> Built:
    """Two layers and the head of Llama 3.2 1B, on 4 sequences of 4,096 tokens."""
    import transformers

    config = transformers.LlamaConfig(
        num_hidden_layers=2,
        hidden_size=2048,
        intermediate_size=8192,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=128256,
        max_position_embeddings=4096,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config)
    return Call(model, lambda model, x: model(x, labels=x).loss).to(dtype), (_tokens(4, 4096),)


def loss_head(dtype: torch.dtype, scale: int) -> Built:
    """GPT-2's head, on 8 sequences of 1,024 tokens."""

    def loss(head: nn.Module, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(head(x).float().flatten(0, 1), labels.flatten())

    inputs = torch.empty(8, 1024, 768, dtype=dtype), _tokens(8, 1024)
    return Call(nn.Linear(768, 50257, bias=False), loss).to(dtype), inputs


REAL_SIZES = {
    "bert": Workload(bert, "35%"),
    "llama": Workload(llama, "4.5GiB", training=True),
    "loss_head": Workload(loss_head, "50%", training=True),
}
WORKLOADS = REAL_SIZES | gpu_workloads.WORKLOADS


def held_mib(workload: Workload, backend: str, **options: object) -> float:
    torch.compiler.reset()
    fakecuda.FAULTS.clear()
    fakecuda.TIMED_BYTES.clear()
    with torch.device("meta"):
        model, inputs = workload.build(torch.bfloat16, _SCALE)
    fakecuda.move_to_gpu(model)
    inputs = tuple(map(fakecuda.on_gpu, inputs))
    function = workload.compiled(model, inputs, backend, **options)
    with fakecuda.attention("cudnn"):
        return fakecuda.peak_mib(partial(workload.step, model, function, inputs))


def simulate(name: str, backend: str) -> dict:
    workload, reports = WORKLOADS[name], []
    held = held_mib(workload, backend, memory_budget=workload.budget, report=reports.append)
    memory, faults = reports[-1].memory, list(dict.fromkeys(fakecuda.FAULTS))
    budget, predicted = memory.budget / 2**20, memory.optimized / 2**20
    if held > min(budget, _SLACK * predicted):
        faults.append("it holds too much")
    if max(fakecuda.TIMED_BYTES, default=0) > memory.budget:
        faults.append("compiling needs more than the budget")
    return {
        "budget_mib": budget,
        "predicted_mib": predicted,
        "simulated_mib": held,
        "faults": "; ".join(faults),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help="each as NAME or NAME:BACKEND")
    parser.add_argument("--json", action="store_true", help="a line for each, without Inductor")
    args = parser.parse_args()
    warnings.filterwarnings("error", "tensorcse: this graph was compiled without")
    rows = []
    for word in args.workloads or REAL_SIZES:
        name, _, backend = word.partition(":")
        if name not in WORKLOADS:
            parser.error(f"no workload is named {name!r}; there are {', '.join(WORKLOADS)}")
        rows.append(row := {"workload": word})
        if not args.json:
            row["inductor_simulated_mib"] = held_mib(WORKLOADS[name], "inductor")
        row |= simulate(name, backend or "tensorcse")
        if args.json:
            print(json.dumps(row), flush=True)
    if not args.json:
        print(tabulate(rows, "keys", "github", floatfmt=".0f"))
    return any(row["faults"] for row in rows)


if __name__ == "__main__":
    raise SystemExit(main())
