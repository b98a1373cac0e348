"""One whole tuning: a profile of the baseline, the search, and the confirmation."""

import os
import shutil
import threading
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path

from fitprof.analysis.findings import findings
from fitprof.record import storage
from fitprof.record.parts import Record
from fitprof.record.storage import InputError
from fitprof.record.tuning import TrialRow, Tuning
from fitprof.tune import protocol
from fitprof.tune.conclusion import conclude
from fitprof.tune.confirmation import Confirmation
from fitprof.tune.files import created_paths
from fitprof.tune.history import Interrupted, RunOnce, TrialHistory
from fitprof.tune.runner import Runner, TrialResult
from fitprof.tune.search import Search

TRIALS = "trials"
_LISTED_FILES = 5
_SET_UP = (
    "Each trial ran the script's own set-up, up to its first fit. It saved no checkpoint, reached "
    "no logger, and changed no file that was there before."
)


class CommandFailed(Exception):
    """The unchanged command gave no figures."""

    def __init__(self, attempt: TrialResult) -> None:
        super().__init__(attempt.reason)
        self.last_lines = attempt.last_lines


def tune(
    tuning: Tuning,
    command: Sequence[str],
    folder: Path,
    allowed: Collection[str],
    deadline: float,
    stop: threading.Event,
    tell: Callable[[TrialRow], None],
) -> None:
    """Fills in `tuning`. `deadline` is on the monotonic clock."""
    runner = Runner(command, trials := folder / TRIALS, stop)
    try:
        explore(tuning, runner, allowed, lambda: deadline - time.monotonic(), stop, tell)
    finally:
        left = _tidy(trials / protocol.CREATED)
    tuning.notes.append(_SET_UP + _left_behind(left))


def explore(
    tuning: Tuning,
    run: RunOnce,
    allowed: Collection[str],
    left_s: Callable[[], float],
    stop: threading.Event,
    tell: Callable[[TrialRow], None],
) -> None:
    def keep(row: TrialRow) -> None:
        tuning.trials.append(row)
        tell(row)

    history = TrialHistory(run, left_s, stop, "rounding" in allowed, keep)
    search = confirmation = None
    try:
        first = history.run({}, "profile").attempt
        if first.measurement is None:
            raise CommandFailed(first)
        shares = _findings(first.folder / protocol.PROFILE)
        tuning.findings = list(shares)
        search = Search(history, shares, allowed)
        search.run()
        if search.best:
            confirmation = Confirmation(history, search.best)
            confirmation.run()
    except Interrupted:
        tuning.interrupted = True
    if search is not None:
        conclude(tuning, history, search, confirmation)


def _findings(profile: Path) -> dict[str, float]:
    """Each one's share of a step. Without a profile, the search has the trials' own figures."""
    with suppress(InputError):
        record = storage.read(profile, Record)
        if record.steps:
            step_ms = record.steps.total_ms
            return {f.id: min(1.0, (f.saving_ms or 0.0) / step_ms) for f in findings(record)}
    return {}


def _tidy(records: Path) -> list[Path]:
    """Removes the trials' Hydra folders and empty folders. Returns the files that stay."""
    made = created_paths(records)
    for folder in [path.parent for path in made if path.name == ".hydra" and path.parent in made]:
        shutil.rmtree(folder, ignore_errors=True)
    for path in reversed(made):
        with suppress(OSError):
            os.rmdir(path)
    shutil.rmtree(records, ignore_errors=True)
    here = Path.cwd().resolve()
    return [p.relative_to(here) for p in made if p.is_relative_to(here) and p.is_file()]


def _left_behind(files: list[Path]) -> str:
    if not files:
        return ""
    more = f" and {len(files) - _LISTED_FILES:,} more" * (len(files) > _LISTED_FILES)
    names = ", ".join(map(str, files[:_LISTED_FILES]))
    return f" The script made new files here, which were left in place: {names}{more}."
