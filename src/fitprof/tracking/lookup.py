"""Finds a profile: in a folder, a file or an MLflow run."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from fitprof.profile import Profile
from fitprof.record import storage
from fitprof.record.parts import Record, Tracking
from fitprof.record.redact import without_user
from fitprof.record.storage import PROFILE_FILE, InputError
from fitprof.render.status import Status
from fitprof.tracking.destination import resolve_uri, sqlite_file
from fitprof.tracking.errors import StoreError
from fitprof.tracking.store import Store
from fitprof.tracking.writer import FOLDER_TAG, LIVE_TAG, UPDATE_TAG

if TYPE_CHECKING:
    from mlflow.entities import Run


def load(
    folder_or_file_or_run_id: str | os.PathLike[str], tracking_uri: str | None = None
) -> Profile:
    """Reads a stored profile. Of a run that holds several fits, it reads the latest.

    Raises a ValueError that names the cause when there is none, or it is damaged.
    """
    source = os.fspath(folder_or_file_or_run_id)
    if not is_run_id(source):
        return storage.read(Path(source).expanduser(), Profile)
    with _store(tracking_uri) as store, tempfile.TemporaryDirectory() as scratch:
        return _download_profile(store, store.get_run(source), Path(scratch))


def is_run_id(source: str) -> bool:
    if os.path.exists(os.path.expanduser(source)):
        return False
    if re.fullmatch(r"[0-9a-f]{32}", source):
        return True
    raise InputError(f"{source} is not an existing folder or file, and not an MLflow run id")


def live_status(run_id: str, tracking_uri: str | None) -> Status | None:
    """As the run's job last sent it. None once that has ended by itself."""
    with _store(tracking_uri) as store:
        text = store.get_run(run_id).data.tags.get(LIVE_TAG, "")
    try:
        return msgspec.json.decode(text, type=Status)
    except msgspec.DecodeError:
        return None


def experiment_runs(name: str, tracking_uri: str | None) -> list[str]:
    """The ids of the runs that hold a fit with figures, or one that failed, the oldest first."""
    with _store(tracking_uri) as store:
        experiment = store.find_experiment(store.full_name(name))
        if experiment is None:
            raise InputError(f"MLflow at {without_user(store.uri)} has no experiment {name!r}")
        if experiment.lifecycle_stage == "deleted":
            raise InputError(f"the experiment {name!r} is deleted; later runs go to '{name}-2'")
        runs = store.search_runs(experiment.experiment_id, "")
    return [
        run.info.run_id
        for run in reversed(runs)
        if "profile/step/total_ms" in run.data.metrics
        or run.data.tags.get("profile.verdict") == "failed"
    ]


def run_metrics(run: Tracking, tracking_uri: str | None) -> dict[str, float]:
    """The last value of all that is logged in a profile's run, by whomever."""
    with _store(tracking_uri or run.uri) as store:
        return dict(store.get_run(run.run_id or "").data.metrics)


def download(run_id: str, tracking_uri: str | None, folder: Path) -> Path:
    """All of a run's profile artifacts."""
    with _store(tracking_uri) as store:
        run = store.get_run(run_id)
        _folders(run)
        return store.download(run, "profile", folder)


@contextmanager
def _store(tracking_uri: str | None) -> Iterator[Store]:
    uri = resolve_uri(tracking_uri)
    database = sqlite_file(uri)
    if database and not database.exists():  # opening it would create it
        raise InputError(f"there is no MLflow store at {database}; give the run's tracking URI")
    try:
        yield Store(uri)
    except StoreError as error:
        cause = str(error).removeprefix("MlflowException: ").removeprefix("RestException: ")
        raise InputError(f"cannot read from MLflow at {without_user(uri)}: {cause}") from None


def _folders(run: "Run") -> dict[str, str | None]:
    """The artifact folders of the fits and then of the evaluations, the latest first.

    Each comes with the folder that has its latest files, if that is another.
    """
    tags = run.data.tags
    folders = {
        folder: tags.get(UPDATE_TAG + key.removeprefix(FOLDER_TAG))
        for key, folder in tags.items()
        if key.startswith(FOLDER_TAG)
    }
    if not folders:
        raise InputError(f"MLflow run {run.info.run_id} has no fitprof profile")

    def order(folder: str) -> tuple[bool, int]:
        stage, _, number = folder.rpartition("/")[2].partition("-")
        return stage in storage.STAGES, -int(number) if number.isdecimal() else -1

    return {folder: folders[folder] for folder in sorted(folders, key=order)}


def _download_profile(store: Store, run: "Run", scratch: Path) -> Profile:
    folders = _folders(run)
    files: dict[str, Path] = {}
    cause = ""
    for folder, update in folders.items():
        if not files or folder.rpartition("/")[0] == next(iter(files)):
            own = Path(tempfile.mkdtemp(dir=scratch))
            try:
                files[folder] = store.download(run, f"{update or folder}/{PROFILE_FILE}", own)
            except StoreError as error:  # a killed job claims a folder and never fills it
                cause = str(error)
    if not files:
        raise InputError(
            f"MLflow run {run.info.run_id} has no {PROFILE_FILE} among its artifacts ({cause}). "
            "If the job has ended, send its folder with `fitprof upload`."
        )
    main, *others = files
    profile = storage.read(files[main], Profile)
    for evaluation in (storage.read(files[folder], Record) for folder in others):
        if evaluation.stage != "fit":
            profile.stages.setdefault(evaluation.stage, evaluation)
    profile.name = run.info.run_name or profile.name
    profile.tracking = store.location(run, main)
    profile.tracking.update_path = folders[main]
    return profile
