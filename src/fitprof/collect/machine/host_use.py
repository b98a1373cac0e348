"""Reads the host: its cores, memory, disks and network, and what the training waits for."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from fitprof.collect.machine.means import DISK

_NO_DISKS = ("loop", "ram", "zram")


class Host:
    """`workers` gives the ids of the processes that load the training's batches."""

    def __init__(self, training_pid: int, thread: int, workers: Callable[[], list[int]]) -> None:
        self._training_pid, self._thread, self._workers = training_pid, thread, workers
        self._counted = self._counters()
        self._first_network = psutil.net_io_counters()
        psutil.cpu_percent()

    def _counters(self) -> dict[str, float]:
        """Each grows by its level in every second."""
        found = {}
        with suppress(OSError, ValueError, IndexError):
            file = Path(f"/proc/{self._training_pid}/task/{self._thread}/schedstat")
            found["core_wait"] = int(file.read_text().split()[1]) / 1e9
        with suppress(OSError, RuntimeError):  # a sandbox may show no disks
            if total := psutil.disk_io_counters():
                found["read_bytes_per_s"] = total.read_bytes
                found["write_bytes_per_s"] = total.write_bytes
            for name, disk in psutil.disk_io_counters(perdisk=True).items():
                if os.path.isdir(f"/sys/block/{name}") and not name.startswith(_NO_DISKS):
                    found[DISK + name] = disk.busy_time / 1000  # type: ignore[union-attr,unused-ignore]
        return found

    def levels(self, seconds: float) -> dict[str, float]:
        """By the names of `MachineUse`, for the seconds since the last call."""
        earlier, now = self._counted, self._counters()
        self._counted = now
        found = {k: max(0.0, now[k] - earlier[k]) / seconds for k in now.keys() & earlier.keys()}
        return found | self._storage_wait()

    def _storage_wait(self) -> dict[str, float]:
        """Linux shows a wait for a disk, NFS or Lustre as the state D, but not one for FUSE."""
        states = []
        for pid in (self._workers() or [self._training_pid]) if psutil.LINUX else ():
            with suppress(psutil.Error):
                states.append(psutil.Process(pid).status())
        waiting = states.count(psutil.STATUS_DISK_SLEEP)
        return {"storage_wait": waiting / len(states)} if states else {}

    def gauges(self, folder: str) -> dict[str, float]:
        """As MLflow's own monitor has them, except that the disk is the one with that folder."""
        memory = psutil.virtual_memory()
        found = {
            "cpu_utilization_percentage": psutil.cpu_percent(),
            "system_memory_usage_megabytes": memory.used / 1e6,
            "system_memory_usage_percentage": 100 * memory.used / memory.total,
        }
        with suppress(OSError):
            disk = psutil.disk_usage(folder)
            found["disk_usage_percentage"] = disk.percent
            found["disk_usage_megabytes"] = disk.used / 1e6
            found["disk_available_megabytes"] = disk.free / 1e6
        if (first := self._first_network) and (network := psutil.net_io_counters()):
            found["network_receive_megabytes"] = (network.bytes_recv - first.bytes_recv) / 1e6
            found["network_transmit_megabytes"] = (network.bytes_sent - first.bytes_sent) / 1e6
        return found
