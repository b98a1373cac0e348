"""The constants of the time model. `benchmarks/step_time.py` fits them and measures the errors."""

from typing import NamedTuple

HELD_OUT_ERROR = 0.1  # the largest of the three tables' mean errors, rounded up
LAYOUT_ERROR = 0.15  # likewise, under tensor or pipeline parallelism
CHECKED_GPUS = (
    *("A100-PCIe-80GB", "A100-SXM-40GB", "A100-SXM-80GB"),
    *("H100-SXM-80GB", "RTX-3090", "V100-PCIe-32GB"),
)


class Constants(NamedTuple):
    """What kernels, the host and the links achieve."""

    # Shares of the rate of a large matmul.
    matmul: float = 0.94
    convolution: float = 0.95
    attention: float = 0.5
    hopper_attention: float = 0.38  # from Hopper on, whose newer instructions it does not use
    # Shares of the rate in float32, for kernels that use no tensor cores.
    grouped: float = 0.106  # the weight's gradient of a grouped convolution, channels last
    depthwise: float = 0.085
    wide_depthwise: float = 0.04  # with a window of more than 7 × 7
    # Shares of the memory's bandwidth.
    streaming: float = 0.85
    strided: float = 0.58  # also reductions, pooling and convolutions
    batch_norm: float = 0.75
    depthwise_last: float = 0.45
    # Launching.
    kernel_us: float = 3.5  # the device's least time for one
    operator_us: float = 14.7  # assumed: the host's time for an operator, and again for each kernel
    # Collectives.
    link: float = 0.63  # assumed: the share of a node's links that NCCL reaches
    network: float = 0.84  # and of the network between nodes
    hop_us: float = 8  # assumed: the latency from one GPU to the next
    interference: float = 0.58  # the share of a collective's time that compute beside it loses
    collective_us: float = 10  # the host's time for one among tensor-parallel ranks
    # Offloading, assumed: one GPU's part of the host's memory bandwidth, and PCIe 4.
    host_gb_per_s: float = 40
    pcie_gb_per_s: float = 24
