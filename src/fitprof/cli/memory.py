"""`fitprof memory`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from fitprof.analysis.findings import Finding
from fitprof.analysis.findings.memory_rules import of_shortage
from fitprof.analysis.memory import snapshot_file
from fitprof.analysis.memory.snapshot_file import Moments
from fitprof.cli.output import print_json
from fitprof.record import storage
from fitprof.record.memory import OLDER, Holder, MemoryUse
from fitprof.record.parts import Record
from fitprof.record.storage import InputError
from fitprof.render import memory, pages, terminal

_UNPACKS, _LEAST_ROOM = 40, 1 << 30  # times a snapshot's size, as Python's objects


def run(source: str, html: str | None, as_json: bool, tracking_uri: str | None) -> None:
    peak, failure = _load(source, tracking_uri)
    use = failure or peak
    page = pages.memory_use(use, _findings(use), source) if html else ""
    if html and html != "-":
        storage.write_atomically(Path(html).expanduser(), page.encode(errors="replace"))
    if not as_json:
        terminal.emit(page if html == "-" else terminal.memory_use(use, _findings(use)))
        return
    print_json(
        {
            "peak_bytes": peak.peak_bytes,
            "reserved_bytes": peak.reserved_bytes,
            "before_recording_bytes": peak.by_kind().get(OLDER, 0),
            "kinds": peak.by_kind(),
            "holders": memory.by_line(peak),
            "out_of_memory": use.shortage,
            "findings": _findings(use),
            "notes": use.notes,
        }
    )


def page(source: str, tracking_uri: str | None) -> str:
    peak, failure = _load(source, tracking_uri)
    return pages.memory_use(failure or peak, _findings(failure or peak), source)


def _findings(use: MemoryUse) -> list[Finding]:
    return list(filter(None, [of_shortage(use)]))


def _load(source: str, tracking_uri: str | None) -> Moments:
    path = Path(source).expanduser()
    if path.is_file() and (path.suffix != ".json" or snapshot_file.is_pickle(path)):
        return _snapshot(path)
    from fitprof.tracking import lookup  # a snapshot does without its imports

    record = lookup.load(source, tracking_uri)
    uses = [each.memory.use for each in (record, *record.stages.values()) if each.memory.use]
    if uses:
        return Moments(max(uses, key=lambda use: (bool(use.shortage), use.peak_bytes)), None)
    folder = storage.run_folder(path) if path.is_dir() else path.parent if path.exists() else None
    if saved := folder and min(folder.glob("allocator_snapshot.*.pickle"), default=None):
        return _snapshot(saved)
    return Moments(_estimated(record, source), None)


def _snapshot(path: Path) -> Moments:
    with _bounded(_LEAST_ROOM + _UNPACKS * path.stat().st_size):
        return snapshot_file.read(path)


@contextmanager
def _bounded(more_bytes: int) -> Iterator[None]:
    """One wrong byte in a pickle can ask for all the memory there is."""
    if sys.platform != "linux":
        yield
        return
    process = psutil.Process()
    before = process.rlimit(psutil.RLIMIT_AS)
    most = process.memory_info().vms + min(more_bytes, psutil.virtual_memory().available)
    process.rlimit(psutil.RLIMIT_AS, (most if before[0] < 0 else min(most, before[0]), before[1]))
    try:
        yield
    finally:
        process.rlimit(psutil.RLIMIT_AS, before)


def _estimated(record: Record, source: str) -> MemoryUse:
    cost = record.estimate
    if not (cost and cost.peak_bytes and cost.peak_parts):
        raise InputError(
            f"{source} does not show who holds its memory: it has no estimate, and allocations are "
            "recorded only on a CUDA device, with profile_memory=True"
        )
    holders = [Holder(kind=kind, bytes=count) for kind, count in cost.peak_parts.items()]
    return MemoryUse(
        peak_bytes=cost.peak_bytes,
        reserved_bytes=record.memory.reserved_bytes,
        holders=sorted(holders, key=lambda holder: -holder.bytes),
        course=[(each.index, each.bytes, each.module or each.phase) for each in cost.course],
        notes=["These figures are the estimate's. Lines are recorded only on a CUDA device."],
    )
