"""The training process's side of the helper that reads its machine."""

import os
import threading
from contextlib import suppress
from pathlib import Path

import msgspec
import torch

from fitprof import helpers, processes
from fitprof.collect.machine.means import Integrals, Reading

_NICENESS, _LAST_READING_S = 5, 1.0


class MachineReader:
    """It is started and closed on the training thread, and another may `poll` in between."""

    def __init__(self, device: torch.device) -> None:
        self.integrals: Integrals | None = None
        self.problem: str | None = None  # why the GPU is not read
        self.has_nvml = device.type == "cuda" and not torch.version.hip
        self._device, self._unread = device, b""
        self._helper: helpers.ListeningHelper | None = None
        self._channel: helpers.Channel | None = None

    def start(self, folder: Path | None, workers: Path | None, log_every_s: float) -> None:
        uuid = torch.cuda.get_device_properties(self._device).uuid if self.has_nvml else ""
        process = (os.getpid(), threading.get_native_id())
        places = (folder or os.sep, workers or os.devnull)
        self._helper = helpers.ListeningHelper(
            "fitprof.collect.machine.monitor", *process, uuid, *places, log_every_s, variables={}
        )
        processes.give_way(self._helper.pid, _NICENESS)
        self._channel = self._helper.connect()

    def poll(self) -> list[Reading]:
        """Those that have come since the last call. It never waits."""
        if self._helper is None or self._channel is None or not self._channel.open:
            return []
        if not self._helper.running():
            raise OSError("its helper process has ended")
        return self._received(self._channel)

    def _received(self, channel: helpers.Channel) -> list[Reading]:
        with suppress(BlockingIOError):
            while received := channel.socket.recv(1 << 16):
                self._unread += received
        *lines, self._unread = self._unread.split(b"\n")
        readings = [msgspec.json.decode(line, type=Reading) for line in lines]
        if readings:
            self.integrals, self.problem = readings[-1].integrals, readings[-1].problem
        return readings

    def last_readings(self) -> list[Reading]:
        readings = self.poll()
        if self._helper is not None and self._channel is not None and self._channel.open:
            self._channel.socket.send(b".")
            self._helper.wait(_LAST_READING_S)
            readings += self._received(self._channel)
        return readings

    def close(self) -> None:
        if self._helper is not None:
            self._helper.control.close()
            self._helper.kill()
        if self._channel is not None:
            self._channel.close()
