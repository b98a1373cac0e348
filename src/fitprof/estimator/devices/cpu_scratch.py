"""Memory that CPU kernels take besides their results, as read from the allocator's events."""

from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import Tensor

_PAGE = 4096


def tensor_bytes(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.numel() * tensor.element_size()


def _reorders(x: Tensor, weight: Tensor) -> bool:
    """oneDNN copies its operands into a blocked layout, unless they are channels-last."""
    channels_last = x.dim() == 4 and x.stride(1) == 1 and x.shape[1] > 1
    usable = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return bool(usable) and x.dtype != torch.float64 and not channels_last


def _convolution(x: Tensor, weight: Tensor, *_: Any, out: Tensor, **__: Any) -> int:
    if not _reorders(x, weight):
        return tensor_bytes(weight)
    return max(tensor_bytes(x) + tensor_bytes(weight), tensor_bytes(out))


def _convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, *_: Any, out: Any) -> int:
    dense_grad = _dense_gradient(grad)
    if not _reorders(x, weight):
        return dense_grad + tensor_bytes(weight)
    blocked_input = (
        tensor_bytes(x) if x.shape[1] > 3 else 0
    )  # a first layer reads its images as they are
    return dense_grad + max(tensor_bytes(grad) + blocked_input, tensor_bytes(weight))


def product_copies(*args: Any, **__: Any) -> int:
    """BLAS takes a matrix only if its rows or its columns are contiguous."""
    matrices = [arg for arg in args if isinstance(arg, Tensor)][-2:]
    return sum(tensor_bytes(m) for m in matrices if 1 not in m.stride() or 0 in m.stride())


def _padded(width: int) -> int:
    """oneDNN's row length: whole cache lines, and never a multiple of 256."""
    rounded = -(-width // 16) * 16
    return rounded + 16 if rounded % 256 == 0 else rounded


def lstm_workspace(x: Tensor, hidden: int) -> int:
    """What oneDNN's LSTM keeps for backward: gates, outputs, states and their gradients."""
    steps, batch, features = x.shape
    cells, states = steps * batch, 2 * (steps + 1) * batch
    regions = [cells * _padded(4 * hidden), cells * _padded(hidden)]
    regions += 3 * [states * _padded(max(features, hidden))] + 2 * [states * hidden]
    return sum(-(-floats * x.element_size() // _PAGE) * _PAGE for floats in regions)


def _lstm(x: Tensor, from_input: Tensor, from_state: Tensor, *_: Any, out: Any) -> int:
    gates = prod(x.shape[:-1]) * _padded(from_state.shape[0]) * x.element_size()
    return gates + tensor_bytes(from_input) + tensor_bytes(from_state)


def _lstm_backward(*args: Any, out: Any) -> int:
    weights, grad = tensor_bytes(args[1]) + tensor_bytes(args[2]), args[10]
    dense_grad = 0 if grad is None or grad.is_contiguous() else tensor_bytes(grad)
    return _lstm(*args, out=out) + weights + dense_grad


def contiguous_copies(*args: Any, **__: Any) -> int:
    return sum(tensor_bytes(a) for a in args if isinstance(a, Tensor) and not a.is_contiguous())


def _dense_gradient(grad: Tensor, *_: Any, **__: Any) -> int:
    return tensor_bytes(grad) if 0 in grad.stride() else 0


# CUDA's kernels make these copies too.
OPERAND_COPIES: dict[str, Callable[..., int]] = {
    "aten.native_layer_norm": contiguous_copies,
    "aten.native_layer_norm_backward": contiguous_copies,
    "aten._softmax_backward_data": contiguous_copies,
    "aten._log_softmax_backward_data": contiguous_copies,
    "aten.mm": product_copies,
    "aten.addmm": product_copies,
}
CPU_SCRATCH: dict[str, Callable[..., int]] = {
    "aten.gelu_backward": _dense_gradient,
    **OPERAND_COPIES,
    "aten.convolution": _convolution,
    "aten.convolution_backward": _convolution_backward,
    "aten.mkldnn_rnn_layer": _lstm,
    "aten.mkldnn_rnn_layer_backward": _lstm_backward,
}
