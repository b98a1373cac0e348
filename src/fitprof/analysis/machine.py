"""What the machine's readings say about a slow step."""

from fitprof.analysis.units import share, size
from fitprof.record.machine import HEAT, POWER_CAP, GpuUse, MachineUse

_MOSTLY_WAITS, _SATURATED = 0.4, 0.8


def lost_to_throttling(gpu: GpuUse | None) -> float:
    """The most that a full clock could save, as a share of the time."""
    if not (gpu and gpu.throttled_share and gpu.clock_mhz and gpu.max_clock_mhz):
        return 0.0
    slower = min(gpu.throttled_share, max(0.0, 1 - gpu.clock_mhz / gpu.max_clock_mhz))
    return slower * (1.0 if gpu.utilization is None else gpu.utilization)


def has_lowered_limit(gpu: GpuUse) -> bool:
    return bool(gpu.power_limit_w and gpu.power_limit_w < 0.95 * (gpu.default_power_limit_w or 0))


def throttling(gpu: GpuUse) -> str:
    """For a GPU that has lost time to it."""
    why = f"a {gpu.throttled_by}"
    if gpu.throttled_by == HEAT:
        why = HEAT + (f" ({gpu.temperature_c:.0f} °C)" if gpu.temperature_c else "")
    elif gpu.throttled_by == POWER_CAP and gpu.power_limit_w:
        why = f"its power cap of {gpu.power_limit_w:.0f} W"
        why += (
            f" (its default is {gpu.default_power_limit_w:.0f} W)" if has_lowered_limit(gpu) else ""
        )
    return (
        f"GPU {gpu.index} is throttled by {why} for {share(gpu.throttled_share)} of the time, and "
        f"runs at {gpu.clock_mhz:,.0f} of {gpu.max_clock_mhz:,.0f} MHz."
    )


def is_saturated(use: MachineUse) -> bool:
    """A disk may be busy with others' work, so the loader must wait for it too."""
    return (use.disk_busy or 0.0) >= _SATURATED and (use.storage_wait or 0.0) >= _MOSTLY_WAITS


def storage_wait(use: MachineUse | None) -> str | None:
    """None unless the loader mostly waits for storage. A network's storage is no disk here."""
    if use is None or (use.storage_wait or 0.0) < _MOSTLY_WAITS:
        return None
    text = f"The loader waits for storage {share(use.storage_wait)} of its time"
    if not is_saturated(use):
        return f"{text}."
    return (
        f"{text}, and the disk {use.disk} is saturated: it is busy {share(use.disk_busy)} of the "
        f"time, while the host reads {size(use.read_bytes_per_s)}/s."
    )
