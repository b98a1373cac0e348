"""Sends a run's folder to MLflow after the fact."""

from pathlib import Path

from fitprof.analysis.metrics import live_metrics, prefix
from fitprof.record import storage
from fitprof.record.parts import Record, Tracking
from fitprof.record.redact import without_user
from fitprof.record.storage import PROFILE_FILE, InputError
from fitprof.render.folder import write_derived
from fitprof.tracking.destination import DEFAULT_EXPERIMENT, Destination, resolve_uri
from fitprof.tracking.errors import StoreError
from fitprof.tracking.store import Metric, latest_metrics
from fitprof.tracking.writer import Progress, RunWriter


def upload(
    folder: Path,
    uri: str | None,
    experiment: str | None,
    progress: Progress,
    only_files: bool = False,
) -> Tracking:
    """`only_files` is for a run that a later attempt goes on with, and whose figures are its."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a run's folder")
    folder = storage.run_folder(folder)
    record = storage.read(folder / PROFILE_FILE, Record)
    known = record.tracking or Tracking(uri=resolve_uri(None))
    uri = resolve_uri(uri or known.uri)
    run_id = known.run_id if without_user(uri) == known.uri else None
    destination = Destination(uri, run_id, experiment or known.experiment or DEFAULT_EXPERIMENT)
    try:
        writer = _open(destination, record, known.owned)
        if only_files:
            writer.send_files(record, folder, progress)
            return writer.tracking
        _send(writer, record, folder, progress)
        same_run = Destination(uri, writer.tracking.run_id)
        for file in sorted(folder.glob(f"*/{PROFILE_FILE}"), key=lambda f: (len(str(f)), f)):
            evaluation = storage.read(file, Record)
            below = RunWriter(same_run, evaluation, writer.tracking.artifact_path)
            below.open()
            _send(below, evaluation, file.parent, progress)
    except StoreError as error:
        raise InputError(f"cannot send to MLflow at {without_user(uri)}: {error}") from None
    return writer.tracking


def _open(destination: Destination, record: Record, owned: bool) -> RunWriter:
    """The run that the record began in, or a new one if that is gone."""
    writer = RunWriter(destination, record)
    writer.tracking.owned |= owned
    try:
        writer.open()
    except StoreError as error:
        if error.code != "RESOURCE_DOES_NOT_EXIST" or destination.run_id is None:
            raise
        return _open(Destination(destination.uri, None, destination.experiment), record, True)
    return writer


def _send(writer: RunWriter, record: Record, folder: Path, progress: Progress) -> None:
    record.tracking = writer.tracking
    try:
        storage.write(record, folder / PROFILE_FILE)
        write_derived(record, folder)  # a killed run has no report yet
    except OSError:
        pass  # a read-only folder is sent as it is
    writer.send_params(record)
    writer.send_metrics(_missing_series(writer, record))
    writer.send_summary(record)
    writer.send_files(record, folder, progress)
    writer.end(record)


def _missing_series(writer: RunWriter, record: Record) -> list[Metric]:
    """The stored series, from where the live one broke off."""
    assert writer.run is not None
    start_ms = int(1000 * record.started_at)
    logged, live = latest_metrics(writer.run).values(), f"{prefix(record)}live/"
    last = max((metric.step for metric in logged if metric.key.startswith(live)), default=-1)
    points = {point.global_step: point for point in record.series if point.global_step > last}
    ms_a_step = 1000 * record.totals.wall_s / max(1, record.totals.steps)
    return [
        Metric(key, value, start_ms + int(ms_a_step * (point.step + point.steps)), step)
        for step, point in points.items()
        for key, value in live_metrics(record, point).items()
    ]
