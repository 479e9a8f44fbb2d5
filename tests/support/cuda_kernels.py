"""CUDA's attention and fused RMS norm for CPU tensors, so that their pieces have values.

Like the originals, they read some operands as dense memory whatever the strides say.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.nn import functional

aten = torch.ops.aten


def _ignoring_strides(tensor: Tensor) -> Tensor:
    return tensor.as_strided(tensor.shape, torch.empty(tensor.shape, device="meta").stride())


def _like_meta(operator, args, kwargs, values):
    """The results in the layouts that tracing expects, with `values` for the leading ones."""
    shapes = (arg.to("meta") if torch.is_tensor(arg) else arg for arg in args)
    results = [
        torch.empty_strided(each.shape, each.stride(), dtype=each.dtype).zero_()
        if torch.is_tensor(each)
        else each
        for each in operator(*shapes, **kwargs)
    ]
    for result, value in zip(results, values, strict=False):
        if result is not None and result.numel():
            result.copy_(value.reshape(result.shape))
    return tuple(results)


def _by_name(operator, args, kwargs) -> dict:
    names = (argument.name for argument in operator._schema.arguments)
    return dict(zip(names, args, strict=False)) | kwargs


def _scores(given: dict) -> tuple[Tensor, Tensor, Tensor, float]:
    """Also the keys and values for each query head, and the scale."""
    assert not given.get("dropout_p")
    query = given["query"].float()
    sharing = query.shape[1] // given["key"].shape[1]
    key, value = (given[name].float().repeat_interleave(sharing, 1) for name in ("key", "value"))
    scale = given.get("scale") or query.shape[-1] ** -0.5
    scores = query @ key.mT * scale
    if given.get("attn_bias") is not None:
        scores = scores + given["attn_bias"]
    if given.get("is_causal"):
        scores = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf)
    return scores, key, value, scale


def _forward(operator):
    def kernel(*args, **kwargs):
        scores, _, value, _ = _scores(_by_name(operator, args, kwargs))
        logsumexp = scores.logsumexp(-1)
        if "efficient" in operator.name():
            logsumexp = functional.pad(logsumexp, (0, -logsumexp.shape[-1] % 32))
        return _like_meta(operator, args, kwargs, (scores.softmax(-1) @ value, logsumexp))

    return kernel


def _backward(operator):
    def kernel(*args, **kwargs):
        given = _by_name(operator, args, kwargs)
        scores, key, value, scale = _scores(given)
        gradient, out, logsumexp = args[0].float(), given["out"], given["logsumexp"]
        if "efficient" in operator.name():
            out = _ignoring_strides(out.transpose(1, 2)).transpose(1, 2)
        else:
            logsumexp = _ignoring_strides(logsumexp)
        weights = (scores - logsumexp.flatten(2)[..., : out.shape[2], None]).exp()
        inner = weights * (gradient @ value.mT - (gradient * out).sum(-1, keepdim=True))
        shared = (inner.mT @ given["query"].float() * scale, weights.mT @ gradient)
        summed = (each.unflatten(1, (given["key"].shape[1], -1)).sum(2) for each in shared)
        return _like_meta(operator, args, kwargs, (inner @ key * scale, *summed, inner))

    return kernel


def _norm_backward(gradient, x, shape, rstd, weight, wanted):
    reference = decomposition_table[aten._fused_rms_norm_backward.default]
    return reference(gradient, x, shape, _ignoring_strides(rstd), weight, wanted)


@contextlib.contextmanager
def on_cpu() -> Iterator[None]:
    with torch.library._scoped_library("aten", "IMPL") as library:
        for kind in ("flash", "cudnn", "efficient"):
            name = f"_scaled_dot_product_{kind}_attention"
            for each, kernel in ((name, _forward), (f"{name}_backward", _backward)):
                library.impl(each, kernel(getattr(aten, each).default), "CPU")
        library.impl("_fused_rms_norm", decomposition_table[aten._fused_rms_norm.default], "CPU")
        library.impl("_fused_rms_norm_backward", _norm_backward, "CPU")
        yield
