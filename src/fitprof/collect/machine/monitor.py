"""The helper process that reads one rank's machine. It ends when its socket or the training does.

MLflow's own monitor would not do. It needs MLflow and an open run, ends at the first failed call,
logs other jobs' GPUs too, and reads neither the disks' load nor a GPU's clocks and throttling.
"""

import os
import socket
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from fitprof import helpers
from fitprof.collect.machine.host_use import Host
from fitprof.collect.machine.means import DISK, Integrals, Reading, means
from fitprof.collect.workers.registry import training_workers

if TYPE_CHECKING:
    from fitprof.collect.machine.nvml import Gpu

_SAMPLE_S, _SAMPLES = 0.25, 4  # in a reading
# MLflow's name for each figure, and the factor to its unit. MLflow has none for the last of each.
_OF_HOST = {
    "read_bytes_per_s": ("disk_read_megabytes_per_second", 1e-6),
    "write_bytes_per_s": ("disk_write_megabytes_per_second", 1e-6),
    "disk_busy": ("disk_busy_percentage", 100),
}
_OF_GPU = {
    "utilization": ("utilization_percentage", 100),
    "memory_bytes": ("memory_usage_megabytes", 1e-6),
    "memory_share": ("memory_usage_percentage", 100),
    "power_w": ("power_usage_watts", 1),
    "power_share": ("power_usage_percentage", 100),
    "clock_mhz": ("clock_megahertz", 1),
    "temperature_c": ("temperature_celsius", 1),
    "throttled_share": ("throttled_percentage", 100),
}


class Monitor:
    """Adds samples up, and gives MLflow's gauges as means over `log_every_s`."""

    def __init__(self, host: Host, uuid: str, folder: str, log_every_s: float) -> None:
        self._host, self._folder, self._log_every_s = host, folder, log_every_s
        self._gpu, self._problem = _open(uuid) if uuid else (None, None)
        self._integrals = Integrals(gpu=(self._gpu.uuid, self._gpu.index) if self._gpu else None)
        self._logged, self._sampled_at = Integrals(), time.monotonic()

    def sample(self) -> None:
        earlier, self._sampled_at = self._sampled_at, time.monotonic()
        seconds = max(self._sampled_at - earlier, 1e-6)
        levels = self._host.levels(seconds) | (self._gpu.levels(seconds) if self._gpu else {})
        self._integrals.add(levels, seconds)

    def reading(self, last: bool) -> Reading:
        now, logged = self._integrals, self._logged
        reading = Reading(time.time(), now, {}, {}, self._problem)
        if last or not logged.seconds or now.seconds - logged.seconds > 0.95 * self._log_every_s:
            found, self._logged = means(logged, now), Integrals(now.seconds, dict(now.figures))
            if disks := [busy for name, busy in found.items() if name.startswith(DISK)]:
                found["disk_busy"] = min(1.0, max(disks))
            if "power_w" in found and found.get("power_limit_w"):
                found["power_share"] = found["power_w"] / found["power_limit_w"]
            reading.host = self._host.gauges(self._folder) | _named(found, _OF_HOST, "")
            reading.gpu = _named(found, _OF_GPU, f"gpu_{self._gpu.index}_") if self._gpu else {}
        return reading


def _named(
    found: dict[str, float], names: dict[str, tuple[str, float]], prefix: str
) -> dict[str, float]:
    return {prefix + name: found[k] * factor for k, (name, factor) in names.items() if k in found}


def _open(uuid: str) -> "tuple[Gpu | None, str | None]":
    try:
        from fitprof.collect.machine.nvml import Gpu

        return Gpu(uuid), None
    except Exception as error:  # noqa: BLE001  # the training process reports it
        return None, str(error) or type(error).__name__


def main(pid: str, thread: str, uuid: str, folder: str, workers: str, log_every_s: str) -> None:
    os.chdir(os.path.abspath(os.sep))  # the user may remove or unmount the working folder
    host = Host(int(pid), int(thread), partial(training_workers, Path(workers)))
    listener = helpers.Listener(timeout_s=60.0)
    monitor, connection = Monitor(host, uuid, folder, float(log_every_s)), listener.accept()
    if connection is None:
        sys.exit()
    samples, last = 0, False
    with suppress(OSError):
        while not last and helpers.is_alive(int(pid)):
            last, samples = _told_to_end(connection), samples + 1
            monitor.sample()
            if last or samples % _SAMPLES == 0:
                connection.settimeout(None)
                connection.sendall(msgspec.json.encode(monitor.reading(last)) + b"\n")


def _told_to_end(connection: socket.socket) -> bool:
    connection.settimeout(_SAMPLE_S)
    with suppress(TimeoutError):
        connection.recv(1)
        return True
    return False
