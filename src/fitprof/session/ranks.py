"""Brings each rank's figures and traces to rank 0.

They go through the key-value store that the ranks met through, not through a collective. So no
rank waits for another, except rank 0 at the end, and then for a bounded time.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import torch

from fitprof.private import torch_api
from fitprof.record.parts import Rank, Trace
from fitprof.record.storage import write_atomically

PATIENCE_S = 30.0
PATIENCE_AFTER_ERROR_S = 3.0
_CHUNK_BYTES = 4 << 20  # the store refuses 8 MiB


class Report(msgspec.Struct):
    figures: Rank
    traces: list[Trace] = []
    notes: list[str] = []
    chunks: dict[str, int] = {}  # of each trace that could not be written to rank 0's folder


class RankLink:
    def __init__(self, rank: int, world_size: int, store: Any) -> None:
        self.rank, self._world_size, self._store = rank, world_size, store
        self._prefix = f"fitprof/{store.add(f'fitprof/runs/{rank}', 1)}/"
        self._progress_at, self._posted = 0.0, False
        store.set(f"{self._prefix}joined/{rank}", "")

    @classmethod
    def join(cls, rank: int, world_size: int) -> "RankLink | None":
        if world_size == 1 or not (
            torch.distributed.is_available() and torch.distributed.is_initialized()
        ):
            return None
        return cls(rank, world_size, torch_api.default_store())

    def publish_folder(self, folder: Path) -> None:
        self._store.set(f"{self._prefix}folder", str(folder))

    def shared_folder(self) -> Path | None:
        """Rank 0's folder, if this rank can see it. Its name is unique."""
        key = f"{self._prefix}folder"
        folder = Path(self._store.get(key).decode()) if self._store.check([key]) else None
        return folder if folder and folder.is_dir() else None

    def post(self, report: Report, files: list[Path], patience_s: float) -> None:
        def send() -> None:
            for file in files:
                with file.open("rb") as source:
                    for index, chunk in enumerate(iter(lambda: source.read(_CHUNK_BYTES), b"")):
                        self._store.set(f"{self._prefix}file/{file.name}/{index}", chunk)
                        report.chunks[file.name], self._progress_at = index + 1, time.monotonic()
            key = f"{self._prefix}report/{self.rank}"
            self._store.set(key, msgspec.json.encode(report))
            self._store.check([key])  # its answer shows that all has arrived

        self._posted = True
        self._bounded(send, patience_s)

    def leave(self) -> None:
        """A rank that could not post its report tells rank 0 not to wait for one."""
        if self.rank and not self._posted:
            self.post(Report(Rank(rank=self.rank)), [], PATIENCE_AFTER_ERROR_S)

    def gather(self, folder: Path | None, patience_s: float) -> list[Report]:
        """The reports that arrive. Waiting ends once none has come for `patience_s`."""
        reports: list[Report] = []

        def receive() -> None:
            others = range(1, self._world_size)
            waiting = [
                rank for rank in others if self._store.check([f"{self._prefix}joined/{rank}"])
            ]
            while waiting and time.monotonic() - self._progress_at < patience_s:
                for rank in [
                    r for r in waiting if self._store.check([f"{self._prefix}report/{r}"])
                ]:
                    waiting.remove(rank)
                    reports.append(self._take(rank, folder))
                    self._progress_at = time.monotonic()
                time.sleep(0.02 * bool(waiting))

        self._bounded(receive, patience_s + 1)
        return sorted(reports, key=lambda report: report.figures.rank)

    def _take(self, rank: int, folder: Path | None) -> Report:
        report = msgspec.json.decode(self._pop(f"report/{rank}"), type=Report)
        for name, count in report.chunks.items():
            content = b"".join(self._pop(f"file/{name}/{index}") for index in range(count))
            if folder is not None:
                folder.mkdir(exist_ok=True)
                write_atomically(folder / Path(name).name, content)
        return report

    def _pop(self, key: str) -> bytes:
        value: bytes = self._store.get(self._prefix + key)
        self._store.delete_key(self._prefix + key)
        self._progress_at = time.monotonic()
        return value

    def _bounded(self, work: Callable[[], None], patience_s: float) -> None:
        """The store's host may be gone, and its own time limit is half an hour."""

        def run() -> None:
            with suppress(RuntimeError, OSError):  # the missing ranks are noted by the caller
                work()

        self._progress_at = time.monotonic()
        thread = threading.Thread(target=run, name="fitprof-ranks", daemon=True)
        thread.start()
        while thread.is_alive() and time.monotonic() - self._progress_at < patience_s:
            thread.join(0.05)
