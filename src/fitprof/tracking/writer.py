"""Writes one record into one run. Every call may be repeated after a failure, and adds nothing."""

import re
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from fitprof.analysis.findings import verdict
from fitprof.analysis.metrics import live_means, metrics, valid_key
from fitprof.analysis.params import params
from fitprof.record.parts import Record
from fitprof.record.storage import PROFILE_FILE
from fitprof.render import markdown
from fitprof.render.folder import REPORT_FILE
from fitprof.tracking import mlflow_internals, system_metrics
from fitprof.tracking.destination import DEFAULT_EXPERIMENT, Destination, first_tracking
from fitprof.tracking.errors import StoreError
from fitprof.tracking.store import Metric, Store, latest_metrics, now_ms

if TYPE_CHECKING:
    from mlflow.entities import Run

FOLDER_TAG = "profile.folder."  # and a record's id: the artifact folder that it has claimed
UPDATE_TAG = "profile.update."  # and a record's id: the folder of its latest files, if another
LIVE_TAG = "profile.live"  # the status of a job that runs
JOB_TAG = "profile.job"  # the id of a resumed job's first attempt
MAX_BATCH = 1000
_MAX_PARAMS = 100
_MAX_VALUE = 6000
DESCRIPTION = "mlflow.note.content"
_STATUS = {"finished": "FINISHED", "failed": "FAILED"}

Progress = Callable[[int, int, int], None]  # bytes: sent, in all, and of the file that is next


class RunWriter:
    """Writes one run. `below` is the artifact folder of the fit that an evaluation followed."""

    def __init__(self, destination: Destination, record: Record, below: str | None = None) -> None:
        self.destination = destination
        self.tracking = first_tracking(destination)
        self.run: Run | None = None
        self._store: Store | None = None
        self._record = record
        self._below, self._follows_fit = below or "profile", below is not None
        self._overwrites = not destination.uri.startswith("azureml")  # as far as is known
        self._sent_files: dict[Path, tuple[int, int]] = {}
        self._summary: tuple[Record, int] | None = None  # the last one, and its timestamp
        self._has_status, self._first_system_step = False, 0

    def _opened(self) -> tuple[Store, "Run"]:
        assert self._store is not None and self.run is not None
        return self._store, self.run

    def open(self) -> None:
        self._store = store = self._store or Store(self.destination.uri)
        run_id = self.tracking.run_id
        run = store.get_run(run_id) if run_id else self._own_run(store)
        if run.info.lifecycle_stage == "deleted":
            raise StoreError(f"run {run_id} is deleted", code="RESOURCE_DOES_NOT_EXIST")
        self.tracking.run_id, self.tracking.experiment_id = run.info.run_id, run.info.experiment_id
        claim = FOLDER_TAG + self._record.id
        folder = run.data.tags.get(claim) or self._free_folder(run)
        store.log(run, [], {}, {claim: folder})
        self.tracking.workspace = mlflow_internals.databricks_workspace(self.destination.uri)
        self.tracking.update_path = run.data.tags.get(UPDATE_TAG + self._record.id)
        self._has_status = LIVE_TAG in run.data.tags
        logged = (
            m for m in latest_metrics(run).values() if m.key.startswith(system_metrics.PREFIX)
        )
        self._first_system_step = max((metric.step + 1 for metric in logged), default=0)
        self.tracking.artifact_path, self.run = folder, run

    def _own_run(self, store: Store) -> "Run":
        record, name = self._record, self.destination.experiment or DEFAULT_EXPERIMENT
        if (experiment := self.destination.experiment_id) is None:
            opened = store.open_experiment(name)
            experiment, self.tracking.experiment = opened.experiment_id, opened.name
        # An earlier attempt may have created it, and lost the answer.
        earlier = store.search_runs(experiment, f"tags.`profile.id` = '{_plain(record.id)}'")
        if earlier:
            return earlier[0]
        start_ms, tags = int(1000 * record.started_at), {"profile.id": _plain(record.id)}
        return store.create_run(experiment, record.name, start_ms, tags)

    def _free_folder(self, run: "Run") -> str:
        taken = {value for key, value in run.data.tags.items() if key.startswith(FOLDER_TAG)}
        stage = self._record.stage
        first = "profile" if stage == "fit" else f"{self._below}/{stage}"
        names = (first if n == 1 else f"{self._below}/{stage}-{n}" for n in count(1))
        return next(name for name in names if name not in taken)

    def send_params(self, record: Record) -> None:
        """A param cannot change, so a later fit's different value goes under a suffixed key."""
        store, run = self._opened()
        suffix = (self.tracking.artifact_path or "").removeprefix("profile/").replace("/", ".")
        new = {}
        for name, text in params(record).items():
            key, value = valid_key(name), text[:_MAX_VALUE]
            if run.data.params.get(key, value) != value:
                key = valid_key(f"{name}.{suffix}")
            if key not in run.data.params:
                new[key] = value
        keys = list(new)
        for start in range(0, len(keys), _MAX_PARAMS):
            batch = {key: new[key] for key in keys[start : start + _MAX_PARAMS]}
            store.log(run, [], batch, {})
            run.data.params.update(batch)

    def send_metrics(self, values: list[Metric]) -> None:
        store, run = self._opened()
        values = [
            m._replace(step=m.step + self._first_system_step)
            if m.key.startswith(system_metrics.PREFIX)
            else m
            for m in values
        ]
        for start in range(0, len(values), MAX_BATCH):
            store.log(run, values[start : start + MAX_BATCH], {}, {})

    def send_summary(self, record: Record) -> None:
        store, run = self._opened()
        run = store.get_run(run.info.run_id)
        # A store drops a metric that it has already, timestamp and all.
        if self._summary is None or self._summary[0] is not record:
            self._summary = (record, now_ms())
        end_ms = self._summary[1]
        logged = run.data.metrics
        changed = {key: v for key, v in metrics(record).items() if logged.get(key) != v}
        self.send_metrics([Metric(key, value, end_ms, 0) for key, value in changed.items()])
        # MLflow's tables show a series by its last value, which should be the run's own figure.
        means = live_means(record) if record.status != "running" else {}
        series = [last for key, last in latest_metrics(run).items() if key in means]
        if any(last.value != means[last.key] for last in series):
            after = max(last.step for last in series) + 1
            self.send_metrics([Metric(last.key, means[last.key], end_ms, after) for last in series])
        tags = {JOB_TAG: _plain(record.attempts[0].id)} if record.attempts else {}
        if record.status != "running" or record.hang or not self._has_status:
            tags[self._verdict_tag] = verdict(record)
        described = run.data.tags.get(DESCRIPTION, "")
        if not described or (record.stage == "fit" and described.startswith(markdown.VERDICT)):
            tags[DESCRIPTION] = markdown.description(record, self._files_path())
        store.log(run, [], {}, tags)

    @property
    def _verdict_tag(self) -> str:
        stage = self._record.stage
        return "profile.verdict" if stage == "fit" else f"profile.{stage}.verdict"

    def send_status(self, status: str, last_verdict: str) -> None:
        store, run = self._opened()
        store.log(run, [], {}, {LIVE_TAG: status, self._verdict_tag: last_verdict})
        self._has_status = True

    def _files_path(self) -> str:
        return self.tracking.update_path or self.tracking.artifact_path or ""

    def refresh_files(self, folder: Path, pattern: str, progress: Progress) -> None:
        """Midway, and only in a store that can take the later versions too."""
        if self._overwrites:
            self._send_changed(folder, progress, pattern)

    def send_files(self, record: Record, folder: Path, progress: Progress) -> None:
        """If the store refuses to overwrite one, all go to a new folder, which a tag names."""
        store, run = self._opened()
        if not self._send_changed(folder, progress):
            base = self.tracking.artifact_path or ""
            taken, paths = store.files(run, base), (f"{base}/update-{n}" for n in count(1))
            self.tracking.update_path = next(path for path in paths if path not in taken)
            self._sent_files.clear()
            self._send_changed(folder, progress)
        if self.tracking.update_path:
            store.log(run, [], {}, {UPDATE_TAG + self._record.id: self.tracking.update_path})
            self.send_summary(record)  # its description names the report, which has moved
        earlier = folder.parent / REPORT_FILE  # the fit's, which now links to this evaluation's
        if self._follows_fit and self._overwrites and earlier.exists():
            self._upload(earlier, self._below)

    def _upload(self, file: Path, folder: str) -> bool:
        """Returns False if the store keeps an earlier file of that name."""
        store, run = self._opened()
        try:
            store.upload(run, file, folder)
        except StoreError as error:
            if error.transient or f"{folder}/{file.name}" not in store.files(run, folder):
                raise
            self._overwrites = False
            return False
        return True

    def _send_changed(self, folder: Path, progress: Progress, pattern: str = "*") -> bool:
        stats = {file: file.stat() for file in _own_files(folder) if file.match(pattern)}
        versions = {file: (stat.st_size, stat.st_mtime_ns) for file, stat in stats.items()}
        changed = [file for file in versions if self._sent_files.get(file) != versions[file]]
        sent, total = 0, sum(stats[file].st_size for file in changed)
        # The smallest first: a server that hangs on uploads is then found out soonest.
        for file in sorted(changed, key=versions.__getitem__):
            size = stats[file].st_size
            progress(sent, total, size)
            below = Path(self._files_path(), file.parent.relative_to(folder))
            if not self._upload(file, below.as_posix()):
                return False
            self._sent_files[file] = versions[file]
            sent += size
            progress(sent, total, 0)
        return True

    def end(self, record: Record) -> None:
        store, run = self._opened()
        if self._has_status and record.status != "running":
            with suppress(StoreError):  # an earlier try has removed it, or this user may not
                store.delete_tag(run, LIVE_TAG)
        if self.tracking.owned:
            end_ms = int(1000 * (record.started_at + record.totals.wall_s))
            store.end_run(run, _STATUS.get(record.status, "KILLED"), end_ms)


def _plain(record_id: str) -> str:
    return re.sub(r"\W", "", record_id)


def _own_files(folder: Path) -> list[Path]:
    """Not hidden work in progress, and not a later evaluation's folder, which sends its own."""
    others = {file.parent.name for file in folder.glob(f"*/{PROFILE_FILE}")}
    parts = {file: file.relative_to(folder).parts for file in folder.rglob("*")}
    return [
        file
        for file, names in parts.items()
        if names[0] not in others and not any(n.startswith(".") for n in names) and file.is_file()
    ]
