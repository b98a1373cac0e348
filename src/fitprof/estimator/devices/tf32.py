"""Which of a GPU's float32 work runs in TF32, by torch's settings."""

import os
from typing import Any

import torch

from fitprof.costs.matrix import CONVOLUTION, RECURRENT


def uses_tf32(family: str) -> bool:
    """cuDNN's operators do by default; matmuls only when told to."""
    if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
        return False
    cudnn: Any = torch.backends.cudnn
    name = {CONVOLUTION: "conv", RECURRENT: "rnn"}.get(family) if cudnn.enabled else None
    flags = getattr(cudnn, name, cudnn) if name else torch.backends.cuda.matmul
    # The older flag refuses to be read once its successor is set.
    setting = getattr(flags, "fp32_precision", None)
    return bool(flags.allow_tf32) if setting is None else setting == "tf32"
