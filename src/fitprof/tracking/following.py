"""Keeps a running job's status in a tag of its MLflow run. A tag is replaced, so nothing grows."""

import time
from pathlib import Path

import msgspec

from fitprof.record import storage
from fitprof.record.live import read_live
from fitprof.record.parts import Record
from fitprof.render.status import Status, status_of
from fitprof.tracking.writer import RunWriter

_MOST_CHARACTERS = 5000  # that every store takes
_AFTER_A_FAULT_S = 30.0


class Follower:
    """It reads the run's folder, so the training process does nothing for it."""

    def __init__(self, folder: Path, writer: RunWriter) -> None:
        self._folder, self._writer = folder, writer
        self._saved: tuple[int, Record] | None = None
        self._sent_at = self._due_at = 0.0

    def send(self) -> None:
        """It never raises: the next one makes up for it, and the run lacks nothing without it."""
        live = read_live(self._folder)
        if live is None or live.at == self._sent_at or time.monotonic() < self._due_at:
            return
        try:
            status = status_of(self._record(), live, self._folder)
            self._writer.send_status(_fitted(status), status.verdict)
            self._sent_at = live.at
        except Exception:  # noqa: BLE001
            self._due_at = time.monotonic() + _AFTER_A_FAULT_S

    def _record(self) -> Record:
        file = self._folder / storage.PROFILE_FILE
        saved_ns = file.stat().st_mtime_ns
        if self._saved is None or self._saved[0] != saved_ns:
            self._saved = (saved_ns, storage.read(file, Record))
        return self._saved[1]


def _fitted(status: Status) -> str:
    """What matters least goes first."""
    cuts = [
        ("ranks", 8),
        ("findings", 3),
        ("changes", 1),
        ("findings", 1),
        ("ranks", 2),
        ("findings", 0),
    ]
    while len(text := storage.encode(status).decode()) > _MOST_CHARACTERS and cuts:
        name, most = cuts.pop(0)
        kept = getattr(status, name)[-most:] if name == "changes" else getattr(status, name)[:most]
        status = msgspec.structs.replace(status, **{name: kept})
    return text
