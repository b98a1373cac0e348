"""Memory that CPU kernels take besides their results, as read from the allocator's events."""

from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import Tensor

_PAGE = 4096
_SMALL_INPUT = 20480  # elements of a batch of one, up to which torch prefers its own kernels
_LARGE_BATCH = 16
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def tensor_bytes(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.numel() * tensor.element_size()


def _matmul_copies(*args: Any, **__: Any) -> int:
    """BLAS takes a matrix only if its rows or its columns are contiguous."""
    matrices = [arg for arg in args if isinstance(arg, Tensor)][-2:]
    return sum(tensor_bytes(m) for m in matrices if 1 not in m.stride() or 0 in m.stride())


def channels_last(*operands: Tensor) -> torch.memory_format | None:
    """The layout of a convolution's results, if its input or its weight has channels last."""
    for tensor in operands:
        layout = _CHANNELS_LAST.get(tensor.dim())
        if layout and not tensor.is_contiguous() and tensor.is_contiguous(memory_format=layout):
            return layout
    return None


def dense_copies(first: Tensor, second: Tensor, *_: Any, **__: Any) -> int:
    """A convolution takes a tensor in either layout, but with no gaps or repeats."""
    tensors = (tensor for tensor in (first, second) if tensor.dim() > 2)
    return sum(tensor_bytes(t) for t in tensors if not t.is_contiguous() and t.stride(1) != 1)


def _convolution(x: Tensor, weight: Tensor, bias: Any, *settings: Any, out: Tensor) -> int:
    return dense_copies(x, weight) + _convolution_bound(x, weight, out, settings, backward=False)


def _convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, *rest: Any, out: Any) -> int:
    _bias_sizes, *settings, _wanted = rest
    return dense_copies(grad, x) + _convolution_bound(x, weight, grad, settings, backward=True)


def _convolution_bound(x: Tensor, weight: Tensor, y: Tensor, settings: Any, backward: bool) -> int:
    """A bound on the copies that a kernel makes. It leaves out padding and per-thread buffers."""
    stride, _padding, dilation, transposed, _output_padding, groups = settings
    x_bytes, weight_bytes, y_bytes = map(tensor_bytes, (x, weight, y))
    strided = max(stride) > 1
    if not _runs_on_onednn(x, weight, groups):
        # torch's own kernels unfold the input (im2col), one group at a time.
        positions = prod((x if transposed else y).shape[2:])
        samples = 1 if max(dilation) > 1 or (_runs_on_nnpack(x) and not transposed) else len(x)
        columns = samples * positions * prod(weight.shape[1:]) * x.element_size()
        unfolds = strided or transposed or prod(weight.shape[2:]) > 1
        joined = x_bytes if backward else y_bytes
        return (columns if unfolds else 0) + (joined if groups > 1 else 0)
    if channels_last(x, weight):
        return 2 * weight_bytes
    # oneDNN copies each operand into a layout of its own, and the result out of one.
    if backward:
        return max(x_bytes + y_bytes, weight_bytes, 2 * x_bytes * strided)
    return max(x_bytes + weight_bytes, y_bytes * (2 if transposed and strided else 1))


def _runs_on_onednn(x: Tensor, weight: Tensor, groups: int) -> bool:
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    if x.dtype != torch.float32:
        return x.dtype == torch.bfloat16 and torch.backends.cpu.get_cpu_capability() == "AVX512"
    small = x.shape[0] == groups == 1 and prod(x.shape[:4]) <= _SMALL_INPUT
    return not small or min(weight.shape[-2:]) > 3


def _runs_on_nnpack(x: Tensor) -> bool:
    suits = x.dtype == torch.float32 and x.dim() < 5 and len(x) >= _LARGE_BATCH
    return suits and bool(torch.backends.nnpack.is_available())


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


def _contiguous_copies(*args: Any, **__: Any) -> int:
    return sum(tensor_bytes(a) for a in args if isinstance(a, Tensor) and not a.is_contiguous())


def _dense_gradient(grad: Tensor, *_: Any, **__: Any) -> int:
    return tensor_bytes(grad) if 0 in grad.stride() else 0


# CUDA's kernels make these copies too.
OPERAND_COPIES: dict[str, Callable[..., int]] = {
    "aten.native_layer_norm": _contiguous_copies,
    "aten.native_layer_norm_backward": _contiguous_copies,
    "aten._softmax_backward_data": _contiguous_copies,
    "aten._log_softmax_backward_data": _contiguous_copies,
    "aten.mm": _matmul_copies,
    "aten.addmm": _matmul_copies,
}
CPU_SCRATCH: dict[str, Callable[..., int]] = {
    "aten.gelu_backward": _dense_gradient,
    **OPERAND_COPIES,
    "aten.convolution": _convolution,
    "aten.convolution_backward": _convolution_backward,
    "aten.mkldnn_rnn_layer": _lstm,
    "aten.mkldnn_rnn_layer_backward": _lstm_backward,
}
