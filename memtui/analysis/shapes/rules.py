"""Which rule gives the outputs of which of PyTorch's operators."""

from collections.abc import Callable
from functools import partial

from memtui.analysis.shapes import layer_rules as layers
from memtui.analysis.shapes import plain_rules as plain
from memtui.analysis.shapes.guess import Guess
from memtui.analysis.shapes.operator_call import OperatorCall, Undecided

Rule = Callable[[OperatorCall], list[Guess]]


def _like(*places: int) -> Rule:
    return lambda call: plain.like(call, *places)


_GROUPS: list[tuple[Rule, str]] = [
    (partial(plain.empty, dtype_at=1), "empty"),
    (partial(plain.empty, dtype_at=2), "empty_strided"),
    (plain.resized, "resize_"),
    (plain.converted, "empty_like zeros_like ones_like rand_like randn_like _to_copy to"),
    (plain.reshaped, "reshape"),
    (plain.flattened, "flatten"),
    (
        plain.pointwise,
        "add sub rsub mul neg abs sign sgn pow square remainder fmod floor_divide floor ceil round"
        " trunc frac clamp clamp_min clamp_max maximum minimum where lerp addcmul addcdiv"
        " nan_to_num bitwise_and bitwise_or bitwise_xor bitwise_not __and__ __or__ __xor__"
        " relu threshold hardtanh leaky_relu elu celu gelu silu mish softplus hardswish hardsigmoid"
        " threshold_backward hardtanh_backward leaky_relu_backward elu_backward gelu_backward"
        " silu_backward mish_backward softplus_backward hardswish_backward hardsigmoid_backward"
        " sigmoid_backward tanh_backward native_dropout_backward",
    ),
    (
        partial(plain.pointwise, is_fractional=True),
        "div true_divide reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p logit xlogy"
        " sin cos tan asin acos atan atan2 sinh cosh tanh sigmoid erf erfc erfinv logaddexp",
    ),
    (
        plain.comparison,
        "eq ne lt le gt ge isnan isinf isneginf isposinf signbit"
        " logical_and logical_or logical_xor logical_not",
    ),
    (
        _like(0),
        "clone contiguous dropout masked_fill masked_scatter scatter scatter_add scatter_reduce"
        " index_add index_copy index_fill index_put tril triu flip roll instance_norm"
        " log_sigmoid_forward _prelu_kernel",
    ),
    (plain.widened, "_softmax _log_softmax _safe_softmax"),
    (_like(0), "_softmax_backward_data _log_softmax_backward_data"),
    (plain.total, "sum"),
    (plain.reduction, "mean amax amin logsumexp"),
    (partial(plain.reduction, keep_at=3), "var std var_mean"),
    (partial(plain.reduction, dimensions_at=2, keep_at=3), "linalg_vector_norm"),
    (partial(plain.reduction, dtype="bool"), "any all"),
    (partial(plain.reduction, dtype="int64"), "argmax argmin"),
    (plain.extreme, "max min"),
    (plain.running_total, "cumsum cumprod"),
    (plain.with_indexes, "sort"),
    (plain.concatenated, "cat _cat"),
    (plain.stacked, "stack"),
    (plain.selected, "index_select"),
    (plain.gathered, "gather"),
    (plain.of_same_rank, "constant_pad_nd reflection_pad2d replication_pad2d glu repeat"),
    (plain.indexed, "index"),
    (layers.product, "mm bmm mv matmul"),
    (partial(layers.product, left_at=1), "addmm baddbmm addmv _addmm_activation"),
    (layers.grouped_product, "_grouped_mm"),
    (layers.linear, "linear"),
    (layers.embedding, "embedding"),
    (layers.convolution, "convolution _convolution"),
    (layers.convolution_backward, "convolution_backward"),
    (
        layers.rescaled,
        "max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d _adaptive_avg_pool2d"
        " adaptive_max_pool2d upsample_nearest1d upsample_nearest2d upsample_nearest3d"
        " upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d",
    ),
    (
        _like(1),
        "max_pool2d_with_indices_backward max_pool3d_with_indices_backward avg_pool2d_backward"
        " avg_pool3d_backward _adaptive_avg_pool2d_backward adaptive_max_pool2d_backward"
        " nll_loss_backward nll_loss2d_backward mse_loss_backward glu_backward",
    ),
    (layers.layer_norm, "native_layer_norm _fused_rms_norm"),
    (_like(1, 5), "native_layer_norm_backward"),
    (layers.batch_norm, "native_batch_norm cudnn_batch_norm miopen_batch_norm"),
    (_like(1, 2), "native_batch_norm_backward"),
    (_like(0, 2), "cudnn_batch_norm_backward miopen_batch_norm_backward"),
    (layers.group_norm, "native_group_norm"),
    (_like(1, 4), "native_group_norm_backward _fused_rms_norm_backward"),
    (layers.dropout, "native_dropout _fused_dropout"),
    (
        layers.attention,
        "_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu"
        " _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention",
    ),
    (
        _like(1, 2, 3),
        "_scaled_dot_product_flash_attention_backward _scaled_dot_product_cudnn_attention_backward"
        " _scaled_dot_product_flash_attention_for_cpu_backward"
        " _scaled_dot_product_efficient_attention_backward",
    ),
    (layers.recurrent, "lstm gru rnn_tanh rnn_relu"),
    (layers.recurrent_kernel, "mkldnn_rnn_layer _cudnn_rnn miopen_rnn"),
    (_like(0, 1, 2, 3, 5), "mkldnn_rnn_layer_backward"),
    (layers.loss, "nll_loss_forward nll_loss2d_forward"),
]
_RULES = {name: rule for rule, names in _GROUPS for name in names.split()}


def outputs(call: OperatorCall) -> list[Guess]:
    """What the call may return. It is nothing if no rule knows it, or its arguments do not tell."""
    try:
        return _RULES[call.name](call) if call.name in _RULES else []
    except Undecided:
        return []
