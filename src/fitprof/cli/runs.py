"""The commands that work on one run."""

import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from fitprof.analysis.findings import verdict
from fitprof.analysis.units import seconds
from fitprof.cli.output import print_json, progress_bar
from fitprof.record import storage
from fitprof.record.live import read_live
from fitprof.record.parts import Record
from fitprof.record.storage import InputError
from fitprof.render import terminal, watching
from fitprof.render.folder import REPORT_FILE, write_report
from fitprof.render.verdict import ending
from fitprof.session.restarts.dead import mark_dead
from fitprof.tracking import lookup
from fitprof.tracking import upload as uploading


def show(source: str, as_json: bool, tracking_uri: str | None) -> None:
    profile = lookup.load(source, tracking_uri)
    runs = profile.status == "running"
    age_s = max(0.0, time.time() - profile.started_at - profile.totals.wall_s) if runs else None
    if as_json:
        head = {
            "name": profile.name,
            "status": profile.status,
            "age_s": age_s,
            "verdict": verdict(profile),
        }
        body = {
            "findings": profile.findings(),
            "metrics": profile.metrics(),
            "notes": profile.notes,
        }
        print_json(head | body)
        return
    state = None if age_s is None else _state(profile, source, tracking_uri, age_s)
    stages = map(terminal.summary, profile.stages.values())
    terminal.emit("\n\n".join([terminal.summary(profile, state), *stages]))
    if profile.tracking and profile.tracking.experiment_id:
        terminal.emit(f"\n{terminal.location(profile.tracking)}")


def _state(profile: Record, source: str, tracking_uri: str | None, age_s: float) -> str:
    """For a run that had not ended when it was saved."""
    from fitprof.cli.watching import current

    status = current(source, tracking_uri)
    known = status.process and status.name == profile.name
    state = (
        f"{watching.state(status)} {watching.lately(status)}"
        if known
        else profile.hang or ending(profile)
    )
    return f"{state} The figures here are {seconds(age_s)} old."


def _recover(path: Path) -> None:
    from fitprof.collect.traces.recovery import recover  # it needs numpy, which `show` does without

    if path.is_dir():
        recover(storage.run_folder(path))
    elif path.name == storage.PROFILE_FILE and path.exists():
        recover(path.parent)


def report(source: str, output: Path | None, tracking_uri: str | None) -> None:
    from fitprof.analysis.memory.snapshot_file import is_pickle
    from fitprof.cli import memory, trace_files, traces

    path = Path(source).expanduser()
    if (of_traces := trace_files.holds_traces(path)) or is_pickle(path):
        page = traces.page(path) if of_traces else memory.page(source, tracking_uri)
        folder = path if path.is_dir() else path.parent
        # A run's own report stays.
        name = f"{path.name}.html" if (folder / storage.PROFILE_FILE).exists() else REPORT_FILE
        output = _page_path(output or folder / name)
        storage.write_atomically(output, page.encode(errors="replace"))
    else:
        _recover(path)
        profile = lookup.load(source, tracking_uri)
        local = not lookup.is_run_id(source)
        folder = storage.run_folder(path) if path.is_dir() else path.parent if local else Path()
        output = _page_path(output or folder)
        write_report(profile, output, folder if local else False)
    terminal.emit(terminal.inert(str(output.absolute())))


def _page_path(output: Path) -> Path:
    output = output.expanduser()
    output = output / REPORT_FILE if output.is_dir() else output
    output.parent.mkdir(parents=True, exist_ok=True)
    return output


def upload(folder: Path, tracking_uri: str | None, experiment: str | None) -> None:
    _recover(folder)
    own = storage.run_folder(folder) if folder.is_dir() else folder
    if (live := read_live(own)) and live.ranks[0].process.runs() is False:
        with suppress(OSError):  # a read-only folder is sent as it is
            mark_dead(own)
    with progress_bar("uploading", sys.stderr.isatty()) as update:
        run = uploading.upload(
            folder, tracking_uri, experiment, lambda sent, total, _: update(sent, total)
        )
    terminal.emit(terminal.location(run))


def tensorboard(source: str, options: tuple[str, ...], tracking_uri: str | None) -> int:
    with tempfile.TemporaryDirectory(prefix="fitprof-") as scratch:
        folder = Path(source).expanduser()
        if lookup.is_run_id(source):
            folder = lookup.download(source, tracking_uri, Path(scratch))
        folder = folder if folder.is_dir() else folder.parent
        if not any(folder.rglob("*.pt.trace.json*")):
            raise InputError(f"{source} has no traces")
        command = ["-m", "tensorboard.main", "--logdir", str(folder), *options]
        with subprocess.Popen([sys.executable, *command]) as server:
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, lambda *_: server.terminate())
            return 0 if server.wait() <= 0 else 2
