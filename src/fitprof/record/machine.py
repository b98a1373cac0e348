"""What is stored of the use of a rank's host and GPU. Add, never rename or remove."""

from msgspec import Struct

HEAT, POWER_CAP, HARDWARE = "heat", "power cap", "hardware slowdown"  # why a GPU is throttled


class GpuUse(Struct, kw_only=True, omit_defaults=True):
    """Means over time, as NVML tells them. What this GPU does not report is None."""

    uuid: str
    index: int  # as nvidia-smi counts
    utilization: float | None = None
    power_w: float | None = None
    energy_j: float | None = None
    power_limit_w: float | None = None
    default_power_limit_w: float | None = None
    clock_mhz: float | None = None
    max_clock_mhz: float | None = None
    temperature_c: float | None = None
    throttled_share: float | None = None
    throttled_by: str | None = None  # mostly


class MachineUse(Struct, kw_only=True, omit_defaults=True):
    """Means over `seconds` of a run. What this system does not count is None."""

    seconds: float
    core_wait: float | None = None  # the share of its time that the training waited for a core
    storage_wait: float | None = None  # the same for storage, of the processes that load batches
    disk: str | None = None  # the busiest
    disk_busy: float | None = None
    read_bytes_per_s: float | None = None  # from all disks
    gpu: GpuUse | None = None
