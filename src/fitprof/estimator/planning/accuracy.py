"""The predicted time of a batch, with its expected error."""

import re
from typing import NamedTuple

from fitprof.estimator.devices.gpu_table import Datasheet
from fitprof.estimator.planning.constants import CHECKED_GPUS, HELD_OUT_ERROR, Constants
from fitprof.estimator.planning.timing import Timeline, Times
from fitprof.estimator.tape import KernelCall

# Assumed, not measured: an unchecked GPU doubles the error, and unchecked time is half wrong.
_UNCHECKED_GPU, _UNCHECKED_TIME = 2, 0.5
_NOTABLE_SHARE = 0.05  # of a step
_RECURRENT = "recurrent layers, which are modelled without cuDNN and so predicted too slow"
_UNCHECKED = {
    _RECURRENT: r"_thnn_fused_\w+",
    "today's flash attention, which is faster than that of 2023": r"_scaled_dot_product_flash\w+",
    "attention without the flash kernel": r"_scaled_dot_product_(efficient|cudnn)\w+",
    "sorting, scans and resampling": r"sort|topk|cum\w+|_?unique\w*|_?upsample\w+|grid_sampler\w+",
    "indexing": r"_?index\w*|scatter\w*|gather|_embedding_bag\w*",
}
_CHECKED_MATMULS = r"mm|addmm|bmm|baddbmm|convolution\w*"


class Prediction(NamedTuple):
    """A batch's times, their expected error as a share, and what in them was never checked."""

    times: Times
    error: float
    unchecked: list[str]


def _unchecked_kind(call: KernelCall, tf32: bool) -> str | None:
    name = call.name.removeprefix("aten.")
    if call.macs is None:
        return f"{call.name}, which has no cost rule"
    if kind := next((k for k, pattern in _UNCHECKED.items() if re.fullmatch(pattern, name)), None):
        return kind
    if not call.macs:
        return None
    if not re.fullmatch(_CHECKED_MATMULS, name):
        return call.name
    if "convolution" in name:
        if len(call.inputs[0].shape) != 4 or call.options["transposed"]:
            return "1-D, 3-D and transposed convolutions"
        return "float32 convolutions" if call.inputs[0].dtype == "float32" else None
    return "TF32 matmuls" if call.inputs[-1].dtype == "float32" and tf32 else None


def predict(timeline: Timeline, gpu: Datasheet, replicated: bool) -> Prediction:
    times = timeline.times(Constants())
    step_ms = sum(times) or 1.0
    busy_ms = sum(timeline.times(Constants(operator_us=0)))
    shares = {"steps limited by kernel launches": 1 - busy_ms / step_ms}
    if gpu.on_pcie or replicated:
        shares["communication over PCIe" if gpu.on_pcie else "DDP's communication"] = (
            times.communication_ms / step_ms
        )
    on_device = (busy_ms - times.communication_ms) / step_ms
    for call, share in zip(timeline.calls, timeline.call_shares(Constants())):
        if kind := _unchecked_kind(call, timeline.tf32_matmuls):
            shares[kind] = shares.get(kind, 0) + max(0, on_device) * share
    error = HELD_OUT_ERROR * (1 if gpu.name in CHECKED_GPUS else _UNCHECKED_GPU)
    # A recurrent layer's time is mostly in its many matmuls and launches, and not in its cells.
    unchecked = [k for k, share in shares.items() if share >= _NOTABLE_SHARE or k == _RECURRENT]
    unchecked += [f"the {gpu.name}"] * (gpu.name not in CHECKED_GPUS)
    return Prediction(
        times, round(error + _UNCHECKED_TIME * min(1, sum(shares.values())), 2), unchecked
    )
