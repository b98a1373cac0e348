"""The predicted time of a batch, with its expected error."""

import math
import re
from typing import NamedTuple

from fitprof.estimator.planning.constants import (
    CHECKED_GPUS,
    HELD_OUT_ERROR,
    LAYOUT_ERROR,
    Constants,
)
from fitprof.estimator.planning.timing import JobTimeline, Times
from fitprof.estimator.tape import KernelCall

# Assumed, not measured: an unchecked GPU doubles the error, and unchecked time is half wrong.
_UNCHECKED_GPU, _UNCHECKED_TIME = 2, 0.5
_QUANTIZED_SHARE = 0.4  # of a step, what bitsandbytes' kernels may take
_NOTABLE_SHARE = 0.05  # of a step
_RECURRENT = "recurrent layers, which are modelled without cuDNN and so predicted too slow"
_UNCHECKED = {
    _RECURRENT: r"_thnn_fused_\w+",
    "attention without the flash kernel": r"_scaled_dot_product_(efficient|cudnn)\w+",
    "sorting, scans and resampling": r"sort|topk|cum\w+|_?unique\w*|_?upsample\w+|grid_sampler\w+",
    "indexing": r"_?index\w*|scatter\w*|gather|_embedding_bag\w*",
}
_CHECKED_MATMULS = r"_scaled_dot_product_flash\w+|mm|addmm|bmm|baddbmm|convolution\w*"


class Prediction(NamedTuple):
    """A batch's times, their expected error as a share, and what in them was never checked."""

    times: Times
    error: float
    unchecked: list[str]
    bubble_ms: float  # of the communication, what a pipeline waits as it fills and drains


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


def predict(job: JobTimeline, quantize: str | None = None) -> Prediction:
    (gpu, setting), (times, bubble_ms) = job.links, job.with_bubble(Constants())
    step_ms = sum(times) or 1.0

    def share_of(**without: float) -> float:
        return 1 - sum(job.times(Constants(**without))) / step_ms

    shares = {"steps limited by kernel launches": share_of(operator_us=0, collective_us=0)}
    if setting.offload:
        shares["offloading"] = share_of(host_gb_per_s=math.inf, pcie_gb_per_s=math.inf)
    if gpu.on_pcie:
        shares["communication over PCIe"] = share_of(link=math.inf, network=math.inf)
    elif setting.sharding and (setting.sharding.ranks or setting.pipeline_parallel > 1):
        layout = "HSDP" if setting.sharding.ranks else "a sharded pipeline"
        shares[f"the communication of {layout}"] = share_of(link=math.inf, network=math.inf)
    on_device = 1 - sum(shares.values()) - (times.communication_ms - bubble_ms) / step_ms
    _, timeline = job.stages[-1]
    for call, share in zip(timeline.calls, timeline.call_shares(Constants())):
        if kind := _unchecked_kind(call, timeline.tf32_matmuls):
            shares[kind] = shares.get(kind, 0) + max(0, on_device) * share
    error = (
        HELD_OUT_ERROR if setting.tensor_parallel * setting.pipeline_parallel == 1 else LAYOUT_ERROR
    )
    if quantize:
        shares[f"{quantize} weights"] = _QUANTIZED_SHARE
    error *= 1 if gpu.name in CHECKED_GPUS else _UNCHECKED_GPU
    # A recurrent layer's time is mostly in its many matmuls and launches, and not in its cells.
    unchecked = [k for k, share in shares.items() if share >= _NOTABLE_SHARE or k == _RECURRENT]
    unchecked += [f"the {gpu.name}"] * (gpu.name not in CHECKED_GPUS)
    error += _UNCHECKED_TIME * min(1, sum(shares.values()))
    return Prediction(times, round(error, 2), unchecked, bubble_ms)
