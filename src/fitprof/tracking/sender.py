"""The training process's end of the talking to MLflow, which another process does.

This end has no thread, imports no MLflow, and only writes to a socket that never blocks.
"""

import os
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from fitprof.helpers import ConnectedHelper
from fitprof.record.parts import Record
from fitprof.tracking import messages, mlflow_internals
from fitprof.tracking.destination import Destination
from fitprof.tracking.messages import Request, Status
from fitprof.tracking.writer import first_tracking, now_ms

_MOST_WAITING_LINES = 10_000  # for a process that has yet to read them
_POLL_S = 0.01
_STARVED = 0.3  # of a core
_SAY_EVERY_S = 3.0


class Sender:
    """Starts the MLflow process, sends it requests, and keeps its last status."""

    def __init__(self, destination: Destination, record: Record, below: str | None) -> None:
        self.destination, self.status = destination, Status(first_tracking(destination))
        self._waiting: deque[bytes] = deque()
        self._unsent = self._answers = b""
        self._closing = False
        self._opening = messages.Open(destination, record, below)
        self._start()

    def _start(self) -> None:
        variables = mlflow_internals.variables_for_child(self._opening.destination.uri)
        self._process = ConnectedHelper(
            "fitprof.tracking.delivery", os.getpid(), variables=variables
        )
        self._connected = True
        self._unsent = messages.line(self._opening)
        self.exchange()

    def log(self, values: dict[str, float], step: int) -> None:
        if len(self._waiting) < _MOST_WAITING_LINES:
            self._waiting.append(messages.line(messages.Log(values, now_ms(), step)))

    def send_params(self, record: Record) -> None:
        self._request(messages.SendParams(record))

    def send_files(self, folder: Path) -> None:
        if not self._waiting:
            self._request(messages.SendFiles(str(folder)))

    def send_update(self, record: Record, folder: Path | None) -> None:
        self._request(messages.Update(record, str(folder) if folder else None))

    def _request(self, request: Request) -> None:
        self._waiting.append(messages.line(request))
        self.exchange()

    def exchange(self) -> bool:
        """Writes what the socket takes, and reads the answers. Returns whether any came."""
        if not self._connected:
            return False
        ended, connection = not self._process.running(), self._process.connection
        with suppress(BlockingIOError):
            # The rest waits for the run, so that a process that is started again misses nothing.
            while self._unsent or (self._waiting and self.status.tried):
                self._unsent = self._unsent or self._waiting.popleft()
                self._unsent = self._unsent[connection.send(self._unsent) :]
        with suppress(BlockingIOError):
            while received := connection.recv(1 << 16):
                self._answers += received
        *lines, self._answers = self._answers.split(b"\n")
        if lines:
            self.status = msgspec.json.decode(lines[-1], type=Status)
        if ended and self.status.all_arrived is None:
            self._give_up("fitprof's process for it ended early")
        return bool(lines)

    def wait_until_open(self, say: Callable[[str], None]) -> None:
        """Until the run exists, or the first attempt to create it has failed."""
        self._wait(lambda: self.status.tried, say)

    def close(self, record: Record, folder: Path | None, say: Callable[[str], None]) -> bool:
        """Sends the rest, for as long as that makes progress. Returns whether all arrived."""
        self._request(messages.Close(record, str(folder) if folder else None))
        self._closing = True
        self._wait(lambda: False, say)
        return bool(self.status.all_arrived)

    def _wait(self, done: Callable[[], bool], say: Callable[[str], None]) -> None:
        began = progress_at = said_at = time.monotonic()
        used_s = used_before_s = self._process.cpu_seconds()
        while self._connected and not done() and self.status.all_arrived is None:
            time.sleep(_POLL_S)
            now = time.monotonic()
            if self.exchange():
                progress_at = now
            elif not self.status.tried and (cpu_s := self._process.cpu_seconds()) > used_s:
                progress_at, used_s = now, cpu_s  # it is importing MLflow, or creating a store
            elif now - began > 1 and used_s - used_before_s < _STARVED * (now - began):
                used_s = 0.0 if self._start_again() else used_s
            if now - progress_at > self.status.timeout_s:
                self._give_up("it does not answer")
            elif now - said_at > _SAY_EVERY_S:
                say(f"fitprof: {self.status.uploading or 'waiting for MLflow'}")
                said_at = now

    def _start_again(self) -> bool:
        """If other jobs leave it no core to start on. Only root could raise its priority."""
        if self.status.connected or not self._opening.gently:
            return False
        self._stop_process()
        self._opening.gently, self._answers = False, b""
        self._start()
        return True

    def _give_up(self, problem: str) -> None:
        self.status.problem, self.status.all_arrived = self.status.problem or problem, False
        self.end()

    def end(self) -> None:
        """After a second Ctrl-C, a process that has all it needs is left to finish."""
        has_all = self._closing and not (self._waiting or self._unsent)
        self._stop_process(kill=not has_all or self.status.all_arrived is not None)
        self._waiting.clear()

    def _stop_process(self, kill: bool = True) -> None:
        if self._connected:
            self._connected = False
            self._process.disconnect()
            if kill:
                self._process.kill()
