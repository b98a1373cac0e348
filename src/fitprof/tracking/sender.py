"""The training process's side of one MLflow run, which the helper process delivers.

It has no thread, imports no MLflow, and only writes to a socket that never blocks.
"""

import os
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from fitprof.record.parts import Record
from fitprof.tracking import messages
from fitprof.tracking.connection import Connection
from fitprof.tracking.destination import Destination, first_tracking
from fitprof.tracking.messages import Request, Status
from fitprof.tracking.store import now_ms

_MOST_WAITING_LINES = 10_000  # for a helper that has yet to read them
_POLL_S = 0.01
_STARVED = 0.3  # of a core
_START_ON_IDLE_CORES_S = 60.0  # then it starts again, at the training's priority
_WORKING_CPU_S = 0.2  # more than an idle helper uses before it is given up
_SAY_EVERY_S = 3.0


class Sender:
    """Sends one run's requests to the helper, and keeps its last status."""

    def __init__(
        self,
        destination: Destination,
        record: Record,
        below: str | None,
        folder: Path | None = None,
    ) -> None:
        self.destination, self.status = destination, Status(first_tracking(destination))
        self._record, self._below = record, below
        self._folder = os.fsencode(folder) if folder else None
        self._waiting: deque[bytes] = deque()
        self._closing, self._began = False, time.monotonic()
        self._connect(first=True)

    def _connect(self, first: bool) -> None:
        self._connection = connection = Connection(self.destination.uri)
        variables = [(os.fsencode(k), os.fsencode(v)) for k, v in connection.variables.items()]
        opening = messages.Open(
            self.destination,
            self._record,
            self._below,
            variables,
            connection.folder,
            first,
            self._folder,
        )
        self._unsent, self._answers, self._first_attempt = messages.line(opening), b"", first
        self.exchange()

    def log(self, values: dict[str, float], step: int, at: float | None = None) -> None:
        if len(self._waiting) < _MOST_WAITING_LINES:
            at_ms = now_ms() if at is None else int(1000 * at)
            self._waiting.append(messages.line(messages.Log(values, at_ms, step)))

    def send_params(self, record: Record) -> None:
        self._request(messages.SendParams(record))

    def send_files(self, folder: Path, pattern: str) -> None:
        if len(self._waiting) < _MOST_WAITING_LINES:
            self._request(messages.SendFiles(str(folder), pattern))

    def send_update(self, record: Record, folder: Path | None) -> None:
        self._request(messages.Update(record, str(folder) if folder else None))

    def _request(self, request: Request) -> None:
        self._waiting.append(messages.line(request))
        self.exchange()

    def exchange(self) -> bool:
        """Writes what the socket takes, and reads the answers. Returns whether any came."""
        connection = self._connection
        if not connection.channel.open:
            return False
        ended, socket = not connection.helper.running(), connection.channel.socket
        if ended and self._first_attempt and not self.status.tried:
            connection.close(failed=True)
            self._connect(first=False)
            return True
        with suppress(BlockingIOError):
            # The rest waits for the run, so that a helper that is started again misses nothing.
            while self._unsent or (self._waiting and self.status.tried):
                self._unsent = self._unsent or self._waiting.popleft()
                self._unsent = self._unsent[socket.send(self._unsent) :]
        with suppress(BlockingIOError):
            while received := socket.recv(1 << 16):
                self._answers += received
        *lines, self._answers = self._answers.split(b"\n")
        if lines:
            self.status, connection.in_use = msgspec.json.decode(lines[-1], type=Status), True
        if self.status.all_arrived is not None:
            self.end()
        elif ended:
            self._give_up("fitprof's helper process ended early")
        elif self._first_attempt and time.monotonic() > self._began + _START_ON_IDLE_CORES_S:
            connection.kill_starting_helper()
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
        said = None
        used_s = used_before_s = self._connection.helper.cpu_seconds()
        while self._connection.channel.open and not done():
            time.sleep(_POLL_S)
            answered, now = self.exchange(), time.monotonic()
            cpu_s = self._connection.helper.cpu_seconds()
            # Before the run exists, it may be importing MLflow or creating a store.
            if answered or (not self.status.tried and cpu_s > used_s + _WORKING_CPU_S):
                progress_at, used_s = now, cpu_s
            starved = now - began > 1 and cpu_s - used_before_s < _STARVED * (now - began)
            if starved and self._first_attempt and self._connection.channel.open:
                # Other jobs leave it no core, and only root could raise its priority.
                self._connection.kill_starting_helper()
            if now - progress_at > self.status.timeout_s:
                self._give_up("it does not answer")
            elif now - said_at > _SAY_EVERY_S and self.status.uploading != said:
                said, said_at = self.status.uploading, now
                say(f"fitprof: {said or 'waiting for MLflow'}")

    def _give_up(self, problem: str) -> None:
        self.status.problem, self.status.all_arrived = self.status.problem or problem, False
        self.end()

    def end(self) -> None:
        """After a second Ctrl-C, a helper that has all it needs is left to finish."""
        has_all = self._closing and not (self._waiting or self._unsent)
        arrives = has_all if self.status.all_arrived is None else self.status.all_arrived
        self._connection.close(failed=not arrives)
        self._waiting.clear()
