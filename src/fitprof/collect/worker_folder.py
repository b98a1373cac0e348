"""The one channel from a loader's workers to their parent: files in a temporary folder.

Nothing is shared, no lock can be left held, and a worker that is killed has reported all that it
wrote.
"""

import hashlib
import multiprocessing
import os
import shutil
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

from fitprof.host import process_space


def root_of(parent_pid: int) -> Path:
    """Workers inherit the key however they are started, and no other process knows it."""
    secret = bytes(multiprocessing.current_process().authkey) + str(parent_pid).encode()
    key = hashlib.sha256(secret).hexdigest()[:20]
    return Path(tempfile.gettempdir(), f"fitprof-sections-{process_space()}-{parent_pid}-{key}")


def remove_abandoned_folders() -> None:
    """Those of runs that were killed."""
    for folder in Path(tempfile.gettempdir()).glob(f"fitprof-sections-{process_space()}-*-*"):
        pid = folder.name.split("-")[3]
        if pid.isdecimal() and not psutil.pid_exists(int(pid)):
            shutil.rmtree(folder, ignore_errors=True)


class WorkerFolder:
    """One reader's folder. Its `suffix` tells the workers what to write there."""

    def __init__(self, suffix: str) -> None:
        remove_abandoned_folders()
        self.path = root_of(os.getpid()) / (uuid.uuid4().hex + suffix)
        self.path.parent.mkdir(mode=0o700, exist_ok=True)
        self.path.mkdir()

    def close(self) -> None:
        doomed = self.path.with_suffix(".closed")  # no worker can add to it now
        with suppress(OSError):
            self.path.rename(doomed)
            shutil.rmtree(doomed)
            self.path.parent.rmdir()
