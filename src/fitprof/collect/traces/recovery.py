"""Recovers the traces that a killed run left unpacked, or left out of its profile."""

import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from fitprof.analysis.traces.analyse import analyse_with_work
from fitprof.collect import worker_folder
from fitprof.collect.traces.trace_file import TRACE_SUFFIX, pack
from fitprof.record import storage
from fitprof.record.parts import Record
from fitprof.record.storage import PROFILE_FILE, InputError

_WINDOW = r"rank(\d+)\.(\d+)"
_KEPT_OPERATORS = 200


def recover(folder: Path) -> None:
    """For a run's folder and its evaluations'. A run that is still going loses nothing by it."""
    with suppress(OSError):
        worker_folder.remove_abandoned_folders()
    for file in (folder / PROFILE_FILE, *folder.glob(f"*/{PROFILE_FILE}")):
        with suppress(OSError):  # a read-only folder is shown as it is
            _recover_one(file)


def _recover_one(file: Path) -> None:
    saved_at, record = file.stat().st_mtime_ns, storage.read(file, Record)
    folder, known = file.parent / "traces", {trace.file for trace in record.traces}
    if record.status == "finished":
        return
    windows: defaultdict[str, list[Path]] = defaultdict(list)
    for raw in sorted(folder.glob(".*.raw")):
        if match := re.match(rf"\.({_WINDOW})\.", raw.name):
            windows[match[1]].append(raw)
    for stem, raws in windows.items():
        while raws:
            try:
                pack(raws, folder / f"{stem}{TRACE_SUFFIX}")
                break
            except InputError:  # the kill came while the last part was being written
                raws.pop().unlink(missing_ok=True)
    for packed in sorted(folder.glob(f"*{TRACE_SUFFIX}")):
        if packed.name not in known and (match := re.match(_WINDOW, packed.name)):
            with suppress(InputError):
                trace = analyse_with_work(packed)
                trace.rank, trace.first_step = int(match[1]), int(match[2])
                trace.rank_times = None
                del trace.operators[_KEPT_OPERATORS:]
                record.traces.append(trace)
    storage.remove_abandoned_files(file.parent)
    if len(record.traces) > len(known) and file.stat().st_mtime_ns == saved_at:
        storage.write(record, file)
