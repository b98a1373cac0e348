"""Cost rules with exact MACs: matmuls, convolutions, and fused transformer and recurrent layers."""

from math import prod
from typing import Any

from fitprof.costs.operand import Operand, Rule, Work, is_operand

SOFTMAX_FLOPS = 5
_LSTM_CELL_FLOPS = 17  # for one hidden unit: 8 additions into gates, 5 activations, 4 to combine
_GRU_CELL_FLOPS = 14
_REAL_DTYPES = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}
MATRIX, CONVOLUTION, RECURRENT = "matrix", "convolution", "recurrent"


def kind(operator: str, dtype: str) -> str:
    """What decides a device's peak for this work, such as "convolution float32"."""
    family = (
        CONVOLUTION if "convolution" in operator else RECURRENT if "_rnn" in operator else MATRIX
    )
    return f"{family} {_REAL_DTYPES.get(dtype, dtype)}"


def _matmul(a: Operand, b: Operand, *_: Any, out: Any, **__: Any) -> Work:
    return a.numel() * (b.shape[-1] if b.dim() > 1 else 1), 0


def _added_matmul(added: Operand, a: Operand, b: Operand, *_: Any, out: Operand, **__: Any) -> Work:
    return _matmul(a, b, out=out)[0], out.numel()


def _activated_matmul(*args: Any, out: Operand, **__: Any) -> Work:
    return _added_matmul(*args, out=out)[0], 2 * out.numel()


def _outer_product(*_: Any, out: Operand, **__: Any) -> Work:
    return out.numel(), out.numel()


def _packed_matmul(a: Operand, *_: Any, out: Operand, **__: Any) -> Work:
    return a.numel() * out.shape[-1], 0


def _grouped_matmul(a: Operand, b: Operand, *_: Any, out: Operand, **__: Any) -> Work:
    # A row or column of a flat operand belongs to one group only.
    left = prod(a.shape[-2:]) if b.dim() == 2 else a.numel()
    return left * b.shape[-1], 0


def _trilinear(a: Operand, b: Operand, c: Operand, *dims: Any, out: Operand, **_: Any) -> Work:
    """Two contractions: of the first two operands, and of their result with the third."""
    absent_in_a, absent_in_b, absent_in_c, summed, *_unrolled = dims
    rank = a.dim() + len(absent_in_a)
    first, second, third = (
        dict(zip((d for d in range(rank) if d not in absent), operand.shape))
        for operand, absent in ((a, absent_in_a), (b, absent_in_b), (c, absent_in_c))
    )
    pair = first | second
    kept = {d: size for d, size in pair.items() if d in third or d not in summed}
    return prod(pair.values()) + prod((kept | third).values()), 0


def _convolution(x: Operand, weight: Operand, bias: Any, *settings: Any, out: Operand) -> Work:
    _stride, _padding, _dilation, transposed, *_ = settings
    positions = x if transposed else out  # a transposed one applies its kernel at each input
    return positions.numel() * prod(weight.shape[1:]), 0 if bias is None else out.numel()


def _convolution_backward(grad: Operand, x: Operand, weight: Operand, *rest: Any, out: Any) -> Work:
    *_, transposed, _output_padding, _groups, (for_input, for_weight, for_bias) = rest
    macs = (x if transposed else grad).numel() * prod(weight.shape[1:])
    return macs * (for_input + for_weight), grad.numel() * for_bias


def _time_first_convolution(x: Operand, weight: Operand, *_: Any, out: Operand) -> Work:
    return out.numel() * prod(weight.shape[:2]), out.numel()


def _multi_head(
    query: Operand, key: Operand, _: Operand, width: int, heads: int, *__: Any, **___: Any
) -> Work:
    pairs = prod(query.shape[:-1]) * key.shape[-2]
    projected = 2 * (query.numel() + key.numel())
    return (projected + 2 * pairs) * width, projected + pairs * heads * (1 + SOFTMAX_FLOPS)


def _encoder_layer(x: Operand, width: int, heads: int, *weights: Any, **_: Any) -> Work:
    _qkv, _projection, feed_forward, *_others = (w for w in weights if _is_matrix(w))
    macs, flops = _multi_head(x, x, x, width, heads)
    hidden = x.numel() // width * feed_forward.shape[0]
    return macs + 2 * hidden * width, flops + 2 * hidden + 13 * x.numel()


def _is_matrix(value: Any) -> bool:
    return is_operand(value) and value.dim() == 2


def _recurrent_network(passes: int) -> Rule:
    """cuDNN's and MIOpen's: all layers at once, with their weights in a list."""

    def rule(x: Operand, weights: list[Operand], *_: Any, **__: Any) -> Work:
        matrices = [weight.numel() for weight in weights if _is_matrix(weight)]
        if not matrices:
            raise ValueError("a trace leaves out the shapes in a long list")
        return passes * prod(x.shape[:-1]) * sum(matrices), 0

    return rule


def _recurrent_layer(
    x: Operand, from_input: Operand, from_state: Operand, *_: Any, out: Any
) -> Work:
    cells = prod(x.shape[:-1])
    macs = cells * (from_input.numel() + from_state.numel())
    return macs, cells * from_state.shape[1] * _LSTM_CELL_FLOPS


def _recurrent_layer_backward(*args: Any, out: Any) -> Work:
    x, from_input, from_state, _input_bias, _state_bias, first_state, *_ = args
    cells = prod(x.shape[:-1])
    into_state = cells if first_state.requires_grad else cells - x.shape[1]
    macs = cells * from_input.numel() * (x.requires_grad + from_input.requires_grad)
    macs += from_state.numel() * (cells * from_state.requires_grad + into_state)
    return macs, 2 * cells * from_state.shape[1] * _LSTM_CELL_FLOPS


def _cell(flops: int, gates: int) -> Rule:
    return lambda first, *_, **__: (0, first.numel() // gates * flops)


def _lstm_cell_backward(grad_hidden: Any, grad_cell: Any, cell: Operand, *_: Any, out: Any) -> Work:
    return 0, 2 * _LSTM_CELL_FLOPS * cell.numel()


def _distances(a: Operand, b: Operand, *_: Any, out: Operand) -> Work:
    return 0, 3 * out.numel() * a.shape[-1]


def _distances_by_matmul(a: Operand, b: Operand, out: Operand) -> Work:
    return out.numel() * (a.shape[-1] + 2), 2 * (a.numel() + b.numel() + out.numel())


_FAMILIES: list[tuple[str, Rule]] = [
    ("mm bmm mv dot vdot _int_mm _scaled_mm", _matmul),
    ("addmm baddbmm addbmm addmv", _added_matmul),
    ("_weight_int8pack_mm _weight_int4pack_mm", _packed_matmul),
    ("_grouped_mm _scaled_grouped_mm", _grouped_matmul),
    ("convolution _convolution convolution_overrideable", _convolution),
    ("_cudnn_rnn miopen_rnn", _recurrent_network(passes=1)),
    ("_cudnn_rnn_backward miopen_rnn_backward", _recurrent_network(passes=2)),
]
RULES: dict[str, Rule] = {
    "_addmm_activation": _activated_matmul,
    "addr": _outer_product,
    "_trilinear": _trilinear,
    "convolution_backward": _convolution_backward,
    "conv_tbc": _time_first_convolution,
    "_native_multi_head_attention": _multi_head,
    "_transformer_encoder_layer_fwd": _encoder_layer,
    "mkldnn_rnn_layer": _recurrent_layer,
    "mkldnn_rnn_layer_backward": _recurrent_layer_backward,
    "_thnn_fused_lstm_cell": _cell(_LSTM_CELL_FLOPS, gates=4),
    "_thnn_fused_gru_cell": _cell(_GRU_CELL_FLOPS, gates=3),
    "_thnn_fused_lstm_cell_backward_impl": _lstm_cell_backward,
    "_thnn_fused_gru_cell_backward": _cell(2 * _GRU_CELL_FLOPS, gates=1),
    "_cdist_forward": _distances,
    "_cdist_backward": lambda grad, a, *_, **__: (0, 3 * grad.numel() * a.shape[-1]),
    "_euclidean_dist": _distances_by_matmul,
}
RULES.update({name: rule for names, rule in _FAMILIES for name in names.split()})
