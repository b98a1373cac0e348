"""Talks to MLflow from a thread, so that no step waits for it."""

import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from fitprof.analysis.units import size
from fitprof.record.parts import Record
from fitprof.record.redact import describe
from fitprof.tracking.destination import sqlite_file
from fitprof.tracking.server_store import TIMEOUT_S
from fitprof.tracking.store import Metric, StoreError, upload_allowance_s
from fitprof.tracking.writer import MAX_BATCH, RunWriter, now_ms

_FLUSH_S = 3.0  # one large batch holds the interpreter lock for less time than many small ones
_LONGEST_RETRY_S = 30.0
_MAX_QUEUED = 100_000
_REMOTE_START_S = 3.0
_LOCAL_START_S = 150.0  # other jobs may be creating the store
_RETRY_AT_END_S = 5.0
_STALL_S = 2 * TIMEOUT_S + 2.0


class Sender:
    def __init__(self, writer: RunWriter) -> None:
        self.writer = writer
        self.problem: str | None = None  # the first thing that went wrong
        self._refused = False
        self._jobs: deque[Callable[[], None]] = deque([writer.open])
        self._metrics: deque[Metric] = deque(maxlen=_MAX_QUEUED)
        self._batch: list[Metric] = []
        self._wake, self._tried = threading.Event(), threading.Event()
        self._closing = self._abandoned = False
        self._progress_at = time.monotonic()
        self._patience_s = _STALL_S
        self._uploading = ""
        self._thread = threading.Thread(target=self._work, name="fitprof-mlflow", daemon=True)

    def start(self) -> None:
        """Waits for the run to open: on a thread, that work would distort the first steps."""
        import mlflow  # noqa: F401  # here, so that no worker is forked in the middle of it

        self._thread.start()
        local = sqlite_file(self.writer.destination.uri)
        self._tried.wait(_LOCAL_START_S if local else _REMOTE_START_S)

    def log(self, values: dict[str, float], step: int) -> None:
        timestamp = now_ms()
        self._metrics.extend([Metric(key, value, timestamp, step) for key, value in values.items()])

    def send_params(self, record: Record) -> None:
        self._jobs.append(lambda: self.writer.send_params(record))

    def send_files(self, folder: Path) -> None:
        if self._closing or not self._jobs:  # they must not pile up while the server is away
            self._jobs.append(lambda: self.writer.send_files(folder, self._note_upload))

    def close(self, record: Record, folder: Path | None, say: Callable[[str], None]) -> bool:
        """Sends the rest, for as long as that makes progress. Returns whether all arrived."""
        self.send_params(record)
        self._jobs.append(lambda: self.writer.send_summary(record))
        if folder:
            self._jobs.append(lambda: self.writer.send_files(folder, self._note_upload))
        self._jobs.append(lambda: self.writer.end(record))
        self._progress_at = said_at = time.monotonic()
        self._closing = True
        self._wake.set()
        try:
            while self._thread.is_alive():
                self._thread.join(0.25)
                now = time.monotonic()
                if now - self._progress_at > self._patience_s:
                    self.problem = self.problem or "it does not answer"
                    return False
                if now - said_at > 3 and self._thread.is_alive():
                    say(f"fitprof: {self._uploading or 'waiting for MLflow'}")
                    said_at = now
        finally:
            self._abandoned = True
        return not (self._jobs or self._refused)

    def _note_upload(self, sent: int, total: int, file_size: int) -> None:
        self._progress_at = time.monotonic()
        self._patience_s = max(_STALL_S, upload_allowance_s(file_size) + 1)
        self._uploading = f"uploading to MLflow: {size(sent)} of {size(total)}"

    def _work(self) -> None:
        pause_s = _FLUSH_S
        while not self._abandoned:
            closing = self._closing
            try:
                self._drain()
            except StoreError as error:
                self.problem = self.problem or str(error)
                stalled = time.monotonic() - self._progress_at > _RETRY_AT_END_S
                never_answered = closing and self.writer.run is None
                if not error.passing or never_answered or (self._closing and stalled):
                    return
                pause_s = 0.5 if self._closing else min(2 * pause_s, _LONGEST_RETRY_S)
            else:
                if closing:
                    return
                pause_s = _FLUSH_S
            finally:
                self._tried.set()
            if self._wake.wait(pause_s):
                self._wake.clear()

    def _drain(self) -> None:
        while not self._abandoned:
            if self.writer.run and (self._batch or self._metrics):
                waiting = min(len(self._metrics), MAX_BATCH - len(self._batch))
                self._batch += [self._metrics.popleft() for _ in range(waiting)]
                self._attempt(lambda: self.writer.send_metrics(self._batch))
                self._batch = []
                if len(self._metrics) >= MAX_BATCH or self._closing:
                    continue
            if not self._jobs:
                return
            self._attempt(self._jobs[0])
            self._jobs.popleft()

    def _attempt(self, job: Callable[[], None]) -> None:
        """What the store refuses for good is dropped, and the rest still goes."""
        try:
            job()
        except Exception as error:  # noqa: BLE001  # nothing may escape from this thread
            fault = error if isinstance(error, StoreError) else StoreError(describe(error))
            if fault.passing or self.writer.run is None:
                raise fault from None
            self.problem, self._refused = self.problem or str(fault), True
        self._progress_at, self._patience_s, self._uploading = time.monotonic(), _STALL_S, ""
