"""The operators of a backward pass that are linear in a gradient."""

from collections.abc import Callable

from tensorcse.dialects.aten import calls, tables
from tensorcse.dialects.aten.operators import Schema
from tensorcse.ir.dialect import Makers
from tensorcse.ir.program import Atom, Binding, Slot

_LINEAR_IN_FIRST = tables.names(
    "aten",
    """_fused_rms_norm_backward _log_softmax_backward_data _softmax_backward_data _to_copy
    _unsafe_view alias clone detach elu_backward expand gelu_backward hardswish_backward
    hardtanh_backward leaky_relu_backward mean native_dropout_backward native_layer_norm_backward
    neg nll_loss_backward permute reshape select select_backward sigmoid_backward silu_backward
    slice slice_backward squeeze sum t tanh_backward threshold_backward transpose unsqueeze""",
) | {"prims.convert_element_type"}
_LINEAR_OVERLOADS = tables.names("aten", "div.Scalar div.Tensor view.default")
_PRODUCTS = tables.names("aten", "bmm mm mul")
_COMBINATIONS = tables.names(
    "aten", "add cat constant_pad_nd masked_fill scatter_add select_scatter slice_scatter sub where"
)
_TERMS = ("self", "other", "src", "tensors", "value")


def is_zero(binding: Binding | None) -> bool:
    if binding is None:
        return False
    name, attrs = calls.operator_name(binding), binding.attrs
    if name in ("aten.full", "aten.scalar_tensor"):
        return bool(attrs.get("fill_value", attrs.get("s")) == 0)
    return name in ("aten.zeros", "aten.new_zeros")


def is_linear(
    binding: Binding, schema: Schema, carries: Callable[[Atom], bool], maker: Makers
) -> bool:
    name, carrying = schema.name, list(map(carries, binding.uses()))
    arguments = calls.with_defaults(binding, schema)
    if "float" not in str(binding.defines()[0].type.dtype if binding.results else None):
        return False
    if name in _LINEAR_IN_FIRST or binding.op in _LINEAR_OVERLOADS:
        # A number in first place is no operand, and makes the divisor of `div` the first.
        return arguments[schema.parameters[0].name] == Slot(0) and not any(carrying[1:])
    if name in _PRODUCTS:
        return sum(carrying) == 1
    if name not in _COMBINATIONS:
        return False
    terms = tuple(arguments[name] for name in _TERMS if name in arguments)
    numbers = [term for term in terms if not isinstance(term, Slot | tuple)]
    atoms = calls.atoms_in(binding, terms)
    return all(n == 0 for n in numbers) and all(carries(a) or is_zero(maker(a)) for a in atoms)
