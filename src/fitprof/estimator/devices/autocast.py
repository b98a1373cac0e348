"""CUDA's autocast, for fake tensors: each operator's precision, and the cache of cast weights."""

from typing import Any

import torch
from torch import Tensor

from fitprof.private import dispatch_api, torch_api

# Every other operator that torch autocasts on CUDA runs in float32.
_IN_LOWER_PRECISION = frozenset(
    """_convolution convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d
    conv_transpose3d cudnn_convolution cudnn_convolution_transpose prelu linear matmul einsum mm mv
    bmm addmm addmv addr addbmm baddbmm chain_matmul linalg_multi_dot linalg_vecdot lstm_cell
    gru_cell rnn_tanh_cell rnn_relu_cell _thnn_fused_lstm_cell _thnn_fused_gru_cell
    scaled_dot_product_attention _scaled_dot_product_flash_attention""".split()  # noqa: SIM905
)
_ACCUMULATED_IN_FLOAT32 = frozenset(
    "sum prod cumsum cumprod softmax log_softmax linalg_vector_norm linalg_matrix_norm".split()  # noqa: SIM905
)
_IN_WIDEST_PRECISION = frozenset(
    """addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot
    scatter_add""".split()  # noqa: SIM905
)


def _eligible(value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and value.is_cuda
        and value.is_floating_point()
        and value.dtype != torch.float64
    )


class Autocast:
    """Casts operators' arguments as CUDA's autocast would."""

    def __init__(self) -> None:
        self._weights: dict[int, tuple[Tensor, Tensor]] = {}

    def expire_cache(self) -> None:
        """Drops the cached weights once the outermost autocast region has ended."""
        if self._weights:
            torch.autocast_increment_nesting()
            if not torch.autocast_decrement_nesting():
                self._weights = {}

    def arguments(self, operator: dispatch_api.Operator, args: Any, kwargs: Any) -> tuple[Any, Any]:
        name, lower = operator.overloadpacket.__name__, torch.get_autocast_dtype("cuda")
        if name in _ACCUMULATED_IN_FLOAT32:
            position = dispatch_api.signature(operator).names.index("dtype")
            given = args[position] if position < len(args) else kwargs.get("dtype")
            if given is None and _eligible(args[0]):
                return args[:position], {**kwargs, "dtype": torch.float32}
            return args, kwargs
        dtype = lower if name in _IN_LOWER_PRECISION else torch.float32
        if name in _IN_WIDEST_PRECISION:
            tensors = filter(_eligible, torch_api.tree_leaves(args))
            dtype = torch.float32 if any(t.dtype == torch.float32 for t in tensors) else lower
        return self._cast(args, dtype), {k: self._cast(v, dtype) for k, v in kwargs.items()}

    def _cast(self, value: Any, dtype: torch.dtype) -> Any:
        if isinstance(value, list | tuple):
            return [self._cast(item, dtype) for item in value]
        if not _eligible(value) or value.dtype == dtype:
            return value
        is_weight = value.dtype == torch.float32 and value.requires_grad and value.is_leaf
        if not (is_weight and torch.is_autocast_cache_enabled() and torch.is_grad_enabled()):
            return value.to(dtype)
        if id(value) not in self._weights:
            self._weights[id(value)] = (value, value.to(dtype))
        return self._weights[id(value)][1]
