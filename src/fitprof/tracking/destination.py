"""Which MLflow run a profile goes to."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

from fitprof.record.parts import Tracking
from fitprof.record.redact import without_user
from fitprof.tracking import mlflow_internals, system_metrics

DEFAULT_EXPERIMENT = "fitprof"
_SQLITE = "sqlite:///"


@dataclass(frozen=True)
class Destination:
    """A store, and a run or an experiment in it."""

    uri: str
    run_id: str | None = None  # None asks for a new run, which fitprof then owns
    experiment: str | None = None
    experiment_id: str | None = None
    named: bool = True  # by the user; else both the store and the experiment are defaults
    monitored: bool = False  # MLflow's own monitor logs its system metrics


def first_tracking(destination: Destination) -> Tracking:
    """What is known of a run before its store has been asked."""
    return Tracking(
        uri=without_user(absolute(destination.uri)),
        experiment=destination.experiment,
        run_id=destination.run_id,
        owned=destination.run_id is None,
    )


def sqlite_file(uri: str, base: str = "") -> Path | None:
    name = uri.removeprefix(_SQLITE).partition("?")[0]
    if not uri.startswith(_SQLITE) or name in ("", ":memory:") or name.startswith("file:"):
        return None
    return Path(os.path.abspath(os.path.join(base, os.path.expanduser(name))))


def absolute(uri: str, base: str = "") -> str:
    """The same store from any working folder."""
    if uri.endswith((".db", ".sqlite")) and "://" not in uri:
        uri = _SQLITE + uri
    if database := sqlite_file(uri, base):
        return _SQLITE + str(database) + "".join(uri.partition("?")[1:])
    return uri


def _configured_uri() -> str | None:
    if "mlflow" not in sys.modules:
        return os.environ.get("MLFLOW_TRACKING_URI")
    import mlflow

    return mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else None


def resolve_uri(given: str | None, base: str = "") -> str:
    """A relative SQLite path starts from `base`, else from the working folder."""
    return absolute(given or _configured_uri() or f"{_SQLITE}mlflow.db", base)


def active_run() -> Destination | None:
    """The run of an enclosing `mlflow.start_run()`. Only its own thread knows of it."""
    if "mlflow" not in sys.modules:
        return None
    import mlflow

    run = mlflow.active_run()
    monitored = system_metrics.are_logged()
    return (
        Destination(mlflow.get_tracking_uri(), run.info.run_id, monitored=monitored)
        if run
        else None
    )


def configured_run(tracking_uri: str | None, experiment: str | None) -> Destination:
    """Follows the variables that `mlflow run` and `mlflow.set_experiment` set."""
    uri = resolve_uri(tracking_uri)
    same_store = uri == resolve_uri(None)
    if same_store and (run_id := os.environ.get("MLFLOW_RUN_ID")):
        return Destination(uri, run_id)
    experiment = experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME")
    experiment_id = None
    if same_store and not experiment:
        own = os.environ.get("MLFLOW_EXPERIMENT_ID")
        experiment_id = own or mlflow_internals.notebook_experiment_id(uri)
    named = bool(tracking_uri or experiment or experiment_id or _configured_uri())
    return Destination(uri, None, experiment or DEFAULT_EXPERIMENT, experiment_id, named)
