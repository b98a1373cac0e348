"""Finds the attempts that a run continues, by what they have left in their folders."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from pathlib import Path, PurePath
from typing import NamedTuple

from msgspec.structs import replace

from fitprof.record import storage
from fitprof.record.attempts import DIED, TRAIL_FILE, Attempt, Save, Trail, read_trail
from fitprof.record.live import HEARTBEAT_S, read_live
from fitprof.record.parts import Record

_RUN_FOLDER = f"????????-??????-????????/{TRAIL_FILE}"
_HYDRAS = "????-??-??/??-??-??"
_MOST_RUNS, _MOST_LEVELS = 500, 5
_SILENT_S = 6 * HEARTBEAT_S
_SAVED_AFTER_S = 600  # a run's end, by a script that saves once `fit` has returned
# A scheduler's id of a job, and its count of that job's restarts.
_SCHEDULERS = (
    ("SLURM_JOB_ID", "SLURM_RESTART_COUNT"),
    ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"),
)


class Resumed(NamedTuple):
    """The checkpoint that a run has loaded."""

    path: str
    global_step: int


class _Found(NamedTuple):
    """An earlier run."""

    folder: Path
    trail: Trail

    @property
    def own(self) -> Attempt:
        return self.trail.attempts[-1]


def canonical(path: str | os.PathLike[str]) -> str:
    text = os.fspath(path)
    return text if "://" in text else os.path.realpath(os.path.expanduser(text))


def launch_key() -> str | None:
    """The same for a job that its scheduler has started again. It is a hash, for its secrets."""
    ids = [os.environ.get(name) for name, _ in _SCHEDULERS]
    return (
        sha256(ascii([ids[0] or ids[1], sys.argv]).encode()).hexdigest()[:16] if any(ids) else None
    )


def was_restarted() -> bool:
    return any(os.environ.get(count, "0") != "0" for _, count in _SCHEDULERS)


def earlier_attempts(
    folder: Path, model: str | None, resumed: Resumed | None, sees_resuming: bool
) -> list[Attempt] | None:
    """Each with the work that this run keeps of it. None if they cannot be told.

    Without a checkpoint, the run is a restarted one that begins anew, or else one whose loop does
    not show where it resumes.
    """
    runs = [run for run in _runs_near(folder, resumed) if run.trail.model == model]
    if resumed is None:
        saver, save, key = None, None, launch_key()
        later = [run for run in runs if key and run.trail.launch == key]
    elif found := _saver(runs, resumed):
        saver, save = found
        # Those that began from the same work, and died before they had more that was used.
        later = [run for run in runs if any(a.id == saver.own.id for a in run.trail.attempts[:-1])]
    else:
        return None
    ended = ((run, _ended(run)) for run in later)
    last = next(((r, a) for r, a in ended if a and a.status != "finished"), None)
    if last is None and saver and (attempt := _ended(saver)):
        last = (saver, attempt)
    if last is None:
        return None
    attempts = [*last[0].trail.attempts[:-1], last[1]]
    if saver is None or save is None:
        return [replace(a, kept_steps=0, kept_s=0.0) if sees_resuming else a for a in attempts]
    place = [each.id for each in attempts].index(saver.own.id)
    kept = replace(attempts[place], kept_steps=save.steps, kept_s=save.steps_s)
    lost = [replace(each, kept_steps=0, kept_s=0.0) for each in attempts[place + 1 :]]
    return [*_as_kept(attempts[:place], saver.trail), kept, *lost]


def _as_kept(attempts: list[Attempt], trail: Trail) -> list[Attempt]:
    """As they were for the attempt whose work goes on. A later one may have gone further back."""
    return [
        replace(each, kept_steps=then.kept_steps, kept_s=then.kept_s)
        for each, then in zip(attempts, trail.attempts)
    ]


def _runs_near(folder: Path, resumed: Resumed | None) -> list[_Found]:
    """Those beside this run and above its checkpoint, the latest first."""
    local = resumed and "://" not in resumed.path
    above = list(Path(resumed.path).parents)[:_MOST_LEVELS] if resumed and local else []
    places = [folder.parent, *above, *(each / "fitprof_logs" for each in above)]
    patterns = [(place, _RUN_FOLDER) for place in places]
    if folder.parent.match(_HYDRAS):
        patterns.append((folder.parents[2], f"{_HYDRAS}/{_RUN_FOLDER}"))
    folders = set()
    for place, pattern in patterns:
        with suppress(OSError):
            folders |= {file.parent.resolve() for file in place.glob(pattern)}
    latest = sorted(folders - {folder.resolve()}, key=lambda each: each.name)[-_MOST_RUNS:]
    runs = [_Found(each, trail) for each in latest if (trail := read_trail(each))]
    return sorted(runs, key=lambda run: -run.own.began_at)


def _saver(runs: list[_Found], resumed: Resumed) -> tuple[_Found, Save] | None:
    """By the checkpoint's path. One that was copied, or saved later, must have one match."""
    saves = [
        (run, save)
        for run in runs
        for save in reversed(run.trail.saves)
        if save.global_step == resumed.global_step
    ]
    if exact := next((pair for pair in saves if pair[1].path == resumed.path), None):
        return exact
    name = PurePath(resumed.path).name
    alike = {run.own.id: (run, save) for run, save in saves if PurePath(save.path).name == name}
    found = list(alike.values()) or list(_ended_before(saves, resumed.path))
    return found[0] if len(found) == 1 else None


def _ended_before(saves: list[tuple[_Found, Save]], path: str) -> Iterator[tuple[_Found, Save]]:
    with suppress(OSError):
        saved_at, latest = os.stat(path).st_mtime, None
        for run, save in saves:
            if not save.path and -_SILENT_S < saved_at - run.own.ended_at < _SAVED_AFTER_S:
                latest = latest or run
                if run.own.began_at < saved_at and run.own.ended_at > latest.own.began_at:
                    yield run, save  # of several, those that ran at the same time


def _ended(run: _Found) -> Attempt | None:
    """How far it got. None if it may still run."""
    try:
        record = storage.read(run.folder / storage.PROFILE_FILE, Record)
    except storage.InputError:
        return None
    totals, ended_at = record.totals, record.started_at + record.totals.wall_s
    status = DIED if record.status == "running" or record.error == storage.DEATH else record.status
    steps_s = run.own.steps_s
    if record.status == "running":
        live, runs = read_live(run.folder), run.trail.process.runs()
        if runs is None and live is not None:  # on another host, only its silence tells
            time.sleep(min(_SILENT_S, max(0.0, live.at + _SILENT_S - time.time())))
            runs = (again := read_live(run.folder)) is None or again.at != live.at
        if runs is not False:
            return None
        if live is not None:
            totals, ended_at, steps_s = live.totals, live.at, live.completed_s
    last_save = run.trail.saves[-1] if run.trail.saves else Save("", 0, 0, 0.0)
    return replace(
        run.own,
        folder=str(run.folder),
        run_id=record.tracking.run_id if record.tracking else None,
        status=status,
        ended_at=max(ended_at, run.own.ended_at),
        steps=max(totals.steps, last_save.steps),
        steps_s=max(steps_s, last_save.steps_s),
        checkpoint_s=max(totals.checkpoint_s, run.own.checkpoint_s),
    )
