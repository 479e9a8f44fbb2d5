"""Estimates of a kernel's workspace, for a GPU and for kernels too large to be measured."""

import math

import torch

from tensorcse.dialects.aten import layouts, tables
from tensorcse.dialects.aten.calls import operator_name
from tensorcse.ir.program import Atom, Binding
from tensorcse.ir.sample import Sample

_COPY_UNLESS_CONTIGUOUS = tables.names(
    "aten",
    "_log_softmax _softmax layer_norm linear log_softmax matmul native_layer_norm softmax",
)
_PROMOTING = tables.names("aten", "add div maximum minimum mul pow sub")
_HALVES = ("float16", "bfloat16")
_KEYS_PER_BLOCK = 512  # in the attention kernel for CPUs


def is_contiguous(atom: Atom, sample: Sample) -> bool:
    shape = sample.shape(atom)
    order = [axis for axis in layouts.memory_order(atom.type, sample.size) if shape[axis] > 1]
    return order == sorted(order)


def has_gaps(atom: Atom, sample: Sample) -> bool:
    """As a slice has, such as `logits[:, :-1]`; a stretched axis counts too."""
    layout, shape = atom.type.layout, sample.shape(atom)
    if not isinstance(layout, layouts.Strided):
        return False
    dense = layouts.dense_strides(shape, layouts.memory_order(atom.type, sample.size))
    strides = zip(shape, layout.strides, dense, strict=True)
    return any(size > 1 and sample.size(stride) != step for size, stride, step in strides)


def workspace(binding: Binding, sample: Sample, device: str) -> int:
    name, nbytes = operator_name(binding), sample.nbytes
    if name in tables.CONVOLUTIONS:
        source, weight, *_ = binding.uses()
        if (unfolded := unfolding(binding, sample, device)) is not None:
            return unfolded
        # It copies to a layout of its own and back, and has freed the first copy by then.
        copy = max(nbytes(source), result := nbytes(binding.defines()[0]))
        copy += result * bool(binding.attrs.get("transposed"))
        return nbytes(weight) + copy * (
            is_contiguous(source, sample) or len(sample.shape(source)) < 4
        )
    if name == "aten.convolution_backward":
        gradient, source, weight, *_ = binding.uses()
        copied = [atom for atom in (gradient, source, source) if is_contiguous(atom, sample)]
        unfolded = _unfolded(gradient, weight, sample) * _lacks_library(source, device)
        return max(unfolded, sum(map(nbytes, (weight, *copied))))
    if name in tables.ATTENTION:
        return _attention(binding, sample, device)
    if name in tables.ATTENTION_GRADIENTS and device != "cpu":
        return _attention_gradient(binding, sample)
    if name in _COPY_UNLESS_CONTIGUOUS:
        odd = (a for a in binding.uses() if has_gaps(a, sample) or not is_contiguous(a, sample))
        return sum(map(nbytes, odd))
    return _casts(binding, sample) if device == "cpu" else 0


def unfolding(convolution: Binding, sample: Sample, device: str) -> int | None:
    """Without a library for its type, it is a matmul with all the windows written out."""
    source, weight, *_ = convolution.uses()
    if not _lacks_library(source, device):
        return None
    (result,) = convolution.defines()
    if convolution.attrs.get("transposed"):
        return _unfolded(source, weight, sample)
    _, depth, *window = sample.shape(weight)
    is_matmul = math.prod(window) == 1 and sample.shape(source)[2:] == sample.shape(result)[2:]
    groups_joined = sample.nbytes(result) * (depth < sample.shape(source)[-len(window) - 1])
    return groups_joined + (0 if is_matmul else _unfolded(result, weight, sample))


def _unfolded(image: Atom, weight: Atom, sample: Sample) -> int:
    channels, *window = sample.shape(weight)
    return sample.nbytes(image) // max(channels, 1) * math.prod(window)


def _lacks_library(source: Atom, device: str) -> bool:
    if device != "cpu":
        return False
    if not torch.backends.mkldnn.is_available():
        return True
    if source.type.dtype in _HALVES:
        short = "fp16" if source.type.dtype == "float16" else "bf16"
        return not getattr(torch.ops.mkldnn, f"_is_mkldnn_{short}_supported")()
    return source.type.dtype != "float32"


def _attention(binding: Binding, sample: Sample, device: str) -> int:
    query, key, _, *rest = binding.uses()
    rows = sample.shape(query)[:-1]
    scores = math.prod(rows) * sample.shape(key)[-2]
    masks = sum(4 * sample.nbytes(atom) for atom in rest if atom.type.dtype == "bool")
    if len(rows) != 3:  # no fused kernel takes it
        return masks + 8 * scores
    if device != "cpu":
        return masks
    block = 256 if rows[-1] >= 768 else 64 if rows[-1] >= 192 else 32  # rows for each thread
    width = 6 if query.type.dtype in _HALVES else 4  # halves are held in float32 too
    return masks + torch.get_num_threads() * width * min(scores, block * _KEYS_PER_BLOCK)


def _attention_gradient(binding: Binding, sample: Sample) -> int:
    """The query's is added up in float32. A shared key head first gets one for each query head."""
    _, query, key, value, *_ = binding.uses()
    sharing = sample.shape(query)[1] // max(sample.shape(key)[1], 1)
    shared = sharing * (sample.nbytes(key) + sample.nbytes(value)) if sharing > 1 else 0
    return shared + (4 * math.prod(sample.shape(query)) if query.type.dtype in _HALVES else 0)


def _casts(binding: Binding, sample: Sample) -> int:
    """On a CPU, an operand is first copied to the type that the kernel computes in."""
    name, results = operator_name(binding), binding.defines()
    if name == "aten.mean" and results[0].type.dtype in _HALVES:
        return 2 * sample.nbytes(next(binding.uses()))
    if name not in _PROMOTING:
        return 0
    width = sample.nbytes(results[0]) // max(math.prod(sample.shape(results[0])), 1)
    others = (a for a in binding.uses() if a.type.shape and a.type.dtype != results[0].type.dtype)
    return width * sum(math.prod(sample.shape(atom)) for atom in others)
