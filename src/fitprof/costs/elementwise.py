"""Cost rules for the FLOPs besides the MACs. These counts are conventions.

`torch.outer` and other matmuls that are written as a broadcast `mul` count as pointwise work.
"""

import re
from math import prod
from typing import Any

from fitprof.costs.matrix import SOFTMAX_FLOPS
from fitprof.costs.operand import Operand, Rule, Work, is_operand

_NORM_FLOPS = 5  # the mean 1, the variance 2, scale and shift 2
_FROZEN_NORM_FLOPS = 2


def _elements(value: Any) -> int:
    if isinstance(value, list | tuple):
        return _elements(value[0]) if value else 0
    return value.numel() if is_operand(value) else 0


def free(*_: Any, **__: Any) -> Work:
    return 0, 0


def each_output(*_: Any, out: Any, **__: Any) -> Work:
    return 0, _elements(out)


def _each_input(flops: int) -> Rule:
    return lambda first, *_, **__: (0, flops * _elements(first))


def _each_in_list(tensors: list[Operand], *_: Any, **__: Any) -> Work:
    return 0, sum(map(_elements, tensors))


def _batch_norm(x: Operand, *rest: Any, **__: Any) -> Work:
    training = next((flag for flag in rest if isinstance(flag, bool)), True)
    return 0, x.numel() * (_NORM_FLOPS if training else _FROZEN_NORM_FLOPS)


def _pool(dims: int) -> Rule:
    def rule(x: Operand, window: list[int], *_: Any, out: Any, **__: Any) -> Work:
        return 0, _elements(out) * (window[0] ** dims if len(window) == 1 else prod(window))

    return rule


def _embedding_bag(weight: Operand, indices: Operand, *_: Any, **__: Any) -> Work:
    return 0, indices.numel() * weight.shape[-1]


def _scattered(*args: Any, **__: Any) -> Work:
    return 0, _elements([arg for arg in args if is_operand(arg)][-1])


def _each_label(*args: Any, **_: Any) -> Work:
    return 0, next(a.numel() for a in args if is_operand(a) and not a.is_floating_point())


def _each_output(flops: int) -> Rule:
    return lambda *_, out, **__: (0, flops * _elements(out))


# The first pattern that matches the whole name, less a trailing underscore, gives the rule.
_PATTERNS: list[tuple[str, Rule]] = [
    # Making, copying and rearranging data.
    (r"(new_)?(empty|zeros|ones|full)(_like|_strided)?|arange|linspace|eye|scalar_tensor", free),
    (r"zero|fill|_efficientzerotensor|tri[lu](_indices)?|lift_fresh(_copy)?|.*_window", free),
    (r"rand(n|int|perm)?(_like)?|normal|uniform|bernoulli|random|exponential|multinomial", free),
    (r"_sample_dirichlet|_standard_gamma|poisson|binomial|geometric|cauchy|log_normal", free),
    (r"clone|copy|_to_copy|.*_copy|_unsafe_view|unsafe_split(_with_sizes)?|cat|stack|set", free),
    (r"repeat(_interleave)?|flip|roll|rot90|(pixel|channel)_(un)?shuffle|im2col|diag_embed", free),
    (r"constant_pad_nd|(reflection|replication)_pad\dd|_?upsample_nearest(_exact)?\dd", free),
    (r"embedding|(_unsafe_)?index(_select|_fill)?|_?index_put(_impl)?|gather|scatter|take", free),
    (r"masked_(select|scatter)|(select|slice|diagonal|as_strided)_(backward|scatter)", free),
    (r"_local_scalar_dense|_assert.*|is_.*|sym_.*|nonzero|_pack_padded_sequence|resize", free),
    (r"record_stream|_pin_memory|_fused_sdp_choice|_nested_tensor_from_mask_left_aligned", free),
    (r"_sparse_coo_tensor.*|_?(values|indices|nnz)|_nested_(get|view)_.*|_conj_physical", free),
    # Norms and softmax.
    (
        r"_native_batch_norm_legit_no_training|_batch_norm_no_update",
        _each_input(_FROZEN_NORM_FLOPS),
    ),
    (r".*(batch|layer|group|rms)_norm_backward", _each_input(2 * _NORM_FLOPS)),
    (r".*batch_norm(_legit|_with_update)?", _batch_norm),
    (r"native_(layer|group)_norm|_fused_rms_norm", _each_input(_NORM_FLOPS)),
    (r"_weight_norm_interface(_backward)?|embedding_renorm", _each_input(3)),
    (r"_(log_|safe_|masked_)?softmax(_backward(_data)?)?|logsumexp", _each_input(SOFTMAX_FLOPS)),
    # Pooling and resampling.
    (r"(max|avg)_pool2d(_with_indices)?", _pool(2)),
    (r"(max|avg)_pool3d(_with_indices)?", _pool(3)),
    (r".*avg_pool\dd_backward", each_output),
    (r".*pool\dd(_with_indices)?(_backward)?", _each_input(1)),
    (r"_?upsample_.*_backward|.*_pad\dd_backward|col2im|unfold_backward", _each_input(1)),
    (r"upsample_linear1d", _each_output(3)),
    (r"_?upsample_bilinear2d(_aa)?", _each_output(7)),
    (r"upsample_trilinear3d", _each_output(15)),
    (r"_?upsample_bicubic2d(_aa)?", _each_output(31)),
    # Reductions and losses.
    (
        r"(nan)?(sum|mean)|prod|a?max|a?min|aminmax|arg(max|min)|all|any|_is_(all|any)_true",
        _each_input(1),
    ),
    (r"cum(sum|prod|max|min)|count_nonzero|equal|bincount|trace|sort|topk|median", _each_input(1)),
    (r"(var|std)(_mean)?|(linalg_vector_)?norm|_?unique.*", _each_input(2)),
    (r"nll_loss(2d)?_(forward|backward)", _each_label),
    (r"(mse|smooth_l1|huber|soft_margin)_loss|binary_cross_entropy(_with_logits)?", _each_input(3)),
    (
        r"(mse|smooth_l1|huber|soft_margin)_loss_backward|binary_cross_entropy_backward",
        _each_output(3),
    ),
    (r"embedding_dense_backward|_embedding_bag_(dense_)?backward", _each_input(1)),
    (r"_embedding_bag(_forward_only)?", _embedding_bag),
    (r"index_(add|reduce)|scatter_(add|reduce)", _scattered),
    # One for each element. A run on shapes also knows the other operators that torch tags so.
    (r"add|r?sub|mul|div|neg|abs|sgn|sign|pow|exp(2|m1)?|log(2|10|1p)?|r?sqrt|lerp", each_output),
    (r"reciprocal|erf(c|inv)?|a?(sin|cos|tan)h?|atan2|sigmoid|logit|addc(mul|div)", each_output),
    (r"clamp(_min|_max)?|m(ax|in)imum|floor|ceil|round|trunc|remainder|fmod|xlogy", each_output),
    (r"nan_to_num|(logical|bitwise)_(and|or|xor|not)", each_output),
    (r"(threshold|sigmoid|tanh)_backward", each_output),
    (
        r"native_dropout(_backward)?|masked_fill|where|floor_divide|isin|bucketize|searchsorted",
        each_output,
    ),
    (
        r"(glu|gelu|silu|mish|elu|hard(swish|sigmoid|tanh)|leaky_relu|softplus)(_backward)?",
        each_output,
    ),
    (
        r"_prelu_kernel(_backward)?|log_sigmoid_(for|back)ward|rrelu_with_noise.*|polar|complex",
        each_output,
    ),
    (r"eq|ne|[lg][et]|__i?(and|or|xor|[lr]shift)__?|threshold|relu6?|celu|selu", each_output),
    (r"(hard|soft)shrink_backward|fake_quantize.*|linalg_cross|logit_backward", each_output),
    (r"histc|kthvalue|mode|logcumsumexp|renorm|_embedding_bag_per_sample.*", _each_input(1)),
    (r"affine_grid_generator", _each_output(4)),
    (r"_linalg_check_errors", free),
    (r"_foreach_.*|_fused_(adamw?|sgd|adagrad)", _each_in_list),
]


_COMPILED = [(re.compile(pattern), rule) for pattern, rule in _PATTERNS]  # not in each child


def rule_by_name(name: str) -> Rule | None:
    return next((rule for pattern, rule in _COMPILED if pattern.fullmatch(name)), None)
