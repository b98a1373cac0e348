"""An MLflow store, reached through MLflow's own client. Each failure is a `StoreError`."""

import io
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from fitprof import host
from fitprof.record.parts import Tracking
from fitprof.record.redact import without_user
from fitprof.tracking import mlflow_internals, sqlite_store
from fitprof.tracking.destination import sqlite_file
from fitprof.tracking.errors import StoreError, translated

if TYPE_CHECKING:
    from mlflow.entities import Experiment, Run

TIMEOUT_S = 8
_LONGEST_UPLOAD_TIMEOUT_S = 120
_ROW_BYTES = 1000  # with its indexes and its journal


class Metric(NamedTuple):
    """One logged value."""

    key: str
    value: float
    timestamp: int
    step: int


def now_ms() -> int:
    return int(1000 * time.time())


def latest_metrics(run: "Run") -> dict[str, Metric]:
    logged = run.data.to_proto().metrics
    return {m.key: Metric(m.key, m.value, m.timestamp, m.step) for m in logged}


def upload_allowance_s(size: int) -> float:
    """How long the upload of one file may take."""
    return 15 + size / 20_000


class Store:
    """A database, a tracking server or a plugin's store."""

    def __init__(self, uri: str) -> None:
        self.uri, self._database = uri, sqlite_file(uri)
        self._repositories: dict[str, Any] = {}
        with translated():
            if self._database is not None:
                sqlite_store.prepare(self._database)
            self._client = mlflow_internals.client(uri)

    @contextmanager
    def _calling(self, timeout_s: float = TIMEOUT_S) -> Iterator[None]:
        """Tries a server once. By default, MLflow retries a dead one for minutes."""
        values: dict[str, object] = {"MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": True}
        if self.uri.startswith(("http://", "https://")):
            values.update(MLFLOW_HTTP_REQUEST_MAX_RETRIES=0, MLFLOW_HTTP_REQUEST_TIMEOUT=timeout_s)
        with translated(), mlflow_internals.variables_in_this_thread(values):
            yield

    def full_name(self, experiment: str) -> str:
        """On Databricks, an experiment's name is a path in the workspace."""
        if not self.uri.startswith("databricks") or experiment.startswith("/"):
            return experiment
        user = mlflow_internals.databricks_user(self.uri)
        return f"/Users/{user}/{experiment}" if user else f"/Shared/{experiment}"

    def find_experiment(self, name: str) -> "Experiment | None":
        with self._calling():
            return self._client.get_experiment_by_name(name)

    def open_experiment(self, name: str) -> "Experiment":
        """Finds or creates it. A deleted experiment keeps its name, so `name-2` follows it."""
        first = self.full_name(name)
        tried = (self._found_or_created(first if n == 1 else f"{first}-{n}") for n in count(1))
        return next(each for each in tried if each.lifecycle_stage != "deleted")

    def _found_or_created(self, name: str) -> "Experiment":
        if found := self.find_experiment(name):
            return found
        # The default root is relative to the working folder, which Hydra changes. And before
        # version 3.7, MLflow's default store works only if it has made ./mlruns itself.
        database, folder = self._database, re.sub(r"[^\w-]", "_", name)[:100]
        root = str(database.parent / "mlartifacts" / folder) if database else None
        try:
            with self._calling():
                return self._client.get_experiment(self._client.create_experiment(name, root))
        except StoreError:
            if found := self.find_experiment(name):  # another job created it first
                return found
            raise

    def create_run(
        self, experiment_id: str, name: str, start_ms: int, tags: dict[str, str]
    ) -> "Run":
        with self._calling():
            return self._client.create_run(experiment_id, start_ms, tags, run_name=name)

    def get_run(self, run_id: str) -> "Run":
        with self._calling():
            return self._client.get_run(run_id)

    def search_runs(self, experiment_id: str, condition: str) -> list["Run"]:
        """The newest first."""
        token, runs = None, list["Run"]()
        while True:
            with self._calling():
                page = self._client.search_runs([experiment_id], condition, page_token=token)
            runs += page
            if not (token := page.token):
                return runs

    def log(
        self, run: "Run", metrics: list[Metric], params: dict[str, str], tags: dict[str, str]
    ) -> None:
        from mlflow import entities

        with self._calling():
            if self._database is not None:
                host.require_room(self._database.parent, _ROW_BYTES * max(100, len(metrics)))
            self._client.log_batch(
                run.info.run_id,
                [entities.Metric(*metric) for metric in metrics],
                [entities.Param(*param) for param in params.items()],
                [entities.RunTag(*tag) for tag in tags.items()],
                synchronous=True,
            )

    def delete_tag(self, run: "Run", key: str) -> None:
        with self._calling():
            self._client.delete_tag(run.info.run_id, key)

    def end_run(self, run: "Run", status: str, end_ms: int) -> None:
        with self._calling():
            self._client.set_terminated(run.info.run_id, status, end_ms)

    def _artifacts(self, run: "Run") -> Any:
        if (root := run.info.artifact_uri) not in self._repositories:
            self._repositories[root] = mlflow_internals.artifacts(root, self.uri)
        return self._repositories[root]

    def files(self, run: "Run", folder: str) -> list[str]:
        """The paths of the artifacts just below a folder."""
        with self._calling():
            return [file.path for file in self._artifacts(run).list_artifacts(folder)]

    def upload(self, run: "Run", file: Path, folder: str) -> None:
        size, root = file.stat().st_size, Path(run.info.artifact_uri.removeprefix("file://"))
        with self._calling(min(upload_allowance_s(size), _LONGEST_UPLOAD_TIMEOUT_S)):
            if root.is_absolute():
                host.require_room(next(f for f in (root, *root.parents) if f.exists()), size)
            self._artifacts(run).log_artifact(str(file), folder)

    def download(self, run: "Run", path: str, folder: Path) -> Path:
        with translated(), redirect_stderr(io.StringIO()):  # a progress bar for each small file
            return Path(self._artifacts(run).download_artifacts(path, str(folder)))

    def location(self, run: "Run", artifact_path: str) -> Tracking:
        return Tracking(
            uri=without_user(self.uri),
            experiment_id=run.info.experiment_id,
            run_id=run.info.run_id,
            artifact_path=artifact_path,
            workspace=mlflow_internals.databricks_workspace(self.uri),
        )
