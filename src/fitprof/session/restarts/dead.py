"""Completes and delivers the record of a killed attempt. `main` runs in a helper process."""

import os
import time
from contextlib import suppress
from pathlib import Path

from fitprof.record import storage
from fitprof.record.attempts import DIED, TRAIL_FILE, read_trail
from fitprof.record.live import LIVE_FILE, read_live
from fitprof.record.notes import NOT_ENDED
from fitprof.record.parts import Record
from fitprof.record.redact import without_user
from fitprof.record.storage import DEATH, PROFILE_FILE
from fitprof.render.folder import write_derived
from fitprof.tracking import startup
from fitprof.tracking.destination import absolute
from fitprof.tracking.upload import upload

URI_VARIABLE = "FITPROF_TRACKING_URI"  # others could read its credentials in an argument
_SILENT_S = 30.0  # of a job on another host, before its files are touched
_LAST_SEEN = (
    "The run died. Its totals are those of its last sign of life, and its other figures those of "
    "its last save."
)


def mark_dead(folder: Path) -> Record:
    """For a run whose process is gone. One that had ended by itself stays as it is."""
    record = storage.read(folder / PROFILE_FILE, Record)
    if record.status == "running":
        if (live := read_live(folder)) and live.totals.wall_s > record.totals.wall_s:
            record.totals, record.hang = live.totals, live.hang
        record.status, record.error = "killed", DEATH
        record.notes = [_LAST_SEEN if note == NOT_ENDED else note for note in record.notes]
        for own in record.attempts[-1:]:
            own.status, own.ended_at = DIED, record.started_at + record.totals.wall_s
            own.steps, own.steps_s = record.totals.steps, live.completed_s if live else own.steps_s
        if live and (trail := read_trail(folder)):  # for when the live file is gone
            trail.attempts[-1].steps_s = live.completed_s
            storage.write_atomically(folder / TRAIL_FILE, storage.encode(trail))
        storage.write(record, folder / PROFILE_FILE)
    return record


def _finish(folder: Path, uri: str, later_run_id: str) -> None:
    from fitprof.collect.traces.recovery import recover  # no training process needs the analysis

    if (live := read_live(folder)) and live.ranks[0].process.runs() is None:
        time.sleep(min(_SILENT_S, max(0.0, live.at + _SILENT_S - time.time())))
        if (again := read_live(folder)) is None or again.at != live.at:
            return
    saved = (folder / PROFILE_FILE).stat()

    def keep_age() -> None:
        """Of a folder of runs, commands take the one that was saved last."""
        os.utime(folder / PROFILE_FILE, ns=(saved.st_atime_ns, saved.st_mtime_ns))

    try:
        mark_dead(folder)
        recover(folder)
        keep_age()
        write_derived(record := storage.read(folder / PROFILE_FILE, Record), folder)
        if uri and (known := record.tracking):
            uri = uri if without_user(absolute(uri)) == known.uri else known.uri
            startup.start(uri, low_priority=False)
            upload(folder, uri, None, lambda *_: None, only_files=known.run_id == later_run_id)
        (folder / LIVE_FILE).unlink(missing_ok=True)
    finally:
        keep_age()


def main(later_run_id: str, *folders: str) -> None:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    for folder in folders:
        with suppress(Exception):  # its live file stays, so the next attempt tries again
            _finish(Path(folder), os.environ[URI_VARIABLE], later_run_id)
