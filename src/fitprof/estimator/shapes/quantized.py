"""Linear layers with 4-bit or 8-bit weights, as bitsandbytes keeps and runs them.

Its own kernels take addresses and read values. What stands in for them here has the same memory
and the same matmuls: each pass dequantizes the weight, multiplies, and lets the copy go.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

_STANDS_FOR = "fitprof_parameters"  # the attribute of a packed weight that counts its parameters
_BLOCK, _NESTED_BLOCK, _SCALE_BYTES = 64, 256, 4


class Packing(NamedTuple):
    """How a layer's weight is quantized."""

    bits: int
    nested: bool = True  # the scales of 4-bit blocks are quantized in turn
    compute_dtype: torch.dtype | None = None


PACKINGS = {"4bit": Packing(4), "8bit": Packing(8)}


def packing_of(layer: nn.Module) -> Packing | None:
    """Of one of bitsandbytes' layers, whether or not it has packed its weight yet."""
    if not isinstance(layer, nn.Linear):
        return None
    weight = vars(dict(layer.named_parameters(recurse=False)).get("weight", layer))
    if "compress_statistics" in weight and "quant_state" in weight:
        return Packing(4, weight["compress_statistics"], getattr(layer, "compute_dtype", None))
    return Packing(8) if "SCB" in weight and not weight.get("has_fp16_weights") else None


def features(layer: Any) -> tuple[int, int] | None:
    """A linear layer's outputs and inputs. GPT-2's Conv1D in transformers is one too."""
    if isinstance(layer, nn.Linear):
        return layer.out_features, layer.in_features
    return (layer.nf, layer.weight.shape[0]) if "nf" in vars(layer) else None


def packed_weight(shape: tuple[int, int], packing: Packing) -> nn.Parameter:
    """On the meta device. Each row also has the bytes of its scales."""
    rows, columns = shape
    scale = 1 + _SCALE_BYTES / _NESTED_BLOCK if packing.nested else _SCALE_BYTES
    row_bytes = columns + _SCALE_BYTES if packing.bits == 8 else columns * (0.5 + scale / _BLOCK)
    data = torch.empty(rows, max(1, round(row_bytes)), dtype=torch.uint8, device="meta")
    weight = nn.Parameter(data, requires_grad=False)
    setattr(weight, _STANDS_FOR, rows * columns)
    return weight


def parameters_in(weight: Tensor) -> int:
    return int(vars(weight).get(_STANDS_FOR) or weight.numel())


def forward(layer: Any, shape: tuple[int, int], packing: Packing, x: Tensor) -> Tensor:
    device = x.device.type
    lower = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
    inner = x.to(packing.compute_dtype or lower)
    bias = None if layer.bias is None else layer.bias.to(inner.dtype)
    out: Tensor = _Linear.apply(inner, layer.weight, bias, shape)
    return out.to(x.dtype) if packing.bits == 4 else out


def _dequantized(packed: Tensor, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
    return packed[:, :1].expand(shape).to(dtype, memory_format=torch.contiguous_format)


class _Linear(torch.autograd.Function):
    """It saves nothing for the backward pass but the packed weight."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: Tensor, bias: Any, shape: tuple[int, int]) -> Tensor:
        ctx.packed, ctx.shape = packed, shape
        # Detached, since a Function's result may be changed in place only if it is no view.
        return functional.linear(x, _dequantized(packed, shape, x.dtype), bias).detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        (gradient,), (for_input, _, for_bias, _) = gradients, ctx.needs_input_grad
        bias = gradient.reshape(-1, ctx.shape[0]).sum(0) if for_bias else None
        x = gradient @ _dequantized(ctx.packed, ctx.shape, gradient.dtype) if for_input else None
        return x, None, bias, None
