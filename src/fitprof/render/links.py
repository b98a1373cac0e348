"""Where a run is in MLflow's UI."""

import json
import shlex
from urllib.parse import quote

from fitprof.record.parts import Tracking

_LOCAL_UI = "http://127.0.0.1:5000"


def _is_server(uri: str) -> bool:
    return uri.startswith(("http://", "https://"))


def _base(uri: str) -> str:
    return uri.rstrip("/") if _is_server(uri) else _LOCAL_UI


def ui_command(uri: str) -> str | None:
    """The command that serves a store which is no server itself."""
    return None if _is_server(uri) else f"mlflow ui --backend-store-uri {shlex.quote(uri)}"


def run_link(run: Tracking) -> str:
    return f"{_base(run.uri)}/#/experiments/{run.experiment_id}/runs/{run.run_id}"


def compare_link(runs: list[Tracking | None]) -> str | None:
    """Only runs in one store can stand side by side."""
    logged = [run for run in runs if run and run.run_id]
    if len(logged) < len(runs) or len({run.uri for run in logged}) != 1:
        return None
    ids, experiments = (
        quote(json.dumps(list(dict.fromkeys(values)), separators=(",", ":")), safe=",")
        for values in ([run.run_id for run in logged], [run.experiment_id for run in logged])
    )
    return f"{_base(logged[0].uri)}/#/compare-runs?runs={ids}&experiments={experiments}"
