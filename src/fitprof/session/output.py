"""Rank 0's side of a run: its folder, and its MLflow run."""

import os
import tempfile
import time
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

import msgspec

from fitprof import host
from fitprof.analysis.metrics import live_metrics
from fitprof.record import storage
from fitprof.record.parts import Point, Record
from fitprof.record.redact import describe
from fitprof.render import terminal
from fitprof.render.folder import write_derived
from fitprof.session.guard import Guard, Voice
from fitprof.session.outcome import Outcome
from fitprof.session.surroundings import HydraJob, Surroundings
from fitprof.settings import Settings
from fitprof.tracking.destination import Destination, configured_run, logger_run
from fitprof.tracking.sender import Sender

_SYNC_EVERY_S = 300.0
_DERIVED_SIZE = 3  # the report and the tables, in profiles


class Output:
    """`fit` is the callback's earlier fit, if this run is an evaluation that follows it."""

    def __init__(self, settings: Settings, voice: Voice, fit: Outcome | None) -> None:
        self.folder: Path | None = None
        self._settings, self._voice, self._fit = settings, voice, fit
        self._sender: Sender | None = None
        self._mlflow = Guard("logging to MLflow", voice)
        self._files = Guard("writing the report", voice)
        self._warned_of_disk = self._warned_of_mlflow = False
        self._synced_at = time.monotonic()

    @property
    def run_id(self) -> str | None:
        return self._sender.status.tracking.run_id if self._sender else None

    def wait_for_run(self) -> None:
        if self._sender is not None and self.run_id is None:
            self._mlflow(self._sender.wait_until_open, self._voice.say)

    def open_folder(self, record: Record, trainer: Any, hydra: HydraJob | None) -> None:
        try:
            self.folder = self._new_folder(record, trainer, hydra)
        except OSError as error:
            self._disk_failed(error)
            self._writing(self._use_temporary_folder)
        if hydra is not None and self.folder is not None:
            self._writing(_write_config, self.folder, hydra)

    def _new_folder(self, record: Record, trainer: Any, hydra: HydraJob | None) -> Path:
        if self._fit and self._fit.run_dir:
            names = (record.stage if n == 1 else f"{record.stage}-{n}" for n in count(1))
            folders = (Path(self._fit.run_dir, name) for name in names)
            folder = next(folder for folder in folders if not folder.exists())
        else:
            root = "" if "://" in trainer.default_root_dir else trainer.default_root_dir
            parent = (
                self._settings.output_dir
                or (hydra and hydra.output_dir)
                or Path(root, "fitprof_logs")
            )
            folder = Path(
                os.path.abspath(parent), f"{time.strftime('%Y%m%d-%H%M%S')}-{record.id[:8]}"
            )
        folder.mkdir(parents=True)
        return folder

    def _use_temporary_folder(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="fitprof-"))

    def _writing(self, work: Callable[..., None], *args: Any) -> None:
        """A disk that is full now may have room later, so this is tried every time."""
        try:
            work(*args)
        except OSError as error:
            self._disk_failed(error)

    def _disk_failed(self, error: OSError) -> None:
        if not self._warned_of_disk:
            self._warned_of_disk = True
            self._voice.note(
                f"Some files could not be written to the run's folder: {describe(error)}."
            )
            self._voice.warn(
                f"fitprof cannot write to its folder: {describe(error)}. Training goes on.",
                describe(error),
            )

    def open_run(self, record: Record, trainer: Any, around: Surroundings) -> None:
        settings = self._settings
        # Lightning switches its loggers off under fast_dev_run too.
        if settings.mlflow and not (trainer.fast_dev_run and not settings.tracking_uri):
            self._mlflow(self._connect, record, trainer, around)

    def _connect(self, record: Record, trainer: Any, around: Surroundings) -> None:
        settings = self._settings
        destination = logger_run(trainer.loggers) or around.run
        configured = configured_run(settings.tracking_uri, settings.experiment)
        fit = self._fit.profile.tracking if self._fit and self._fit.profile else None
        if destination is None and fit and fit.run_id:
            destination = Destination(configured.uri if fit.owned else fit.uri, fit.run_id)
        destination = destination or configured
        below = fit.artifact_path if fit and fit.run_id == destination.run_id else None
        self._sender = Sender(destination, record, below)

    def send_params(self, record: Record) -> None:
        if self._sender is not None:
            self._mlflow(self._sender.send_params, record)

    def log(self, record: Record, point: Point) -> None:
        if self._sender is not None:
            self._mlflow(self._sender.log, live_metrics(record, point), point.global_step)

    def exchange(self) -> None:
        """Hands the MLflow process what has been logged, and hears how it is doing."""
        if self._sender is not None:
            self._mlflow(self._sender.exchange)
            self._warn_of_mlflow()

    def _warn_of_mlflow(self) -> None:
        sender = self._sender
        if sender is not None and sender.status.problem and not self._warned_of_mlflow:
            self._warned_of_mlflow = True
            self._voice.warn(
                f"fitprof has trouble with MLflow at {sender.status.tracking.uri}: "
                f"{sender.status.problem}. Training goes on. `fitprof upload {self.folder}` sends "
                "whatever does not arrive."
            )

    def save(self, record: Record) -> None:
        if self.folder is not None:
            self._writing(_write_profile, record, self.folder)

    def save_midway(self, record: Record) -> None:
        """A job of days should show its report and traces before it ends."""
        self.exchange()
        self.save(record)
        if self.folder is not None and time.monotonic() - self._synced_at > _SYNC_EVERY_S:
            self._synced_at = time.monotonic()
            self._files(self._writing, _write_derived, record, self.folder)
            if self._sender is not None:
                self._mlflow(self._sender.send_files, self.folder)

    def write_all(self, record: Record) -> None:
        self.save(record)
        if self.folder is not None:
            self._files(self._writing, _write_derived, record, self.folder)

    def deliver(self, record: Record) -> None:
        """Waits for MLflow, and says where everything is."""
        sender, lines = self._sender, []
        if self.folder is not None:
            lines.append(terminal.inert(f"Report: {self.folder / 'report.html'}"))
        if sender is not None:
            self._mlflow(sender.wait_until_open, self._voice.say)
            self.save(record)  # the profile should name the run that it goes to
            named = sender.status.tracking.artifact_path is not None
            arrived = self._mlflow(sender.close, record, self.folder, self._voice.say)
            self._warn_of_mlflow()
            if not named:
                self.save(record)
            if arrived:
                lines.append(terminal.location(sender.status.tracking))
            else:
                lines.append(
                    terminal.inert(
                        f"Not all is in MLflow. Send it with: fitprof upload {self.folder}"
                    )
                )
        self._voice.say("\n".join(["", *lines]))

    def close(self) -> None:
        if self._sender is not None:
            self._sender.end()


def _write_profile(record: Record, folder: Path) -> None:
    content = msgspec.json.encode(record)
    host.require_room(folder, len(content))
    storage.write_atomically(folder / storage.PROFILE_FILE, content)


def _write_derived(record: Record, folder: Path) -> None:
    host.require_room(folder, _DERIVED_SIZE * len(msgspec.json.encode(record)))
    write_derived(record, folder)


def _write_config(folder: Path, hydra: HydraJob) -> None:
    import yaml

    (folder / "overrides.yaml").write_text(yaml.safe_dump(hydra.overrides), encoding="utf-8")
    if hydra.config is not None:
        (folder / "config.yaml").write_text(hydra.config, encoding="utf-8")
