"""Cost rules for FFTs, CTC, grid sampling, and the operators of torchvision and bitsandbytes."""

from math import log2, prod
from typing import Any

from fitprof.costs.elementwise import free
from fitprof.costs.operand import Operand, Rule, Work, is_operand

_BILINEAR_FLOPS = 7  # four multiplications and their sum
_CTC_CELL_FLOPS = 10  # a log-sum-exp of three paths, and the symbol's own probability
_OVERLAP_FLOPS = 13  # the IoU of two boxes, in non-maximum suppression
_ADAPTIVE_SAMPLES = 2  # along each side of a bin, where that depends on the box


def _transform(shape: tuple[int, ...], dims: list[int], flops: float) -> Work:
    """The usual 5 n log2(n) for n complex points, and half of that for real ones."""
    return 0, round(flops * prod(shape) * log2(prod(shape[dim] for dim in dims) or 1))


def _to_real(x: Operand, dims: list[int], normalization: int, last: int, **_: Any) -> Work:
    shape = list(x.shape)
    shape[dims[-1]] = last
    return _transform(tuple(shape), dims, 2.5)


def _ctc(scores: Operand, targets: Operand, frames: Any, symbols: Any, *_: Any, **__: Any) -> Work:
    """Lengths that are tensors have no values here, so the padded ones count."""
    longest, batch = scores.shape[:2]
    if is_operand(frames) or not frames or not symbols:
        cells = longest * (2 * targets.numel() + batch)
    else:
        cells = sum(length * (2 * count + 1) for length, count in zip(frames, symbols))
    return 0, _CTC_CELL_FLOPS * cells


def _ctc_backward(grad: Operand, scores: Operand, *rest: Any, **_: Any) -> Work:
    return 0, 2 * _ctc(scores, *rest)[1] + 3 * scores.numel()


def _sampled(x: Operand, grid: Operand, mode: int, *_: Any, **__: Any) -> Work:
    """A grid's modes are linear, nearest and cubic. Each tap multiplies and adds."""
    taps = (2, 1, 4)[mode or 0] ** grid.shape[-1]
    return 0, (2 * taps - 1) * x.shape[1] * prod(grid.shape[:-1]) * (taps > 1)


def _sampled_backward(grad: Operand, *rest: Any, **_: Any) -> Work:
    return 0, max(2 * _sampled(*rest)[1], grad.numel())


def _aligned(elements: int, sampling_ratio: int) -> Work:
    along = sampling_ratio if sampling_ratio > 0 else _ADAPTIVE_SAMPLES
    return 0, elements * along**2 * (_BILINEAR_FLOPS + 1)


def _roi_align(x: Operand, boxes: Operand, *settings: Any, out: Any) -> Work:
    _scale, height, width, sampling_ratio, _aligned_corners = settings
    return _aligned(boxes.shape[0] * x.shape[1] * height * width, sampling_ratio)


def _roi_align_backward(grad: Operand, *settings: Any, out: Any) -> Work:
    *_, sampling_ratio, _aligned_corners = settings
    return _aligned(grad.numel(), sampling_ratio)


def _ps_roi_align(x: Operand, boxes: Operand, *settings: Any, out: Any) -> Work:
    _scale, _height, _width, sampling_ratio = settings
    return _aligned(boxes.shape[0] * x.shape[1], sampling_ratio)


def _ps_roi_align_backward(grad: Operand, *settings: Any, out: Any) -> Work:
    *_, sampling_ratio, _batch, _channels, _height, _width = settings
    return _aligned(grad.numel(), sampling_ratio)


def _deformed(x: Operand, weight: Operand, offset: Operand, *_: Any, **__: Any) -> Work:
    """A convolution whose every tap is read between four pixels."""
    positions = offset.shape[0] * prod(offset.shape[2:])
    taps = positions * x.shape[1] * prod(weight.shape[2:])
    return positions * weight.numel(), taps * _BILINEAR_FLOPS + positions * weight.shape[0]


def _deformed_backward(grad: Operand, *rest: Any, **_: Any) -> Work:
    """Its kernel gives all gradients, needed or not."""
    macs, flops = _deformed(*rest)
    return 2 * macs, 2 * flops


def _matmul_4bit(x: Operand, packed: Operand, shape: list[int], *_: Any, **__: Any) -> Work:
    return x.numel() * shape[0], 0


def _matmul_8bit(x: Operand, weight: Operand, *_: Any, **__: Any) -> Work:
    return x.numel() * weight.shape[0], 0


_CONVERSIONS = ("quantize_4bit", "quantize_blockwise", "dequantize_4bit", "dequantize_blockwise")
_CONVERSIONS_8BIT = ("vectorwise_quant", "vectorwise_dequant", "double_quant", "mm_dequant")
RULES: dict[str, Rule] = {
    **{f"bitsandbytes.{name}": free for name in _CONVERSIONS},
    **{f"bitsandbytes.int8_{name}": free for name in _CONVERSIONS_8BIT},
    "bitsandbytes.gemm_4bit": _matmul_4bit,
    "bitsandbytes.gemv_4bit": _matmul_4bit,
    "bitsandbytes.int8_linear_matmul": _matmul_8bit,
    "bitsandbytes.int8_scaled_mm": _matmul_8bit,
    "bitsandbytes.int8_mixed_scaled_mm": lambda x, _, weight, *__, **___: _matmul_8bit(x, weight),
    "aten._fft_c2c": lambda x, dims, *_, **__: _transform(x.shape, dims, 5),
    "aten._fft_r2c": lambda x, dims, *_, **__: _transform(x.shape, dims, 2.5),
    "aten._fft_c2r": _to_real,
    "aten._ctc_loss": _ctc,
    "aten._cudnn_ctc_loss": lambda scores, *rest, **_: (0, 3 * _ctc(scores, *rest)[1]),
    "aten._ctc_loss_backward": _ctc_backward,
    "aten.grid_sampler_2d": _sampled,
    "aten.grid_sampler_3d": _sampled,
    "aten.grid_sampler_2d_backward": _sampled_backward,
    "aten.grid_sampler_3d_backward": _sampled_backward,
    "aten.cudnn_grid_sampler": lambda x, grid, **_: _sampled(x, grid, 0),
    "aten.cudnn_grid_sampler_backward": lambda x, grid, *_, **__: (0, 2 * _sampled(x, grid, 0)[1]),
    "aten.cudnn_affine_grid_generator": lambda _, n, c, h, w, **__: (6 * n * h * w, 0),
    "aten.cudnn_affine_grid_generator_backward": lambda _, n, c, h, w, **__: (6 * n * h * w, 0),
    "torchvision.roi_align": _roi_align,
    "torchvision._roi_align_backward": _roi_align_backward,
    "torchvision.ps_roi_align": _ps_roi_align,
    "torchvision._ps_roi_align_backward": _ps_roi_align_backward,
    "torchvision.roi_pool": lambda x, boxes, _, height, width, **__: (
        0,
        boxes.shape[0] * x.shape[1] * height * width * _ADAPTIVE_SAMPLES**2,
    ),
    "torchvision._roi_pool_backward": lambda grad, *_, **__: (0, grad.numel()),
    "torchvision.ps_roi_pool": lambda x, boxes, *_, **__: (
        0,
        boxes.shape[0] * x.shape[1] * _ADAPTIVE_SAMPLES**2,
    ),
    "torchvision._ps_roi_pool_backward": lambda grad, *_, **__: (0, grad.numel()),
    "torchvision.nms": lambda boxes, *_, **__: (0, _OVERLAP_FLOPS * boxes.shape[0] ** 2 // 2),
    "torchvision.deform_conv2d": _deformed,
    "torchvision._deform_conv2d_backward": _deformed_backward,
}
