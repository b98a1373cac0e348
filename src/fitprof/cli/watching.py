"""`fitprof watch`."""

import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path

import click

from fitprof.cli.output import print_json
from fitprof.record import storage
from fitprof.record.live import LIVE_FILE, read_live
from fitprof.record.parts import Record
from fitprof.render import terminal, watching
from fitprof.render.status import Status, aged, status_of
from fitprof.tracking import lookup

_ON_TERMINAL_S, _IN_LOG_S = 1.0, 5.0


def job_folder(path: Path) -> Path:
    """Of a folder of runs, or of a fit with its evaluations, the one that has reported last."""
    if not path.is_dir():
        return path.parent
    saved = storage.run_folder(path)
    files = [
        saved / storage.PROFILE_FILE,
        *(f for depth in range(3) for f in path.glob("*/" * depth + LIVE_FILE)),
    ]
    times = {}
    for file in files:
        with suppress(OSError):
            times[file.parent] = file.stat().st_mtime
    return max(times, key=times.__getitem__, default=saved)


def current(source: str, tracking_uri: str | None) -> Status:
    if lookup.is_run_id(source):
        status = lookup.live_status(source, tracking_uri)
        status = status or status_of(lookup.load(source, tracking_uri), None, None)
        if not (
            status.folder
            and (live := read_live(Path(status.folder)))
            and live.ranks[0].process == status.process
        ):
            return aged(status)
        source = status.folder  # which is fresher, and has more
    path = Path(source).expanduser()
    folder = job_folder(path)
    # In this order, since a run that ends saves its profile and then removes the other file.
    live, record = (
        read_live(folder),
        storage.read(path if path.is_file() else folder / storage.PROFILE_FILE, Record),
    )
    status = aged(status_of(record, live if live and live.id == record.id else None, folder))
    ended_meanwhile = (
        status.status == "died" and record.status == "running" and not read_live(folder)
    )
    return current(source, tracking_uri) if ended_meanwhile else status


def run(source: str, once: bool, as_json: bool, tracking_uri: str | None) -> None:
    redraws = sys.stdout.isatty() and not (once or as_json)
    with suppress(KeyboardInterrupt):
        while True:
            status = current(source, tracking_uri)
            if as_json:
                print_json(status, one_line=not once)
            elif redraws:
                click.clear()
                height = sys.maxsize if status.is_over else shutil.get_terminal_size().lines - 1
                terminal.emit(watching.fitted_view(status, height))
            else:
                terminal.emit(watching.view(status) + "\n" * (not once))
            if once or status.is_over:
                return
            time.sleep(_ON_TERMINAL_S if redraws else _IN_LOG_S)
