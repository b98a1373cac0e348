"""Delivers one run in the helper process: it takes requests, and answers with its status."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from socket import socket

import psutil

from fitprof import helpers
from fitprof.analysis.units import size
from fitprof.record.redact import describe
from fitprof.tracking import messages
from fitprof.tracking.errors import StoreError
from fitprof.tracking.following import Follower
from fitprof.tracking.messages import STALL_S, Open, Request, Status
from fitprof.tracking.store import Metric, upload_allowance_s
from fitprof.tracking.writer import MAX_BATCH, RunWriter

_MOST_QUEUED_VALUES = 100_000
_FLUSH_S = 3.0  # one large batch costs the store less than many small ones
_LONGEST_RETRY_S = 30.0
_RETRY_AT_END_S = 5.0


class Delivery:
    """A bounded queue of what is to be sent, and the retrying of it."""

    def __init__(self, opening: Open, connection: socket, training: psutil.Process) -> None:
        self._writer = RunWriter(opening.destination, opening.record, opening.below)
        self._report, self._status = _reporter(connection), Status(self._writer.tracking)
        self._jobs: deque[Callable[[], object]] = deque([self._open])
        self._uploads: dict[str, Callable[[], object]] = {}  # by their files' pattern
        self._metrics: deque[Metric] = deque(maxlen=_MOST_QUEUED_VALUES)
        self._batch: list[Metric] = []
        self._wake = threading.Event()
        self._closing = self._refused = self._input_ended = False
        self._progress_at = time.monotonic()
        self._training = training
        folder = opening.run_folder
        self._follower = Follower(Path(os.fsdecode(folder)), self._writer) if folder else None

    def receive(self, requests: Iterable[Request]) -> None:
        """Runs on a thread, so that the training's socket stays empty while a call hangs."""
        try:
            for request in requests:
                self._queue(request)
        finally:
            self._input_ended = True
            self._wake.set()

    def _queue(self, request: Request) -> None:
        writer = self._writer
        match request:
            case messages.Log(values, timestamp_ms, step):
                self._metrics.extend([Metric(*pair, timestamp_ms, step) for pair in values.items()])
            case messages.SendParams(record):
                self._jobs.append(lambda: writer.send_params(record))
                self._wake.set()
            case messages.SendFiles(folder, pattern):
                new = partial(writer.refresh_files, Path(folder), pattern, self._uploading)
                upload = self._uploads.setdefault(pattern, new)
                # They must not pile up. The first job may have listed its files already.
                if upload not in list(self._jobs)[1:]:
                    self._jobs.append(upload)
            case messages.Update(record, whole) | messages.Close(record, whole):
                self._jobs.append(lambda: writer.send_params(record))
                self._jobs.append(lambda: writer.send_summary(record))
                if whole is not None:
                    self._jobs.append(
                        lambda: writer.send_files(record, Path(whole), self._uploading)
                    )
                if isinstance(request, messages.Close):
                    self._jobs.append(lambda: writer.end(record))
                    self._progress_at, self._closing = time.monotonic(), True
                self._wake.set()

    def _orphaned(self) -> bool:
        """A process that native code has forked from the training may keep the socket open."""
        return not self._closing and (self._input_ended or not helpers.is_alive(self._training))

    def _open(self) -> None:
        if self._orphaned():  # `fitprof upload` may be creating this run by now
            raise StoreError("the training process has ended")
        self._writer.open()
        self._status.tried = True

    def run(self) -> None:
        self._report(self._status)
        pause_s = _FLUSH_S
        while True:
            last = self._closing or self._orphaned()
            try:
                self._drain()
            except StoreError as error:
                self._failed(error)
                stalled = time.monotonic() - self._progress_at > _RETRY_AT_END_S
                never_answered = last and self._writer.run is None
                if not error.transient or never_answered or self._orphaned():
                    break
                if self._closing and stalled:
                    break
                pause_s = 0.5 if self._closing else min(2 * pause_s, _LONGEST_RETRY_S)
            else:
                if last:
                    break
                if self._follower is not None and not self._closing:
                    self._follower.send()
                pause_s = _FLUSH_S
            if self._wake.wait(pause_s):
                self._wake.clear()

    def is_stuck(self, since: float) -> bool:
        """Never while the store is being opened, since a migration must not be cut short."""
        silent_s = time.monotonic() - max(since, self._progress_at)
        return self._writer.run is not None and silent_s > self._status.timeout_s

    def report_end(self) -> None:
        self._status.all_arrived = self._closing and not (self._jobs or self._refused)
        self._report(self._status)

    def _drain(self) -> None:
        while True:
            if self._writer.run and (self._batch or self._metrics):
                waiting = min(len(self._metrics), MAX_BATCH - len(self._batch))
                self._batch += [self._metrics.popleft() for _ in range(waiting)]
                self._attempt(lambda: self._writer.send_metrics(self._batch))
                self._batch = []
                if len(self._metrics) >= MAX_BATCH or self._closing:
                    continue
            if not self._jobs:
                return
            self._attempt(self._jobs[0])
            self._jobs.popleft()

    def _attempt(self, job: Callable[[], object]) -> None:
        """What the store refuses for good is dropped, and the rest still goes."""
        try:
            job()
        except Exception as error:  # noqa: BLE001  # the training process reports it
            fault = error if isinstance(error, StoreError) else StoreError(describe(error))
            if fault.transient or self._writer.run is None:
                raise fault from None
            self._refused = True
            self._failed(fault)
        self._progressed("", STALL_S)

    def _failed(self, error: StoreError) -> None:
        if self._status.problem is None:
            self._status.problem, self._status.tried = str(error), True
            self._report(self._status)

    def _uploading(self, sent: int, total: int, file_size: int) -> None:
        timeout_s = max(STALL_S, upload_allowance_s(file_size) + 1)
        self._progressed(f"uploading to MLflow: {size(sent)} of {size(total)}", timeout_s)

    def _progressed(self, uploading: str, timeout_s: float) -> None:
        self._progress_at = time.monotonic()
        self._status.uploading, self._status.timeout_s = uploading, timeout_s
        self._report(self._status)


def _reporter(connection: socket) -> Callable[[Status], None]:
    """It sends from a thread: in a long step nobody reads, and only the latest status matters."""
    latest: deque[tuple[bytes, bool]] = deque(maxlen=1)
    ready = threading.Event()

    def send_latest() -> None:
        is_last = False
        with suppress(OSError):
            while not is_last and ready.wait():
                ready.clear()
                while latest and not is_last:
                    text, is_last = latest.pop()
                    connection.sendall(text)

    thread = threading.Thread(target=send_latest)
    thread.start()

    def report(status: Status) -> None:
        latest.append((messages.line(status), status.all_arrived is not None))
        ready.set()
        if status.all_arrived is not None:
            thread.join(STALL_S)

    return report
