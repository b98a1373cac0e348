"""Creates a SQLite store so that no process ever meets a half-made one.

Two processes that migrate one store at once both fail, and one of them may be the training.
"""

import logging
import os
import sqlite3
import time
import uuid
from contextlib import closing, suppress
from pathlib import Path

from fitprof import host
from fitprof.tracking import mlflow_internals

_NEW_STORE_BYTES = 1 << 20
# A file's pool. The default one for a database in memory ties each connection to a thread.
_ANY_THREAD: dict[str, object] = {"MLFLOW_SQLALCHEMYSTORE_POOLCLASS": "QueuePool"}
_QUIET_S, _LONGEST_WAIT_S = 5.0, 60.0


def prepare(database: Path) -> None:
    if database.exists():
        _wait_for_migration(database)
    else:
        _create(database)


def _create(database: Path) -> None:
    """Builds it in memory, then gives it its name in one step, unless another process was first."""
    import mlflow  # noqa: F401  # which sets its loggers up

    logging.getLogger("mlflow.store.db.utils").setLevel(logging.WARNING)  # it announces each table
    database.parent.mkdir(parents=True, exist_ok=True)
    host.require_room(database.parent, _NEW_STORE_BYTES)
    name = uuid.uuid4().hex[:8]
    partial = database.with_name(f".{database.name}.{name}.partial")
    in_memory = f"file:{name}?mode=memory&cache=shared"
    try:
        with closing(sqlite3.connect(in_memory, uri=True)) as new:
            with mlflow_internals.variables_in_this_thread(_ANY_THREAD):
                mlflow_internals.client(f"sqlite:///{in_memory}&uri=true&check_same_thread=false")
            with closing(sqlite3.connect(partial)) as copy:
                new.backup(copy)
        with suppress(OSError):
            os.link(partial, database)
            return
        if database.exists():
            _wait_for_migration(database)
        else:  # a file system without links
            os.replace(partial, database)
    finally:
        partial.unlink(missing_ok=True)


def _wait_for_migration(database: Path) -> None:
    """A store that has just changed and lacks the latest schema is still being created."""
    give_up_at = time.monotonic() + _LONGEST_WAIT_S
    while time.time() - database.stat().st_mtime < _QUIET_S and time.monotonic() < give_up_at:
        with suppress(sqlite3.Error), closing(sqlite3.connect(database)) as connection:
            revision = connection.execute("SELECT version_num FROM alembic_version").fetchone()
            if revision == (mlflow_internals.latest_schema_revision(),):
                return
        time.sleep(0.2)
