"""`fitprof tune`."""

import re
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec

from fitprof.analysis.units import seconds
from fitprof.cli.output import print_json, say, stopping
from fitprof.record.redact import redact_command, without_user
from fitprof.record.storage import InputError, write_atomically
from fitprof.record.tuning import TrialRow, Tuning, spelled
from fitprof.render import pages, terminal
from fitprof.render import tuning as words
from fitprof.tracking.destination import DEFAULT_EXPERIMENT, resolve_uri
from fitprof.tracking.errors import StoreError
from fitprof.tracking.tunings import log_tuning
from fitprof.tune.tuner import CommandFailed, tune

_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600}
_PART = r"(\d+(?:\.\d+)?)([smh]?)"
_FOR_MLFLOW_S = 10.0  # of the budget, and a tenth of it at most
_INTERRUPTED = 130


def budget_s(text: str) -> float:
    parts = re.findall(_PART, text) if re.fullmatch(rf"(\d+(\.\d+)?[smh])+|{_PART}", text) else []
    if not (total := sum(float(number) * _UNITS[unit] for number, unit in parts)):
        raise InputError(f"--budget takes a time such as 90s, 10m or 1h30m, not {text!r}")
    return total


def run(
    command: Sequence[str],
    budget: str,
    allow: Sequence[str],
    as_json: bool,
    output_dir: Path,
    tracking_uri: str | None,
    experiment: str | None,
) -> int:
    began = time.monotonic()
    tuning = Tuning(
        command=redact_command(command), budget_s=budget_s(budget), started_at=time.time()
    )
    (parent := output_dir.expanduser().resolve()).mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=time.strftime("tune-%Y%m%d-%H%M%S-"), dir=parent))
    folder.chmod(parent.stat().st_mode & 0o777)
    tuning.folder, files = str(folder), [folder / "tune.html", folder / "tune.json"]

    def save() -> None:
        tuning.wall_s = time.monotonic() - began
        write_atomically(files[1], msgspec.json.encode(tuning))

    def tell(row: TrialRow) -> None:
        save()
        clock = f"[{_minutes(tuning.wall_s)} of {_minutes(tuning.budget_s)}]"
        trial = f"trial {row.number}, {words.purpose(row)}: {spelled(row.changes)}"
        say(f"{clock} {trial}: {words.progress(row)}")

    say(
        f"fitprof tune: trying changes for up to {seconds(tuning.budget_s)}. Each trial runs a "
        "few steps of the script's fit, and is then stopped."
    )
    deadline = began + tuning.budget_s - min(_FOR_MLFLOW_S, tuning.budget_s / 10)
    try:
        with stopping() as stop:
            tune(tuning, command, folder, allow, deadline, stop, tell, say)
    except CommandFailed as failure:
        say(f"fitprof: the command gave no figures: {failure}")
        for line in ["Its last lines were:"] * bool(failure.last_lines) + failure.last_lines:
            say(f"  {line}")
        return 2
    save()
    files[0].write_text(pages.tuning(tuning), encoding="utf-8")
    if not as_json:
        terminal.emit(f"\n{terminal.tuning(tuning)}\n\nThe page is {terminal.inert(str(files[0]))}")
    uri = resolve_uri(tracking_uri)
    try:
        logged = log_tuning(tuning, files, uri, experiment or DEFAULT_EXPERIMENT)
        tuning.run_id = logged.run_id
        terminal.emit(terminal.location(logged, files[0].name), sys.stderr if as_json else None)
    except (StoreError, KeyboardInterrupt) as error:
        say(f"fitprof: the tuning is not in MLflow at {without_user(uri)}: {error}")
    write_atomically(files[1], msgspec.json.encode(tuning))
    if as_json:
        print_json(tuning)
    if tuning.trials and tuning.trials[-1].status == "changes files":
        say(f"fitprof: {tuning.reason}")
        return 2
    return _INTERRUPTED if tuning.interrupted else 0


def _minutes(total_s: float) -> str:
    return "{}:{:02}".format(*divmod(round(total_s), 60))
