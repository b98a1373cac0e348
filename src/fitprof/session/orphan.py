"""Ends a run whose rank 0 was killed, from the process that launched it."""

from pathlib import Path

from fitprof.notifier import Notifier
from fitprof.profile import Profile
from fitprof.record import storage
from fitprof.record.redact import redact_text
from fitprof.session.ending import status_after
from fitprof.session.output import Output
from fitprof.settings import Settings


def finish_orphan(folder: Path, error: BaseException, settings: Settings) -> Profile | None:
    """The profile as it was last saved, now with its ending. None if rank 0 ended it itself."""
    if storage.read(folder / storage.PROFILE_FILE, Profile).status != "running":
        return None
    from fitprof.collect.traces.recovery import recover  # no training process needs the analysis

    recover(folder)
    record = storage.read(folder / storage.PROFILE_FILE, Profile)
    record.status = status_after(error)
    cause = redact_text(str(error).strip().rpartition("\n")[2])[:300]  # of a rank's traceback
    record.error = cause or type(error).__name__
    record.notes.append(f"The job ended after that save, with {record.error}.")
    record.note_kinds.append("run")
    output = Output(settings, Notifier(settings.verbose, strict=False), record, None)
    try:
        output.adopt(folder)
        output.write_all(record)
        output.deliver(record)
    finally:
        output.close()
    return record
