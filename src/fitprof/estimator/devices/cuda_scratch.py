"""Memory that CUDA kernels take besides their results, as read from the allocator's events."""

from collections.abc import Callable
from functools import partial
from math import ceil
from typing import Any

from torch import Tensor

from fitprof.estimator.devices.allocator import round_up
from fitprof.estimator.devices.cpu_scratch import OPERAND_COPIES, dense_copies, tensor_bytes
from fitprof.estimator.devices.gpu import Gpu

USES_CUBLAS = frozenset(
    f"aten.{name}" for name in ("mm", "bmm", "addmm", "baddbmm", "addbmm", "mv", "addmv", "dot")
)


def _heads_innermost(x: Tensor) -> bool:
    """Whether (batch, heads, length, width) lies in memory as (batch, length, heads, width)."""
    return x.stride()[1:] == (x.shape[3], x.shape[1] * x.shape[3], 1)


def _flash_backward(grad: Tensor, query: Tensor, key: Tensor, *_: Any, **__: Any) -> int:
    """The queries' gradient in float32, and the keys' and values' for each query head."""
    batch, heads, length, width = query.shape
    rows = batch * heads * round_up(length, 128)
    ungrouped = 2 * tensor_bytes(key) * heads // key.shape[1] if heads != key.shape[1] else 0
    copied = 0 if _heads_innermost(grad) else tensor_bytes(grad)
    return 4 * rows * (round_up(width, 32) + 1) + ungrouped + copied


def _efficient_backward(grad: Tensor, query: Tensor, *_: Any, **__: Any) -> int:
    batch, heads, length, width = query.shape
    workspace = 4 * batch * heads * round_up(length, 64) * round_up(width, 64)
    copied = 0 if _heads_innermost(grad) else tensor_bytes(grad)
    return workspace + copied


def _column_sum(gpu: Gpu, x: Tensor, *_: Any, out: Tensor, **__: Any) -> int:
    """A long sum over outer dimensions, such as a bias's gradient, stages its partial sums."""
    outputs = out.numel()
    if outputs < 2 or not x.is_contiguous() or x.shape[-1] == 1 or out.shape[-1] != x.shape[-1]:
        return 0
    lanes = next(size for size in (4, 2, 1) if not outputs % size)
    threads = 512 // lanes
    width = min(1 << (outputs // lanes).bit_length() - 1, 32)
    each_thread = ceil(x.numel() // outputs / (threads // width))
    blocks, most_blocks = ceil(outputs / lanes / width), gpu.multiprocessors * 2048 // threads
    if each_thread < 256 or blocks > most_blocks:
        return 0
    parts = max(min(ceil(most_blocks / blocks), ceil(each_thread / 16)), ceil(each_thread / 256))
    return 4 * outputs * parts * width * lanes if parts > 1 else 0


def rule_for(name: str, gpu: Gpu) -> Callable[..., int] | None:
    return partial(_column_sum, gpu) if name == "aten.sum" else _RULES.get(name)


_RULES: dict[str, Callable[..., int]] = {
    **OPERAND_COPIES,
    "aten.convolution": dense_copies,
    "aten.convolution_backward": dense_copies,
    "aten._scaled_dot_product_flash_attention_backward": _flash_backward,
    "aten._scaled_dot_product_efficient_attention_backward": _efficient_backward,
}
