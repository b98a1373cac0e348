"""The constants of the time model. `benchmarks/step_time.py` fits them and measures the errors."""

from typing import NamedTuple

HELD_OUT_ERROR = 0.1  # the largest mean error of a table without model parallelism, rounded
LAYOUT_ERROR = 0.25  # likewise, under tensor or pipeline parallelism
CHECKED_GPUS = (
    *("A100-PCIe-80GB", "A100-SXM-40GB", "A100-SXM-80GB"),
    *("H100-SXM-80GB", "RTX-3090", "V100-PCIe-32GB"),
)


class Constants(NamedTuple):
    """What kernels, the host and the links achieve. Those marked "set" are not fitted."""

    # Shares of the rate of a large matmul.
    matmul: float = 0.908
    convolution: float = 0.943
    # Set between the first flash kernel, which timed the oldest table, and today's.
    attention: float = 0.5
    hopper_attention: float = 0.38  # set; the kernel does not use Hopper's newer instructions
    # Shares of the rate in float32, for kernels that use no tensor cores.
    grouped: float = 0.109  # the weight's gradient of a grouped convolution, channels last
    depthwise: float = 0.138
    wide_depthwise: float = 0.018  # with a window of more than 7 × 7
    # Shares of the memory's bandwidth.
    streaming: float = 0.85  # set
    strided: float = 0.606  # also reductions, pooling and convolutions
    batch_norm: float = 0.661
    depthwise_last: float = 0.391
    # Launching.
    kernel_us: float = 3.5  # set: the device's least time for one
    operator_us: float = 15  # the host's time for an operator, and again for each kernel
    # Collectives.
    link: float = 0.492  # the share of a node's links that NCCL reaches
    network: float = 0.846  # and of the network between nodes
    hop_us: float = 10.7  # the latency from one GPU to the next
    interference: float = 0.522  # the share of a collective's time that compute beside it loses
    collective_us: float = 6.3  # the host's time for one among tensor-parallel ranks
    # Offloading, set: one GPU's part of the host's memory bandwidth, and PCIe 4.
    host_gb_per_s: float = 40
    pcie_gb_per_s: float = 24
