"""Exports a workload's PyTorch module with either of torch's ONNX exporters."""

from pathlib import Path
from typing import Any

import torch

from models.arrays import Feeds
from models.onnx_modules import BUILDERS
from models.onnx_workload import Exported
from models.torch_helpers import build_seeded

OPSET = 18


def export(name: str, source: Exported, example: Feeds, path: Path) -> None:
    """Tracing freezes what it sees, so `example` needs padding and no dynamic axis of size 1."""
    names = list(source.inputs)
    module = build_seeded(lambda: BUILDERS[name](names))
    with torch.no_grad():
        torch.onnx.export(
            module,
            tuple(torch.from_numpy(example[name]) for name in names),
            str(path),
            input_names=names,
            output_names=list(source.outputs),
            opset_version=OPSET,
            dynamo=source.dynamo,
            external_data=source.external_data,
            verbose=False,
            **_dynamic_options(source),
        )
    if source.qdq:
        _quantize(path, example)


def _dynamic_options(source: Exported) -> dict[str, Any]:
    axes = {
        tensor: {axis: label for axis, label in enumerate(labels) if label}
        for tensor, labels in {**source.inputs, **source.outputs}.items()
    }
    if source.dynamo:
        # One entry, since the module has a single `*inputs` parameter.
        return {"dynamic_shapes": (tuple(axes[tensor] for tensor in source.inputs),)}
    return {"dynamic_axes": axes}


def _quantize(path: Path, calibration: Feeds) -> None:
    from onnxruntime import quantization

    batches = iter([calibration])

    class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> Feeds | None:
            return next(batches, None)

    quantization.quantize_static(path, path, Reader(), quant_format=quantization.QuantFormat.QDQ)
