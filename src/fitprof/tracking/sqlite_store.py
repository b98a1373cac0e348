"""Brings a SQLite store into being, so that no process ever meets a half-made one.

Two processes that migrate one store at once both fail, and one of them may be the training.
"""

import logging
import os
import shutil
import sqlite3
import tempfile
import time
import uuid
from contextlib import closing, suppress
from pathlib import Path

from fitprof import host
from fitprof.tracking import mlflow_internals

NEW_STORE_BYTES = 1 << 20
_SCRATCH = "fitprof-store-"
_QUIET_S, _LONGEST_WAIT_S = 5.0, 60.0


def prepare(database: Path) -> None:
    if database.exists():
        _wait_for_its_maker(database)
    else:
        _create(database)


def remove_scratch(pid: int) -> None:
    """What a process that was killed while it created a store has left."""
    with suppress(OSError):
        for folder in Path(tempfile.gettempdir()).glob(f"{_SCRATCH}{pid}-*"):
            shutil.rmtree(folder)


def _create(database: Path) -> None:
    """Elsewhere first, and then under its name in one step, unless another has taken that."""
    import mlflow  # noqa: F401  # which sets its loggers up

    logging.getLogger("mlflow.store.db.utils").setLevel(logging.WARNING)  # it announces each table
    database.parent.mkdir(parents=True, exist_ok=True)
    host.require_room(database.parent, NEW_STORE_BYTES)
    partial = database.with_name(f".{database.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with tempfile.TemporaryDirectory(
            prefix=f"{_SCRATCH}{os.getpid()}-", ignore_cleanup_errors=True
        ) as folder:
            mlflow_internals.client(f"sqlite:///{folder}/new.db").search_experiments()
            with (
                closing(sqlite3.connect(f"{folder}/new.db")) as new,
                closing(sqlite3.connect(partial)) as copy,
            ):
                new.backup(copy)
        with suppress(OSError):
            os.link(partial, database)
            return
        if database.exists():
            _wait_for_its_maker(database)
        else:  # a file system without links
            os.replace(partial, database)
    finally:
        partial.unlink(missing_ok=True)


def _wait_for_its_maker(database: Path) -> None:
    give_up_at = time.monotonic() + _LONGEST_WAIT_S
    while time.time() - database.stat().st_mtime < _QUIET_S and time.monotonic() < give_up_at:
        with suppress(sqlite3.Error), closing(sqlite3.connect(database)) as connection:
            revision = connection.execute("SELECT version_num FROM alembic_version").fetchone()
            if revision == (mlflow_internals.latest_schema_revision(),):
                return
        time.sleep(0.2)
