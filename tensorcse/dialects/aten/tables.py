"""What schemas and tags leave out or get wrong. Names stand for all overloads of an operator."""

from tensorcse.dialects.aten.operators import Schema


def names(prefix: str, words: str) -> frozenset[str]:
    return frozenset(f"{prefix}.{name}" for name in words.split())


BUILT_IN = ("aten.", "prims.", "tensorcse.")

VIEWS = names(
    "aten",
    """_unsafe_view alias as_strided chunk detach diagonal expand narrow permute select slice split
    split_with_sizes squeeze t transpose unbind unfold unsqueeze view""",
)
"""They never copy."""

UNDECLARED_ALIASES = names(
    "aten",
    """_unsafe_view atleast_1d atleast_2d atleast_3d broadcast_tensors coalesce data dequantize
    einsum histogramdd lift meshgrid sum_to_size to_dense to_sparse type_as unsafe_split
    unsafe_split_with_sizes""",
) | names("prims", "convert_element_type device_put inductor_force_stride_order")
"""They may return an operand, or a view of it."""

CASTS = names("aten", "to type_as") | names("prims", "convert_element_type")
"""They copy when the dtype changes."""

UPDATE_RUNNING_STATISTICS = names(
    "aten",
    """_batch_norm_impl_index batch_norm batch_norm_gather_stats batch_norm_gather_stats_with_counts
    batch_norm_update_stats cudnn_batch_norm instance_norm miopen_batch_norm native_batch_norm""",
)

UNINITIALIZED = names(
    "aten",
    """_empty_affine_quantized _empty_per_channel_affine_quantized empty empty_like empty_permuted
    empty_quantized empty_strided new_empty new_empty_strided""",
) | names("prims", "empty empty_permuted empty_strided")

UNTAGGED_EFFECTS = names(
    "aten",
    """_functional_assert_async _functional_assert_scalar _functional_sym_constrain_range
    _functional_sym_constrain_range_for_size _make_dep_token""",
) | names("prims", "_make_token")

FROM_A_SEED = names("prims", "inductor_lookup_seed inductor_randint inductor_random")
"""Inductor draws seeds once; these give the same numbers whenever they run on the same seed."""

GLOBAL_EFFECTS = names("aten", "_backward")

TRITON_KERNEL = "higher_order.triton_kernel_wrapper_functional"
FUNCTIONALIZED = names("higher_order", "auto_functionalized auto_functionalized_v2") | {
    TRITON_KERNEL
}
"""Wrappers that let an operator write to copies of its operands."""

SEQUENCED = names("higher_order", "run_and_save_rng_state run_with_rng_state with_effects")
"""Wrappers around an operator whose effects are on no tensor."""

LOOPS = names("higher_order", "associative_scan scan while_loop while_loop_stack_output")
"""With no iteration they may return what they were given."""

AS_PURE_AS_THEIR_BODIES = LOOPS | names(
    "higher_order",
    """cond flex_attention flex_attention_backward invoke_subgraph map_impl
    wrap_with_autocast wrap_with_set_grad_enabled""",
)

READ_STORAGE = names(
    "aten",
    """_reshape_alias _reshape_alias_copy as_strided as_strided_ as_strided_copy as_strided_scatter
    resize resize_ resize_as resize_as_ set set_""",
) | names("prims", "as_strided as_strided_scatter")
"""They can reach elements that lie outside their operand."""

NEED_STRIDES = names(
    "aten",
    """_reshape_alias _reshape_alias_copy _unsafe_view sym_stride view view_as view_as_complex
    view_as_complex_copy view_copy""",
)
"""They fail or give something else when their operand has other strides."""

CLAMP_SIZES = names(
    "aten",
    """chunk slice slice_copy split split_copy squeeze squeeze_ squeeze_copy tensor_split
    unsafe_chunk unsafe_split""",
)
"""The shapes that tracing gives them can be wrong where a dynamic size is 0 or 1."""

TOTAL = names(
    "aten",
    """_log_softmax _softmax _to_copy _unsafe_view addmm alias bmm cat clone expand full full_like
    layer_norm linear log_softmax matmul mean mm native_layer_norm ones ones_like permute reshape
    scalar_tensor softmax stack sum sym_size t transpose unsqueeze view zeros zeros_like""",
) | names("prims", "convert_element_type")
"""Besides pointwise operators, those that fail on no values of the shapes that were traced."""

FAIL_ON_INTEGERS = names("aten", "div floor_divide fmod pow remainder")

AXES_OF_OPERAND = names(
    "aten",
    """_log_softmax _softmax amax amin argmax argmin cat chunk cumprod cumsum flatten flip gather
    index_select log_softmax logsumexp max mean min narrow permute prod select slice softmax sort
    split split_with_sizes squeeze std sum sym_size topk transpose unbind var var_mean""",
)
AXES_OF_RESULT = names("aten", "stack unsqueeze")
RESIZE = {
    "aten.expand.default": "size",
    "aten.reshape.default": "shape",
    "aten.view.default": "size",
}
"""The argument that states the shape of their result."""
AXIS_ARGUMENTS = ("dim", "dim0", "dim1", "dims", "start_dim", "end_dim")

SWAPPED = {
    "aten.lt.Tensor": "aten.gt.Tensor",
    "aten.gt.Tensor": "aten.lt.Tensor",
    "aten.le.Tensor": "aten.ge.Tensor",
    "aten.ge.Tensor": "aten.le.Tensor",
} | {
    op: op
    for op in names(
        "aten",
        """__and__.Tensor __or__.Tensor __xor__.Tensor add.Tensor bitwise_and.Tensor
        bitwise_or.Tensor bitwise_xor.Tensor eq.Tensor logical_and.default logical_or.default
        logical_xor.default maximum.default minimum.default mul.Tensor ne.Tensor""",
    )
}
ORDERED_ON_FLOATS = names("aten", "maximum.default minimum.default")
"""Of 0.0 and -0.0 they return the one in a certain place."""

_UNTAGGED_POINTWISE = names(
    "aten",
    """__and__ __or__ __xor__ _to_copy alias contiguous detach dropout elu floor_divide full_like
    gelu hardsigmoid hardswish hardtanh leaky_relu masked_fill mish ones_like relu6 silu softplus
    zeros_like elu_backward gelu_backward hardswish_backward hardtanh_backward
    leaky_relu_backward native_dropout_backward sigmoid_backward silu_backward tanh_backward
    threshold_backward empty_like fill""",
) | {*names("prims", "convert_element_type fma"), "tensorcse.stored"}


def is_pointwise(schema: Schema) -> bool:
    if schema.name == "aten.to":  # one overload takes a tensor for its dtype
        return all(parameter.name != "other" for parameter in schema.parameters)
    if schema.name == "aten.where":  # with the condition alone it lists positions
        return len(schema.parameters) > 1
    tagged = "pointwise" in schema.tags and schema.name.startswith(BUILT_IN)
    return (tagged and schema.name != "aten.equal") or schema.name in _UNTAGGED_POINTWISE


FILLS = names("aten", "full new_full new_ones new_zeros ones zeros")
RESHAPES = names("aten", "_unsafe_view reshape view")
REDUCTIONS = names(
    "aten",
    """all amax amin any argmax argmin linalg_vector_norm logsumexp max mean min prod std std_mean
    sum var var_mean""",
)

MATMULS = {
    "aten.mm": ("self", "mat2"),
    "aten.bmm": ("self", "mat2"),
    "aten.matmul": ("self", "other"),
    "aten.addmm": ("mat1", "mat2"),
    "aten.baddbmm": ("batch1", "batch2"),
    "aten.linear": ("input", "weight"),
}
"""The arguments that are multiplied."""
SCALED_MATMULS = names("aten", "_scaled_mm _scaled_mm_v2")
GROUPED_MATMULS = names("aten", "_grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2")
PACKED_MATMULS = names(
    "aten",
    """_dyn_quant_matmul_4bit _weight_int4pack_mm _weight_int4pack_mm_for_cpu
    _weight_int4pack_mm_with_scales_and_zeros _weight_int8pack_mm""",
)
"""Rows, times quantized weights in a layout of the kernel's own."""

ATTENTION = names(
    "aten",
    """_scaled_dot_product_cudnn_attention _scaled_dot_product_efficient_attention
    _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu
    scaled_dot_product_attention""",
)
ATTENTION_GRADIENTS = frozenset(f"{name}_backward" for name in ATTENTION if "._" in name)
CONVOLUTIONS = names("aten", "conv1d conv2d conv3d convolution")

POOLS = {
    f"aten.{name}": count
    for count in (1, 2, 3)
    for name in (f"avg_pool{count}d", f"max_pool{count}d", f"max_pool{count}d_with_indices")
} | {"prims._low_memory_max_pool_with_offsets": 0}
"""How many axes they pool; 0 for as many as the kernel has."""

UPSAMPLING = {
    f"aten.upsample_{name}": margin
    for margin, modes in enumerate(
        ("nearest1d nearest2d nearest3d", "linear1d bilinear2d", "bicubic2d")
    )
    for name in modes.split()
}
"""How many neighbouring rows they read."""

SIZED = FILLS | RESHAPES | names("aten", "expand native_group_norm")
"""An argument states the shape of their result, or its first size."""
