"""One whole tuning: a profile of the baseline, the search, and the confirmation."""

import threading
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import closing, suppress
from pathlib import Path

from fitprof.analysis.findings import findings
from fitprof.record import storage
from fitprof.record.parts import Record
from fitprof.record.storage import InputError
from fitprof.record.tuning import TrialRow, Tuning
from fitprof.tune import protocol
from fitprof.tune.conclusion import conclude
from fitprof.tune.confirmation import Confirmation
from fitprof.tune.files.protection import Protection
from fitprof.tune.history import FilesChange, Interrupted, RunOnce, TrialHistory
from fitprof.tune.runner import Runner, TrialResult
from fitprof.tune.search import Search

TRIALS = "trials"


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
    say: Callable[[str], None],
) -> None:
    """Fills in `tuning`. `deadline` is on the monotonic clock."""
    with closing(Protection(command, folder / TRIALS, say)) as files:
        try:
            with closing(Runner(command, folder / TRIALS, files, stop)) as runner:
                explore(tuning, runner, allowed, lambda: deadline - time.monotonic(), stop, tell)
        except CommandFailed as failure:
            failure.last_lines += filter(None, [files.hint(str(failure))])
            raise
        tuning.overlay = files.marker is not None
        tuning.notes.append(files.note())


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

    history = TrialHistory(run, left_s, stop, keep)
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
        tuning.interrupted, tuning.reason = True, "It was interrupted."
    except FilesChange:
        last, confirmation = history.entries[-1], None
        tuning.changed_files = last.attempt.changed_files
        tuning.reason = (
            f"It stopped at trial {last.row.number}, since {last.row.reason}. Without an overlay, "
            "have the script write to a new folder."
        )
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
