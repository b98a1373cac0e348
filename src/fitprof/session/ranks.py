"""Brings each rank's figures and traces to rank 0.

No rank waits for another, except rank 0 at the end, and then for a bounded time.
"""

import shutil
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from fitprof.analysis.job.straggling import in_clean_steps
from fitprof.analysis.job.traced import traced_job
from fitprof.analysis.metrics import main_trace
from fitprof.analysis.ranks import standard_errors
from fitprof.collect.steps.step import CAPTURE
from fitprof.estimator.devices.limits import links_of
from fitprof.record.job import RankStep
from fitprof.record.memory import MemoryUse
from fitprof.record.notes import RoutineNote
from fitprof.record.parts import Rank, Record, Trace
from fitprof.record.storage import encode, write_atomically
from fitprof.record.stretches import Change
from fitprof.session.rank_store import RankStore

TIMEOUT_S = 30.0
TIMEOUT_AFTER_ERROR_S = 3.0
_CHUNK_BYTES = 4 << 20  # the store refuses 8 MiB
_MOST_RANKS_WITH_TABLES = 8  # of further ranks' traces, only the figures are kept
_MOST_NOTES = 20
_MOST_CALLS = 10_000  # of collectives in a trace that is matched; more would overfill the store


class RankResult(msgspec.Struct):
    """What one rank sends to rank 0."""

    figures: Rank
    traces: list[Trace] = []
    notes: list[str] = []
    error: str | None = None  # that it failed with
    chunks: dict[str, int] = {}  # of each trace that could not be written to rank 0's folder
    recent: list[RankStep] = []
    shortage: MemoryUse | None = None  # when it was out of memory
    changes: list[Change] = []


class Gathered(NamedTuple):
    """What rank 0 has at the end."""

    results: list[RankResult]
    recent: list[RankStep]  # its own


class RankLink:
    """Sends this rank's results, or on rank 0 receives the others'."""

    def __init__(self, rank: int) -> None:
        self.store = RankStore()
        self._rank, self._world_size, self._posted = rank, 1, False
        self._own_folder: Path | None = None

    def join(self, world_size: int) -> None:
        self.store, self._world_size = RankStore.join(self._rank, world_size), world_size

    def publish_folder(self, folder: Path | None) -> None:
        if folder is not None:
            self.store.set("folder", str(folder).encode())

    def trace_folder(self, shared: Path | None) -> Path:
        """In the run's folder if there is one, and else a temporary one that `post` sends."""
        if self._own_folder is None and shared is not None:
            (shared / "traces").mkdir(exist_ok=True)
            return shared / "traces"
        self._own_folder = self._own_folder or Path(tempfile.mkdtemp(prefix="fitprof-traces-"))
        return self._own_folder

    def announce(self, step: int) -> None:
        self.store.append("announced", f"{step} ")

    def announced(self) -> set[int]:
        text = self.store.ask(lambda: self.store.get("announced"), TIMEOUT_AFTER_ERROR_S)
        return set(map(int, (text or b"").split()))

    def post(
        self, record: Record, recent: list[RankStep], notes: list[str], timeout_s: float
    ) -> None:
        main = main_trace(record)
        matched = (
            main if main and main.rank_times and len(main.rank_times.calls) < _MOST_CALLS else None
        )
        traces = without_times(record.traces, but=matched)
        result = RankResult(_figures(record, self._rank), traces, notes, recent=recent)
        result.error = record.error if record.status == "failed" else None
        result.shortage = use if (use := record.memory.use) and use.shortage else None
        result.changes = [each.change for each in record.stretches if each.change]
        files = sorted(self._own_folder.glob("*.gz")) if self._own_folder else []

        def send() -> None:
            for file in files:
                with file.open("rb") as source:
                    for index, chunk in enumerate(iter(lambda: source.read(_CHUNK_BYTES), b"")):
                        self.store.set(f"file/{file.name}/{index}", chunk)
                        result.chunks[file.name] = index + 1
            self.store.set(f"result/{self._rank}", encode(result))
            self.store.has(f"result/{self._rank}")  # its answer shows that all has arrived

        self._posted = True
        self.store.ask(send, timeout_s)

    def leave(self) -> None:
        """A rank that could not post its result tells rank 0 not to wait for one."""
        if self._rank and not self._posted:
            self.post(Record(id=""), [], [], TIMEOUT_AFTER_ERROR_S)
        if self._rank and self._own_folder is not None:
            shutil.rmtree(self._own_folder, ignore_errors=True)

    def gather(self, folder: Path | None, timeout_s: float) -> list[RankResult]:
        """The results that arrive. Waiting ends once none has come for `timeout_s`."""
        results: list[RankResult] = []
        store = self.store

        def receive() -> None:
            waiting = [rank for rank in range(1, self._world_size) if store.has(f"joined/{rank}")]
            while waiting and time.monotonic() - store.moved_at < timeout_s:
                for rank in [rank for rank in waiting if store.has(f"result/{rank}")]:
                    waiting.remove(rank)
                    results.append(self._take(rank, folder))
                time.sleep(0.02 * bool(waiting))

        store.ask(receive, timeout_s + 1)
        return sorted(results, key=lambda result: result.figures.rank)

    def _take(self, rank: int, folder: Path | None) -> RankResult:
        result = msgspec.json.decode(self.store.pop(f"result/{rank}"), type=RankResult)
        for name, count in result.chunks.items():
            content = b"".join(self.store.pop(f"file/{name}/{index}") for index in range(count))
            if folder is not None:
                write_atomically(self.trace_folder(folder) / Path(name).name, content)
        return result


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
        machine=record.machine,
    )


def without_times(traces: list[Trace], but: Trace | None = None) -> list[Trace]:
    return [trace if trace is but else replace(trace, rank_times=None) for trace in traces]


def compare(record: Record, gathered: Gathered) -> None:
    """For a record that has all ranks' traces: adds who waits for whom."""
    recent = {0: gathered.recent} | {each.figures.rank: each.recent for each in gathered.results}
    if len(recent) == record.setup.world_size:
        record.straggling = in_clean_steps(recent)
    own = main_trace(record)
    traces = [t for t in record.traces if t.rank_times and own and (t.rank != own.rank or t is own)]
    traces = [t for t in traces if own and (t.reason == CAPTURE) == (own.reason == CAPTURE)]
    if len(traces) > 1:
        record.traced_job = traced_job(traces, links_of(traces[0].device))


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
    if not (record.memory.use and record.memory.use.shortage):
        record.memory.use = next((r.shortage for r in failed if r.shortage), record.memory.use)
    traces = list(record.traces)
    for position, result in enumerate((result for result in results if result.traces), 1):
        for trace in result.traces:
            if position >= _MOST_RANKS_WITH_TABLES:
                trace.operators, trace.top_kernels, trace.timeline, trace.rates = [], [], [], []
                trace.graph, trace.timelines, trace.work, trace.collectives = None, [], [], []
            traces.append(trace)
    record.traces = traces
    notes = [f"Rank {r.figures.rank}: {note}" for r in results for note in r.notes][:_MOST_NOTES]
    if (
        record.setup.sharded
        and results
        and len({t.rank for t in traces if t.reason != CAPTURE}) < 2
    ):
        notes.append(
            RoutineNote(
                "The ranks of a sharded model wait for each other inside forward and backward, so "
                "one that is slow only there may not be named. trace_ranks=all would show it."
            )
        )
    heard = {rank.rank for rank in record.ranks if rank.samples is not None or rank.steps}
    if missing := sorted(set(range(record.setup.world_size)) - heard):
        shown = ", ".join(map(str, missing[:10])) + ", ..." * (len(missing) > 10)
        notes.append(
            f"Ranks {shown} sent no figures, so the whole job's samples and throughput are absent."
        )
    return notes
