"""Reads one NVIDIA GPU through NVML."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pynvml

from fitprof.record.machine import HARDWARE, HEAT, POWER_CAP

_HEAT = (
    pynvml.nvmlClocksThrottleReasonSwThermalSlowdown
    | pynvml.nvmlClocksThrottleReasonHwThermalSlowdown
)
_HARDWARE = (
    pynvml.nvmlClocksThrottleReasonHwSlowdown | pynvml.nvmlClocksThrottleReasonHwPowerBrakeSlowdown
)


class Gpu:
    """It is found by its UUID: CUDA's index depends on CUDA_VISIBLE_DEVICES and on CUDA's order."""

    def __init__(self, uuid: str) -> None:
        pynvml.nvmlInit()
        try:
            self._handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
        except pynvml.NVMLError:  # a MIG instance, whose power and clocks are the whole card's
            instance = pynvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")
            self._handle = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(instance)
        self.uuid = str(pynvml.nvmlDeviceGetUUID(self._handle))
        self.index = int(pynvml.nvmlDeviceGetIndex(self._handle))
        self._energy_mj: int | None = self._ask(pynvml.nvmlDeviceGetTotalEnergyConsumption)

    def _ask(self, function: Callable[..., Any], *arguments: int) -> Any:
        """None for what this GPU does not support."""
        with suppress(pynvml.NVMLError):
            return function(self._handle, *arguments)
        return None

    def levels(self, seconds: float) -> dict[str, float]:
        """By the names of `GpuUse`, for the seconds since the last call."""
        ask, earlier_mj = self._ask, self._energy_mj
        self._energy_mj = ask(pynvml.nvmlDeviceGetTotalEnergyConsumption)
        if earlier_mj is not None and self._energy_mj is not None:
            power_mw = (self._energy_mj - earlier_mj) / seconds
        else:  # before Volta, there is no counter
            power_mw = ask(pynvml.nvmlDeviceGetPowerUsage)
        rates, memory = (
            ask(pynvml.nvmlDeviceGetUtilizationRates),
            ask(pynvml.nvmlDeviceGetMemoryInfo),
        )
        milliwatts = {
            "power_w": power_mw,
            "power_limit_w": ask(pynvml.nvmlDeviceGetEnforcedPowerLimit),
            "default_power_limit_w": ask(pynvml.nvmlDeviceGetPowerManagementDefaultLimit),
        }
        found = {name: value / 1000 for name, value in milliwatts.items() if value is not None} | {
            "utilization": rates and rates.gpu / 100,
            "memory_bytes": memory and memory.used,
            "memory_share": memory and memory.used / memory.total,
            "clock_mhz": ask(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_SM),
            "max_clock_mhz": ask(pynvml.nvmlDeviceGetMaxClockInfo, pynvml.NVML_CLOCK_SM),
            "temperature_c": ask(pynvml.nvmlDeviceGetTemperature, pynvml.NVML_TEMPERATURE_GPU),
        }
        return {k: float(v) for k, v in (found | self._throttling()).items() if v is not None}

    def _throttling(self) -> dict[str, bool]:
        """An idle GPU and one with fixed clocks are slow too, and are not throttled."""
        reasons = self._ask(pynvml.nvmlDeviceGetCurrentClocksEventReasons)
        if reasons is None:  # its name before driver 535
            reasons = self._ask(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons)
        if reasons is None:
            return {}
        masks = {HEAT: _HEAT, HARDWARE: _HARDWARE}
        masks[POWER_CAP] = pynvml.nvmlClocksThrottleReasonSwPowerCap
        found = {why: bool(reasons & mask) for why, mask in masks.items()}
        return found | {"throttled_share": any(found.values())}
