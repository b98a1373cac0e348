"""Logs a tuning as a parent run, with a child run for each trial."""

from pathlib import Path

from fitprof.record.parts import Tracking
from fitprof.record.tuning import Changes, Tuning, spelled
from fitprof.render import markdown
from fitprof.render import tuning as words
from fitprof.tracking.store import Metric, Store, now_ms
from fitprof.tracking.writer import DESCRIPTION

_PARENT = "mlflow.parentRunId"
_MOST_TEXT = 5000


def _params(changes: Changes) -> dict[str, str]:
    return {f"tune.{name}": str(value) for name, value in changes.items()}


def _metrics(**figures: float | None) -> list[Metric]:
    known = {name: value for name, value in figures.items() if value is not None}
    return [Metric(f"tune/{name}", float(value), now_ms(), 0) for name, value in known.items()]


def log_tuning(tuning: Tuning, files: list[Path], uri: str, experiment: str) -> Tracking:
    store, began = Store(uri), int(1000 * tuning.started_at)
    experiment = store.open_experiment(experiment).experiment_id
    parent = store.create_run(experiment, f"tune {tuning.command}"[:200], began, {})
    low, high = tuning.interval or (None, None)
    metrics = _metrics(
        speedup=tuning.speedup,
        speedup_low=low,
        speedup_high=high,
        baseline_s=tuning.baseline_s,
        tuned_s=tuning.tuned_s,
        compile_break_even_steps=tuning.compile_break_even_steps,
    )
    command = [f"Run: {tuning.tuned_command}"] * bool(tuning.tuned_command)
    lines = [words.headline(tuning), *command, *words.steps_to_take(tuning), *tuning.warnings]
    text = "\n\n".join([*map(markdown.text, lines), "The page is `tune/tune.html`."])
    params = _params(tuning.changes) | {"tune.command": tuning.command[:_MOST_TEXT]}
    store.log(
        parent, metrics, params, {DESCRIPTION: text[:_MOST_TEXT], "tune.status": tuning.status}
    )
    for file in files:
        store.upload(parent, file, "tune")
    for row in tuning.trials:
        tags = {_PARENT: parent.info.run_id, "tune.purpose": row.purpose, "tune.status": row.status}
        tags |= {"tune.reason": row.reason} if row.reason else {}
        start = int(1000 * row.started_at)
        child = store.create_run(experiment, f"{row.number}. {spelled(row.changes)}", start, tags)
        figures = _metrics(
            speedup=row.speedup,
            training_s=row.training_s,
            step_ms=row.step_ms,
            samples_per_s=row.samples_per_s,
        )
        store.log(child, figures, _params(row.changes), {})
        status = {"measured": "FINISHED", "cut short": "KILLED"}.get(row.status, "FAILED")
        store.end_run(child, status, start + int(1000 * row.wall_s))
    ended = began + int(1000 * tuning.wall_s)
    store.end_run(parent, "KILLED" if tuning.interrupted else "FINISHED", ended)
    return store.location(parent, "tune")
