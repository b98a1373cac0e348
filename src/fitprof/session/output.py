"""Where rank 0 puts a run's results: its folder, its MLflow run and the loop's loggers."""

import math
import os
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

from fitprof import host
from fitprof.analysis.findings import LEAST_STEPS, too_short
from fitprof.analysis.metrics import live_metrics, metrics
from fitprof.collect.run import RunInfo
from fitprof.guard import Guard
from fitprof.notifier import Notifier
from fitprof.record import storage
from fitprof.record.parts import Point, Record
from fitprof.record.redact import describe
from fitprof.render import terminal
from fitprof.render.folder import REPORT_FILE, write_derived, write_report
from fitprof.session import sweep
from fitprof.session.launch import HydraJob, Launch
from fitprof.session.outcome import Outcome
from fitprof.settings import Settings
from fitprof.tracking import system_metrics
from fitprof.tracking.destination import Destination, configured_run
from fitprof.tracking.sender import Sender

T = TypeVar("T")
_EXCHANGE_EVERY_S, _SYNC_EVERY_S = 0.5, 300.0
_MOST_PENDING, _BUSY_S = 100, 5.0
_DERIVED_SIZE = 3  # the report and the tables, in profiles


class Output:
    """Writes a run's folder and feeds its MLflow run.

    `head` is the record as far as it is known at the start. `fit` is the earlier fit, if this run
    is an evaluation that follows one.
    """

    def __init__(
        self, settings: Settings, notifier: Notifier, head: Record, fit: Outcome | None
    ) -> None:
        self.folder: Path | None = None
        self.lock = threading.RLock()  # in a stall, the watchdog's thread saves
        self.show_soon = False  # what `show_now` has shown no longer holds
        self._settings, self._notifier, self._head, self._fit = settings, notifier, head, fit
        self._sender: Sender | None = None
        self._pending: tuple[Destination, deque[Point]] | None = None  # while it is too short
        self._mlflow = Guard("logging to MLflow", notifier)
        self._files = Guard("writing the report", notifier)
        self._loggers: list[tuple[Guard, Any]] = []
        self._warned_of_disk = self._warned_of_mlflow = False
        self._saved_at = self._exchanged_at = time.monotonic()
        self._sync_at = self._saved_at + _SYNC_EVERY_S
        self._save_interval_s, self._traces_saved, self._system_steps = 1.0, 0, count()

    @property
    def run_id(self) -> str | None:
        return self._sender.status.tracking.run_id if self._sender else None

    def wait_for_run(self) -> str | None:
        if self._sender is not None and self.run_id is None:
            self._mlflow(self._sender.wait_until_open, self._notifier.say)
        return self.run_id

    def open(self, run: RunInfo, launch: Launch, own_run: Callable[[], Destination | None]) -> None:
        head, hydra, settings = self._head, launch.hydra, self._settings
        if hydra is not None and settings.store_config:
            head.setup.overrides, head.setup.config = hydra.overrides, hydra.flat
        seed = os.environ.get("PL_GLOBAL_SEED", "")
        head.setup.seed = int(seed) if seed.isdecimal() else None
        when = time.strftime("%m%d-%H%M%S")
        head.name = " ".join([str(head.setup.model), *(head.setup.overrides or [when])])[:200]
        try:
            self.folder = self._new_folder(run.root_dir, hydra)
        except OSError as error:
            self._disk_failed(error)
            with suppress(OSError):
                self.folder = Path(tempfile.mkdtemp(prefix="fitprof-"))
        if hydra is not None:
            if settings.store_config:
                self._write(_write_config, hydra)
            if hydra.sweeps_here and self.folder and settings.verbose and head.stage == "fit":
                sweep.rank_at_exit(self.folder)
        if settings.mlflow and (settings.tracking_uri or not run.dry_run):
            self._mlflow(lambda: self._connect(own_run() or launch.run))
        for logger in run.loggers if settings.loggers else ():
            self._loggers.append(
                (Guard(f"logging to {type(logger).__name__}", self._notifier), logger)
            )
        self._save(head)

    def adopt(self, folder: Path) -> None:
        """In place of `open`, for a run that another process began."""
        self.folder, known = folder, self._head.tracking
        if known is not None:
            configured = configured_run(self._settings.tracking_uri, self._settings.experiment)
            # A stored URI has no credentials. A run of our own is found by the record's id.
            destination = configured if known.owned else Destination(known.uri, known.run_id)
            self._sender = self._mlflow(Sender, destination, self._head, None)

    def _new_folder(self, root: str, hydra: HydraJob | None) -> Path:
        stage = self._head.stage
        if self._fit and self._fit.run_dir:
            names = (stage if n == 1 else f"{stage}-{n}" for n in count(1))
            folders = (Path(self._fit.run_dir, name) for name in names)
            folder = next(folder for folder in folders if not folder.exists())
        else:
            default = Path("" if "://" in root else root, "fitprof_logs")
            parent = self._settings.output_dir or (hydra and hydra.output_dir) or default
            name = f"{time.strftime('%Y%m%d-%H%M%S')}-{self._head.id[:8]}"
            folder = Path(os.path.abspath(parent), name)
        folder.mkdir(parents=True)
        return folder

    def _write(self, write: Callable[[T, Path], None], content: T) -> None:
        """A disk that is full now may have room later, so this is tried every time."""
        try:
            if self.folder is not None:
                write(content, self.folder)
        except OSError as error:
            self._disk_failed(error)

    def _disk_failed(self, error: OSError) -> None:
        if not self._warned_of_disk:
            self._warned_of_disk, cause, notifier = True, describe(error), self._notifier
            notifier.note("run", f"Some files could not be written to the run's folder: {cause}.")
            notifier.warn(f"fitprof cannot write to its folder: {cause}. Training goes on.", cause)

    def _connect(self, destination: Destination | None) -> None:
        configured = configured_run(self._settings.tracking_uri, self._settings.experiment)
        fit = self._fit.profile.tracking if self._fit and self._fit.profile else None
        if destination is None and fit and fit.run_id:
            destination = Destination(configured.uri if fit.owned else fit.uri, fit.run_id)
        destination = destination or configured
        below = fit.artifact_path if fit and fit.run_id == destination.run_id else None
        if destination.named or self._head.stage == "fit":
            self._sender = Sender(destination, self._head, below, self.folder)
        else:
            self._pending = (destination, deque(maxlen=_MOST_PENDING))

    @property
    def destination(self) -> Destination | None:
        return self._sender.destination if self._sender else None

    def _start_pending_run(self, wanted: bool) -> None:
        if wanted and self._pending is not None:
            (destination, points), self._pending = self._pending, None
            self._sender = self._mlflow(Sender, destination, self._head, None, self.folder)
            for point in points:
                self._send(point)

    def send_params(self) -> None:
        if self._sender is not None:
            self._mlflow(self._sender.send_params, self._head)

    def log(self, point: Point) -> None:
        self._send(point)
        if self._pending is not None:
            self._pending[1].append(point)
            self._start_pending_run(sum(each.clean for each in self._pending[1]) >= LEAST_STEPS)
        if self._loggers:
            self._tell_loggers(live_metrics(self._head, point), point.global_step)

    def _send(self, point: Point) -> None:
        if self._sender is not None:
            self._mlflow(self._sender.log, live_metrics(self._head, point), point.global_step)

    def log_system(self, gauges: dict[str, float], at: float) -> None:
        """For any thread. It also sends them, if the training is busy between its steps."""
        sender, unwanted = self._sender, system_metrics.are_logged() or system_metrics.are_refused()
        if sender is None or sender.destination.monitored or unwanted:
            return
        self._mlflow(sender.log, system_metrics.named(gauges), next(self._system_steps), at)
        if time.monotonic() > self._exchanged_at + _BUSY_S and self.lock.acquire(blocking=False):
            try:
                self._mlflow(sender.exchange)
            finally:
                self.lock.release()

    def log_summary(self, record: Record) -> None:
        if self._loggers:
            self._tell_loggers(
                metrics(record), record.series[-1].global_step if record.series else 0
            )

    def _tell_loggers(self, values: dict[str, float], step: int) -> None:
        for guard, logger in self._loggers if values else ():
            guard(logger.log_metrics, dict(values), step)

    def save_due(self) -> bool:
        """Also sends the helper what has been logged, and reads its status."""
        now = time.monotonic()
        if self._sender is not None and now >= self._exchanged_at + _EXCHANGE_EVERY_S:
            self._exchanged_at = now
            self._mlflow(self._sender.exchange)
            self._warn_of_mlflow()
        interval_s = min(self._save_interval_s, self._settings.save_every_s)
        return now >= self._saved_at + interval_s

    def _warn_of_mlflow(self) -> None:
        sender = self._sender
        if sender is not None and sender.status.problem and not self._warned_of_mlflow:
            self._warned_of_mlflow = True
            self._notifier.warn(
                f"fitprof has trouble with MLflow at {sender.status.tracking.uri}: "
                f"{sender.status.problem}. Training goes on. `fitprof upload {self.folder}` sends "
                "whatever does not arrive."
            )

    def _save(self, record: Record) -> None:
        self._start_pending_run(not too_short(record) or record.hang is not None)
        if self._sender is not None:
            self._mlflow(self._sender.exchange)  # a report without its run is written again
        record.tracking = self._sender.status.tracking if self._sender else None
        self._write(_write_profile, record)

    def save_midway(self, record: Record) -> None:
        """A job of days should show its report and traces before it ends."""
        if self.show_soon:
            self.show_soon = False
            self.show_now(record)
        elif self.folder is not None and time.monotonic() > self._sync_at:
            self._sync_at = time.monotonic() + _SYNC_EVERY_S
            self.write_all(record)
            if self._sender is not None:
                self._mlflow(self._sender.send_files, self.folder, "*")
        else:
            self._save(record)
            if self._sender is not None and self.folder and len(record.traces) > self._traces_saved:
                # They are large and never change, so the end of the run need not wait for them.
                self._mlflow(self._sender.send_files, self.folder, "traces/*")
        # Often at first, since a job that dies mostly dies early.
        self._save_interval_s = min(2 * self._save_interval_s, self._settings.save_every_s)
        self._saved_at, self._traces_saved = time.monotonic(), len(record.traces)

    def sync_soon(self) -> None:
        """The next save also writes the report, and sends the files."""
        self._sync_at = -math.inf

    def show_now(self, record: Record) -> None:
        """Brings the report and the MLflow run up to date, for a run that may never end."""
        self.write_all(record)
        if self._sender is not None:
            self._mlflow(self._sender.send_update, record, self.folder)

    def write_all(self, record: Record) -> None:
        self._save(record)
        self._files(self._write, _write_derived, record)
        if (fit := self._fit) and fit.profile and fit.run_dir:  # its report links to this one
            path = Path(fit.run_dir, REPORT_FILE)
            self._files(self._write, lambda profile, _: write_report(profile, path), fit.profile)

    def deliver(self, record: Record) -> None:
        """Waits for MLflow, and says where everything is."""
        sender, lines, arrived = self._sender, [], None
        if self.folder is not None and not self._notifier.repeats:
            lines.append(terminal.inert(f"Report: {self.folder / REPORT_FILE}"))
        if sender is not None:
            self._mlflow(sender.wait_until_open, self._notifier.say)
            if record.tracking != sender.status.tracking:  # the files should name their run
                self.write_all(record)
            arrived = self._mlflow(sender.close, record, self.folder, self._notifier.say)
            self._warn_of_mlflow()
            if record.tracking != sender.status.tracking:
                self._save(record)
            missing = (
                f"The MLflow run is incomplete. Complete it with: fitprof upload {self.folder}"
            )
            lines.append(_location(sender) if arrived else terminal.inert(missing))
        self._notifier.say("\n".join(lines), in_repeats=sender is not None and not arrived)

    def close(self) -> None:
        if self._sender is not None:
            self._sender.end()


def _location(sender: Sender) -> str:
    run, asked = sender.status.tracking, sender.destination.experiment
    moved = f"In the experiment {run.experiment}, not {asked}: " if run.experiment != asked else ""
    return terminal.inert(moved) + terminal.location(run)


def _write_profile(record: Record, folder: Path) -> None:
    content = storage.encode(record)
    host.require_room(folder, len(content))
    storage.write_atomically(folder / storage.PROFILE_FILE, content)


def _write_derived(record: Record, folder: Path) -> None:
    host.require_room(folder, _DERIVED_SIZE * len(storage.encode(record)))
    write_derived(record, folder)


def _write_config(hydra: HydraJob, folder: Path) -> None:
    import yaml

    (folder / "overrides.yaml").write_text(yaml.safe_dump(hydra.overrides), encoding="utf-8")
    if hydra.config is not None:
        (folder / "config.yaml").write_text(hydra.config, encoding="utf-8", errors="replace")
