"""Brings each rank's figures and traces to rank 0.

They go through the key-value store that the ranks met through, not through a collective. So no
rank waits for another, except rank 0 at the end, and then for a bounded time.
"""

import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import torch

from fitprof.analysis.ranks import standard_errors
from fitprof.private import distributed_api
from fitprof.record.parts import Rank, Record, Trace
from fitprof.record.storage import encode, write_atomically
from fitprof.session.hangs.board import Board

TIMEOUT_S = 30.0
TIMEOUT_AFTER_ERROR_S = 3.0
_CHUNK_BYTES = 4 << 20  # the store refuses 8 MiB
_MOST_RANKS_WITH_TABLES = 8  # of further ranks' traces, only the figures are kept
_MOST_NOTES = 20


class RankResult(msgspec.Struct):
    """What one rank sends to rank 0."""

    figures: Rank
    traces: list[Trace] = []
    notes: list[str] = []
    error: str | None = None  # that it failed with
    chunks: dict[str, int] = {}  # of each trace that could not be written to rank 0's folder


class RankLink:
    """One rank's end of the store. Without other ranks, it does nothing."""

    def __init__(self, rank: int) -> None:
        self._rank, self._world_size, self._prefix = rank, 1, ""
        self._store: Any = None
        self._own_folder: Path | None = None
        self._progress_at, self._posted = 0.0, False

    def join(self, world_size: int) -> None:
        if (
            world_size > 1
            and torch.distributed.is_available()
            and torch.distributed.is_initialized()
        ):
            store = distributed_api.default_store()
            self._prefix = f"fitprof/{store.add(f'fitprof/runs/{self._rank}', 1)}/"
            store.set(f"{self._prefix}joined/{self._rank}", "")
            self._store, self._world_size = store, world_size

    def board(self, world_size: int) -> Board:
        return Board(self._store, self._prefix, self._rank, world_size)

    def publish_folder(self, folder: Path | None) -> None:
        if self._store is not None and folder is not None:
            self._store.set(f"{self._prefix}folder", str(folder))

    def folder(self) -> Path | None:
        """Rank 0's folder, if this rank can see it. Its name is unique."""
        key = f"{self._prefix}folder"
        known = self._store is not None and self._store.check([key])
        return path if known and (path := Path(self._store.get(key).decode())).is_dir() else None

    def trace_folder(self, shared: Path | None) -> Path:
        """In the run's folder if there is one, and else a temporary one that `post` sends."""
        if self._own_folder is None and shared is not None:
            (shared / "traces").mkdir(exist_ok=True)
            return shared / "traces"
        self._own_folder = self._own_folder or Path(tempfile.mkdtemp(prefix="fitprof-traces-"))
        return self._own_folder

    def announce(self, step: int) -> None:
        if self._store is not None:
            with suppress(RuntimeError):  # its host is gone, and the job with it
                self._store.append(f"{self._prefix}announced", f"{step} ")

    def announced(self) -> set[int]:
        key, steps = f"{self._prefix}announced", set[int]()

        def read() -> None:
            steps.update(map(int, self._store.get(key).split()) if self._store.check([key]) else ())

        self._bounded(read, TIMEOUT_AFTER_ERROR_S)
        return steps

    def post(self, record: Record, notes: list[str], timeout_s: float) -> None:
        result = RankResult(_figures(record, self._rank), record.traces, notes)
        result.error = record.error if record.status == "failed" else None
        files = sorted(self._own_folder.glob("*.gz")) if self._own_folder else []

        def send() -> None:
            for file in files:
                with file.open("rb") as source:
                    for index, chunk in enumerate(iter(lambda: source.read(_CHUNK_BYTES), b"")):
                        self._store.set(f"{self._prefix}file/{file.name}/{index}", chunk)
                        result.chunks[file.name], self._progress_at = index + 1, time.monotonic()
            key = f"{self._prefix}result/{self._rank}"
            self._store.set(key, encode(result))
            self._store.check([key])  # its answer shows that all has arrived

        self._posted = True
        self._bounded(send, timeout_s)

    def leave(self) -> None:
        """A rank that could not post its result tells rank 0 not to wait for one."""
        if self._rank and not self._posted:
            self.post(Record(id=""), [], TIMEOUT_AFTER_ERROR_S)
        if self._rank and self._own_folder is not None:
            shutil.rmtree(self._own_folder, ignore_errors=True)

    def gather(self, folder: Path | None, timeout_s: float) -> list[RankResult]:
        """The results that arrive. Waiting ends once none has come for `timeout_s`."""
        results: list[RankResult] = []

        def has(key: str) -> bool:
            return bool(self._store.check([self._prefix + key]))

        def receive() -> None:
            waiting = [rank for rank in range(1, self._world_size) if has(f"joined/{rank}")]
            while waiting and time.monotonic() - self._progress_at < timeout_s:
                for rank in [rank for rank in waiting if has(f"result/{rank}")]:
                    waiting.remove(rank)
                    results.append(self._take(rank, folder))
                    self._progress_at = time.monotonic()
                time.sleep(0.02 * bool(waiting))

        self._bounded(receive, timeout_s + 1)
        return sorted(results, key=lambda result: result.figures.rank)

    def _take(self, rank: int, folder: Path | None) -> RankResult:
        result = msgspec.json.decode(self._pop(f"result/{rank}"), type=RankResult)
        for name, count in result.chunks.items():
            content = b"".join(self._pop(f"file/{name}/{index}") for index in range(count))
            if folder is not None:
                write_atomically(self.trace_folder(folder) / Path(name).name, content)
        return result

    def _pop(self, key: str) -> bytes:
        value: bytes = self._store.get(self._prefix + key)
        self._store.delete_key(self._prefix + key)
        self._progress_at = time.monotonic()
        return value

    def _bounded(self, work: Callable[[], None], timeout_s: float) -> None:
        """The store's host may be gone, and its own time limit is half an hour."""

        def run() -> None:
            # The caller notes the missing ranks. torch's fake store answers with nothing.
            with suppress(RuntimeError, OSError, msgspec.DecodeError):
                work()

        if self._store is None:
            return
        self._progress_at = time.monotonic()
        thread = threading.Thread(target=run, name="fitprof-ranks", daemon=True)
        thread.start()
        while thread.is_alive() and time.monotonic() - self._progress_at < timeout_s:
            thread.join(0.05)


def _figures(record: Record, rank: int) -> Rank:
    totals, memory = record.totals, record.memory
    return Rank(
        rank=rank,
        samples=totals.samples,
        tokens=totals.tokens,
        steps=record.steps,
        errors_ms=standard_errors(record.series),
        peak_bytes=memory.peak_bytes,
        reserved_bytes=memory.reserved_bytes,
    )


def merge(record: Record, results: list[RankResult]) -> list[str]:
    """Adds the other ranks to rank 0's record. Returns notes."""
    if record.setup.world_size == 1:
        return []
    record.ranks = [_figures(record, 0), *(result.figures for result in results)]
    failed = [result for result in results if result.error]
    if record.status == "killed" and failed:  # its launcher ended rank 0 for that
        record.status, record.error = "failed", None
    if record.status == "failed" and failed and failed[0].error != record.error:
        theirs = f"on rank {failed[0].figures.rank}, {failed[0].error}"
        record.error = f"{theirs}; on rank 0, {record.error}" if record.error else theirs
    traces = list(record.traces)
    for position, result in enumerate((result for result in results if result.traces), 1):
        for trace in result.traces:
            if position >= _MOST_RANKS_WITH_TABLES:
                trace.operators, trace.top_kernels, trace.timeline, trace.rates = [], [], [], []
            traces.append(trace)
    record.traces = traces
    notes = [f"Rank {r.figures.rank}: {note}" for r in results for note in r.notes][:_MOST_NOTES]
    if record.setup.sharded and results:
        notes.append(
            "The ranks of a sharded model wait for each other inside forward and backward, so one "
            "that is slow only there may not be named."
        )
    heard = {rank.rank for rank in record.ranks if rank.samples is not None or rank.steps}
    if missing := sorted(set(range(record.setup.world_size)) - heard):
        shown = ", ".join(map(str, missing[:10])) + ", ..." * (len(missing) > 10)
        notes.append(
            f"Ranks {shown} sent no figures, so the whole job's samples and throughput are absent."
        )
    return notes
