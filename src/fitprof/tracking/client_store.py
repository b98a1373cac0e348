"""Any store but a tracking server, through MLflow's client: SQLite, other databases, plugins."""

import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any

from fitprof import host
from fitprof.record.redact import describe
from fitprof.tracking import mlflow_internals, sqlite_store
from fitprof.tracking.destination import sqlite_file
from fitprof.tracking.store import Experiment, Metric, Run, StoreError

_ROW_BYTES = 1000  # with its indexes and its journal
_PASSING_CODES = ("INTERNAL_ERROR", "TEMPORARILY_UNAVAILABLE", "REQUEST_LIMIT_EXCEEDED")


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # noqa: BLE001  # each backend has exceptions of its own
        code = getattr(error, "error_code", "")
        passing = code in _PASSING_CODES or "locked" in str(error)
        raise StoreError(describe(error), passing=passing, code=code) from None


class ClientStore:
    """A store that MLflow's client reaches."""

    def __init__(self, uri: str) -> None:
        self._uri, self._database = uri, sqlite_file(uri)
        with _translated():
            if self._database is not None:
                sqlite_store.prepare(self._database)
            self._client = mlflow_internals.client(uri)

    @_translated()
    def find_experiment(self, name: str) -> Experiment | None:
        found = self._client.get_experiment_by_name(name)
        if found is None:
            return None
        return Experiment(str(found.experiment_id), name, found.lifecycle_stage == "deleted")

    @_translated()
    def create_experiment(self, name: str) -> str:
        # The default root is relative to whichever folder is current, which Hydra changes. And
        # before version 3.7, MLflow's default store works only if it has made ./mlruns itself.
        database, folder = self._database, re.sub(r"[^\w-]", "_", name)[:100]
        root = str(database.parent / "mlartifacts" / folder) if database else None
        return str(self._client.create_experiment(name, artifact_location=root))

    @_translated()
    def create_run(self, experiment_id: str, name: str, start_ms: int, tags: dict[str, str]) -> Run:
        return _run(self._client.create_run(experiment_id, start_ms, tags, run_name=name))

    @_translated()
    def get_run(self, run_id: str) -> Run:
        return _run(self._client.get_run(run_id))

    @_translated()
    def search_runs(self, experiment_id: str, condition: str) -> list[Run]:
        token, runs = None, []
        while True:
            page = self._client.search_runs([experiment_id], condition, page_token=token)
            runs += [_run(run) for run in page]
            if not (token := page.token):
                return runs

    @_translated()
    def log(
        self, run_id: str, metrics: list[Metric], params: dict[str, str], tags: dict[str, str]
    ) -> None:
        from mlflow import entities

        if self._database is not None:
            host.require_room(self._database.parent, _ROW_BYTES * max(100, len(metrics)))
        self._client.log_batch(
            run_id,
            [entities.Metric(*metric) for metric in metrics],
            [entities.Param(*param) for param in params.items()],
            [entities.RunTag(*tag) for tag in tags.items()],
            synchronous=True,
        )

    @_translated()
    def end_run(self, run_id: str, status: str, end_ms: int) -> None:
        self._client.set_terminated(run_id, status, end_ms)

    @_translated()
    def files(self, run: Run, folder: str) -> list[str]:
        return [file.path for file in self._client.list_artifacts(run.id, folder)]

    @_translated()
    def upload(self, run: Run, file: Path, path: str, progress: Callable[[int], None]) -> None:
        root = Path(run.artifact_uri.removeprefix("file://"))
        if root.is_absolute():
            host.require_room(
                next(f for f in (root, *root.parents) if f.exists()), file.stat().st_size
            )
        folder = path.rpartition("/")[0]
        if run.artifact_uri.startswith("mlflow-artifacts:"):
            mlflow_internals.artifacts(run.artifact_uri, self._uri).log_artifact(str(file), folder)
        else:
            self._client.log_artifact(run.id, str(file), folder)

    @_translated()
    def download(self, run_id: str, path: str, folder: Path) -> Path:
        with redirect_stderr(io.StringIO()):  # a progress bar for each small file
            return Path(self._client.download_artifacts(run_id, path, str(folder)))


def _run(run: Any) -> Run:
    info, data = run.info, run.data
    metrics = {m.key: Metric(m.key, m.value, m.timestamp, m.step) for m in data.to_proto().metrics}
    place = (info.run_id, info.run_name, info.experiment_id, info.artifact_uri)
    return Run(*place, info.lifecycle_stage == "deleted", data.params, data.tags, metrics)
