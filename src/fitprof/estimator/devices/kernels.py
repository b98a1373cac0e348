"""The kernels that torch picks on CUDA, where it would pick others for meta tensors.

A rule takes the GPU and an operator's arguments. It returns the result, or NotImplemented where
torch's plain route is CUDA's too.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fitprof.estimator.devices.autocast import Autocast
from fitprof.estimator.devices.gpu import Gpu
from fitprof.private import dispatch_api

_aten = torch.ops.aten
_HALVES = (torch.float16, torch.bfloat16)
_ALIGNMENT = 8  # elements, of a fused attention kernel's rows
_LARGEST_FLASH_HEAD = 256


def _dropout(gpu: Gpu, x: Tensor, p: float, train: bool) -> Any:
    fused = train and 0 < p < 1 and x.numel()
    return _aten.native_dropout(x, p, train)[0] if fused else NotImplemented


def _softmax(kernel: str, gpu: Gpu, x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    widens = x.dtype == torch.float16 and dtype == torch.float32
    return getattr(_aten, kernel)(x, dim, True) if widens else NotImplemented


def _attention(
    gpu: Gpu,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    inputs, switches, major = (query, key, value), torch.backends.cuda, gpu.capability[0]
    if not all(t.dim() == 4 and t.stride(-1) == 1 and t.numel() for t in inputs):
        return NotImplemented
    if not query.shape[0] == key.shape[0] == value.shape[0]:
        return NotImplemented
    width, same_heads = query.shape[-1], query.shape[1] == key.shape[1] == value.shape[1]
    if (
        switches.flash_sdp_enabled()
        and major >= 8
        and query.dtype in _HALVES
        and attn_mask is None
        and width == value.shape[-1] <= _LARGEST_FLASH_HEAD
        and (same_heads or enable_gqa)
        and not (is_causal and query.shape[2] != key.shape[2])
    ):
        padded = [_aligned(t) for t in inputs]
        out = _aten._scaled_dot_product_flash_attention(*padded, dropout_p, is_causal)[0]
        return out[..., :width] if width % _ALIGNMENT else out
    types = (torch.float32, *_HALVES) if major >= 8 else (torch.float32, torch.float16)
    alignment = 16 // query.element_size()
    trains = torch.is_grad_enabled() and any(t.requires_grad for t in inputs)
    if (
        switches.mem_efficient_sdp_enabled()
        and query.dtype in types
        and same_heads
        and not (width % alignment or value.shape[-1] % alignment)
    ):
        bias = _additive(attn_mask, query.dtype)
        if bias is not None:
            if any(stride % _ALIGNMENT for stride in bias.stride()[:-1]) or bias.stride(-1) != 1:
                length = bias.shape[-1]
                bias = F.pad(bias, (0, _ALIGNMENT - length % _ALIGNMENT))[..., :length]
            bias = bias.expand(*query.shape[:3], key.shape[2])
        kernel = _aten._scaled_dot_product_efficient_attention
        return kernel(*inputs, bias, trains, dropout_p, is_causal)[0]
    if (
        switches.cudnn_sdp_enabled()
        and major >= 8
        and query.dtype in _HALVES
        and (same_heads or enable_gqa)
        and all(t.shape[-1] <= 128 and not t.shape[-1] % _ALIGNMENT for t in inputs)
        and (major >= 9 or not switches.math_sdp_enabled())  # before Hopper, it is the last choice
    ):
        bias, kernel = _additive(attn_mask, query.dtype), _aten._scaled_dot_product_cudnn_attention
        return kernel(*inputs, bias, trains, dropout_p, is_causal)[0]
    return NotImplemented


def _aligned(x: Tensor) -> Tensor:
    missing = -x.shape[-1] % _ALIGNMENT
    return F.pad(x, (0, missing)) if missing else x


def _additive(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.where(mask, 0.0, mask.new_full((), -torch.inf, dtype=dtype))


def _rms_norm(gpu: Gpu, *args: Any) -> Any:
    return dispatch_api.call_as_on_cuda(_aten._fused_rms_norm.default, *args)


def _lstm_cell(gpu: Gpu, x: Tensor, state: Any, w_ih: Tensor, w_hh: Tensor, *biases: Any) -> Any:
    return _aten._thnn_fused_lstm_cell(x @ w_ih.t(), state[0] @ w_hh.t(), state[1], *biases)[:2]


def _gru_cell(gpu: Gpu, x: Tensor, state: Tensor, w_ih: Tensor, w_hh: Tensor, *biases: Any) -> Any:
    return _aten._thnn_fused_gru_cell(x @ w_ih.t(), state @ w_hh.t(), state, *biases)[0]


def _recurrent(
    gpu: Gpu,
    x: Tensor,
    first_state: Tensor | list[Tensor],
    weights: list[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> Any:
    """An LSTM or a GRU from fused cells, as torch runs them without cuDNN."""
    ways, each = 1 + bidirectional, 4 if has_biases else 2
    if len(weights) != layers * ways * each:  # an LSTM with projections
        return NotImplemented
    is_lstm = isinstance(first_state, list)
    parts = first_state if isinstance(first_state, list) else [first_state]
    if torch.is_autocast_enabled("cuda") and x.dtype != torch.float64:
        # cuDNN casts its weights once. The cells would keep a copy of them for each step.
        lower = torch.get_autocast_dtype("cuda")
        x, parts = x.to(lower), [part.to(lower) for part in parts]
        weights = [weight.to(lower) for weight in weights]
    x, last_states = x.transpose(0, 1) if batch_first else x, []
    for layer in range(layers):
        steps, outputs = x.unbind(), []
        for way in range(ways):
            index = layer * ways + way
            own, state = weights[index * each : (index + 1) * each], [p[index] for p in parts]
            hidden = []
            for step in steps[:: -1 if way else 1]:
                if is_lstm:
                    state = _lstm_cell(gpu, step, state, *own)
                else:
                    state = [_gru_cell(gpu, step, state[0], *own)]
                hidden.append(state[0])
            outputs.append(torch.stack(hidden))
            last_states.append(state)
        x = torch.cat(outputs, -1) if bidirectional else outputs[0]
        x = F.dropout(x, dropout, train) if layer + 1 < layers else x
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*last_states))


_RULES: dict[str, Callable[..., Any]] = {
    "dropout": _dropout,
    "softmax.int": partial(_softmax, "_softmax"),
    "log_softmax.int": partial(_softmax, "_log_softmax"),
    "scaled_dot_product_attention": _attention,
    "_fused_rms_norm": _rms_norm,
    "lstm_cell": _lstm_cell,
    "gru_cell": _gru_cell,
    "lstm.input": _recurrent,
    "gru.input": _recurrent,
}


@contextmanager
def as_on_cuda(gpu: Gpu, autocast: Autocast) -> Iterator[None]:
    """In this thread, torch treats the GPU's fake tensors as it treats CUDA tensors."""
    autocast_operators = dispatch_api.cuda_autocast_operators()

    def choose(
        name: str, operator: Any, proceed: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        casts = name in autocast_operators and torch.is_autocast_enabled("cuda")
        try:
            if casts:
                torch.set_autocast_enabled("cuda", False)  # for the operators that it is made of
                args, kwargs = autocast.arguments(operator, args, kwargs)
            applies = name in _RULES and args[0].is_cuda
            result = _RULES[name](gpu, *args, **kwargs) if applies else NotImplemented
            return proceed(*args, **kwargs) if result is NotImplemented else result
        finally:
            if casts:
                torch.set_autocast_enabled("cuda", True)

    with dispatch_api.intercepting(frozenset((*autocast_operators, *_RULES)), choose):
        yield


def _gru_cell_results(input_gates: Tensor, _: Tensor, state: Tensor, *__: Any) -> Any:
    return torch.empty_like(state), state.new_empty(len(state), 5 * state.shape[1])


def _gru_cell_gradients(grad: Tensor, workspace: Tensor, has_bias: bool) -> Any:
    gates = [grad.new_empty(len(grad), 3 * grad.shape[1]) for _ in range(2)]
    biases = [gate.sum(0) if has_bias else None for gate in gates]
    return *gates, grad.new_empty(grad.shape), *biases


def _grouped_matmul(
    a: Tensor, b: Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Tensor:
    """As a mixture of experts multiplies. Rows start at multiples of 16 bytes."""
    ranks = a.dim(), b.dim()
    if not {*ranks} <= {2, 3} or a.shape[-1] != b.shape[-2] or a.dtype != b.dtype:
        raise RuntimeError(f"no grouped matmul of {a.dtype} {a.shape} and {b.dtype} {b.shape}")
    groups = [] if ranks[0] != ranks[1] else [len(offs) if ranks[0] == 2 else len(a)]
    dtype, columns = out_dtype or a.dtype, b.shape[-1]
    padded = columns + -columns % (16 // dtype.itemsize)
    return a.new_empty(*groups, a.shape[-2], padded, dtype=dtype)[..., :columns]


def _ctc_results(scores: Tensor, targets: Tensor, frames: Any, symbols: Any, *_: Any) -> Any:
    """The losses, and a table of paths. Lengths that are tensors are taken to be alike."""
    longest, batch = scores.shape[:2]
    most = targets.numel() // batch if isinstance(symbols, Tensor) else max(symbols)
    return scores.new_empty(batch), scores.new_empty(batch, longest, 2 * most + 1)


# Kernels for which torch has no meta kernel, or one that refuses float32.
RESULTS: dict[str, Callable[..., Any]] = {
    "aten._ctc_loss": _ctc_results,
    "aten._ctc_loss_backward": lambda grad, scores, *_: torch.empty_like(scores),
    "aten._grouped_mm": _grouped_matmul,
    "aten._thnn_fused_gru_cell": _gru_cell_results,
    "aten._thnn_fused_gru_cell_backward": _gru_cell_gradients,
}
