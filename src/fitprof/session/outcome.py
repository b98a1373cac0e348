"""A callback's results, which reach it also from a rank that it spawned or forked."""

import os
import tempfile
import uuid
import weakref
from contextlib import suppress
from multiprocessing import parent_process
from pathlib import Path

import msgspec

from fitprof.profile import Profile
from fitprof.record.storage import encode, write_atomically


class Outcome(msgspec.Struct):
    """The results of the last run."""

    profile: Profile | None = None
    run_dir: str | None = None
    run_id: str | None = None


class Mailbox:
    """Holds the outcome. It reaches the parent of `ddp_spawn` and `ddp_fork` through a file."""

    def __init__(self) -> None:
        self._owner = os.getpid()
        self._file = Path(f".fitprof-{uuid.uuid4().hex}.json")
        with suppress(OSError):  # no writable temporary folder
            self._file = tempfile.gettempdir() / self._file
        self._outcome = Outcome()
        weakref.finalize(self, _remove, self._file, self._owner)

    def keep(self, outcome: Outcome) -> None:
        """For this process only."""
        self._outcome = outcome

    def put(self, outcome: Outcome) -> None:
        self._outcome = outcome
        parent = parent_process()
        if parent is not None and parent.pid == self._owner:
            with suppress(OSError):
                write_atomically(self._file, encode(outcome))
        else:
            _remove(self._file, self._owner)

    def get(self) -> Outcome:
        with suppress(OSError):
            self._outcome = msgspec.json.decode(self._file.read_bytes(), type=Outcome)
            _remove(self._file, self._owner)
        return self._outcome


def _remove(file: Path, owner: int) -> None:
    if os.getpid() == owner:
        with suppress(OSError):
            file.unlink()
