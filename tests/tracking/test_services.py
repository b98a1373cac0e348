"""The rules of MLflow's services, on a real server behind a stand-in that enforces them."""

import json
import os
import sqlite3
import uuid
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from urllib.request import Request, urlopen

import pytest
from mlflow import MlflowClient

import fitprof
from fitprof.record import storage
from fitprof.render import links
from fitprof.tracking import destination, lookup
from fitprof.tracking.destination import Destination
from fitprof.tracking.store import Store
from fitprof.tracking.writer import RunWriter
from tests.records import simulated
from tests.servers import Gateway
from tests.training import Tiny, fit, loader, profiler, trainer

ARTIFACTS = "/api/2.0/mlflow-artifacts"
QUICK = {"trace": False, "estimate": False, "modules": False, "lines": False}


def opened(uri, experiment="fitprof"):
    run = simulated()
    run.id = uuid.uuid4().hex
    Path("run").mkdir(exist_ok=True)
    storage.write(run, Path("run/profile.json"))
    writer = RunWriter(Destination(uri, None, experiment), run)
    writer.open()
    return run, writer


@pytest.mark.skipif(not find_spec("mlflow.utils.server_info"), reason="this client knows none")
def test_a_server_that_takes_only_presigned_uploads(server):
    def rule(method, path, body):
        if "server-info" in path:
            return 200, {"artifacts_presigned_only": True, "multipart_uploads_enabled": True}
        if method == "PUT" and path.startswith(ARTIFACTS):
            return 403, {"error_code": "PERMISSION_DENIED", "message": "presigned only"}
        if "/mpu/create/" in path:
            file = f"{path.partition('/mpu/create/')[2]}/{json.loads(body)['path']}"
            signed = {"url": f"{gateway.uri}/bucket/{file}", "part_number": 1, "headers": {}}
            return 200, {"upload_id": "1", "credentials": [signed]}
        if path.startswith("/bucket/"):
            target = f"{server}{ARTIFACTS}/artifacts{path.removeprefix('/bucket')}"
            urlopen(Request(target, body, {"Content-Type": "text/plain"}, method="PUT")).close()
        return (200, {}) if "/mpu/" in path or path.startswith("/bucket/") else None

    with Gateway(server) as gateway:
        gateway.rule = rule
        run, writer = opened(gateway.uri)
        writer.send_files(run, Path("run"), lambda *_: None)
    assert fitprof.load(writer.tracking.run_id, server).totals.steps == 200


def test_a_store_that_refuses_to_overwrite_still_gets_the_last_version(server):
    written = []

    def rule(method, path, body):
        if method == "PUT" and path in written:
            return 409, {"error_code": "RESOURCE_ALREADY_EXISTS", "message": "Resource Conflict"}
        written.extend([path] * (method == "PUT"))
        return None

    with Gateway(server) as gateway:
        gateway.rule = rule
        run, writer = opened(gateway.uri)
        for steps in (201, 2002, 20003, 200004):
            run.totals.steps = steps
            storage.write(run, Path("run/profile.json"))
            if steps == 200004:
                writer.send_files(run, Path("run"), lambda *_: None)
            else:
                writer.refresh_files(Path("run"), "*", lambda *_: None)
    loaded = fitprof.load(writer.tracking.run_id, server)
    assert (loaded.totals.steps, len(written)) == (200004, 2)
    assert "/profile/update-1/report.html" in links.run_link(loaded.tracking, "report.html")


def test_databricks_gets_a_path_for_a_name_and_links_to_its_workspace(server):
    def rule(method, path, body):
        if path.endswith("/scim/v2/Me"):
            return 200, {"userName": "me@example.com"}
        if path.endswith("experiments/create") and not json.loads(body)["name"].startswith("/"):
            return 400, {"error_code": "INVALID_PARAMETER_VALUE", "message": "not a path"}
        return None

    with Gateway(server) as gateway:
        gateway.rule = rule
        os.environ.update(DATABRICKS_HOST=gateway.uri, DATABRICKS_TOKEN="made-up")
        os.environ["MLFLOW_ENABLE_DB_SDK"] = "false"
        run = opened("databricks")[1].tracking
    assert (
        MlflowClient(server).get_experiment(run.experiment_id).name
        == "/Users/me@example.com/fitprof"
    )
    page = f"{gateway.uri}/ml/experiments/{run.experiment_id}/runs/{run.run_id}"
    assert links.run_link(run, "report.html").startswith(f"{page}/artifacts/profile/report.html")
    assert links.ui_command(run.uri) is None


def test_a_databricks_notebook_is_its_own_experiment(monkeypatch):
    monkeypatch.setenv("DATABRICKS_RUNTIME_VERSION", "16.4")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "databricks")
    for name, value in {
        "is_in_databricks_notebook": True,
        "is_in_databricks_repo_notebook": False,
        "get_notebook_id": "42",
    }.items():
        monkeypatch.setattr(f"mlflow.utils.databricks_utils.{name}", lambda value=value: value)
    assert destination.configured_run(None, None).experiment_id == "42"
    assert destination.configured_run(None, "mine").experiment_id is None


@pytest.mark.parametrize("kind", ["store", "server"])
def test_a_deleted_experiment_stays_deleted_and_the_run_goes_beside_it(kind, request):
    uri = request.getfixturevalue(kind)
    client = MlflowClient(uri)
    client.delete_experiment(client.create_experiment("gone"))
    runs = [opened(uri, "gone")[1].tracking for _ in range(2)]
    assert {client.get_experiment(run.experiment_id).name for run in runs} == {"gone-2"}
    with pytest.raises(ValueError, match="deleted"):
        lookup.experiment_runs("gone", uri)


def test_more_runs_than_a_page_holds(store, server):
    rows = [(f"{n:032x}", n) for n in range(1005)]
    with closing(sqlite3.connect(store.removeprefix("sqlite:///"))) as database, database:
        database.executemany(
            "insert into runs (run_uuid, start_time, name, user_id, status, lifecycle_stage,"
            " artifact_uri, experiment_id) values (?, ?, '', '', 'FINISHED', 'active', '', 0)",
            rows,
        )
    assert [run.info.run_id for run in Store(store).search_runs("0", "")] == [
        i for i, _ in rows[::-1]
    ]
    client = MlflowClient(server)
    experiment = client.create_experiment("paged")
    ids = {client.create_run(experiment).info.run_id for _ in range(5)}

    def two_a_page(method, path, body):
        query = json.dumps(json.loads(body) | {"max_results": 2}).encode()
        with urlopen(Request(server + path, query, {"Content-Type": "application/json"})) as answer:
            return 200, json.load(answer)

    with Gateway(server) as gateway:
        gateway.rule = two_a_page
        assert {run.info.run_id for run in Store(gateway.uri).search_runs(experiment, "")} == ids


def test_the_last_value_of_a_series_is_the_runs_own_figure(store, clock):
    class Ending(Tiny):
        def training_step(self, batch, index):
            clock.spend(10 if index < 32 else 48)

    options = {"log_every_n_steps": 10}
    callback = fit(Ending(), loader(40), tracking_uri=store, options=options, **QUICK)
    shown = MlflowClient(store).get_run(callback.run_id).data.metrics
    assert shown["profile/live/total_ms"] == shown["profile/step/total_ms"] == pytest.approx(18)
    assert shown["profile/live/samples_per_s"] == pytest.approx(4000 / 18)


def test_short_evaluations_print_nothing_and_start_no_run_unasked(store, capsys):
    def predict(callback, batches):
        trainer(callback).predict(Tiny(), loader(batches))

    for _ in range(10):
        predict(callback := profiler(mlflow=True, verbose=True), 1)
    assert (callback.run_id, callback.profile.totals.steps) == (None, 1)
    assert not Path("mlflow.db").exists()
    predict(named := profiler(tracking_uri=store, verbose=True), 1)
    assert (capsys.readouterr().out, bool(named.run_id)) == ("", True)
    Path("mlflow.db").write_bytes(Path("store.db").read_bytes())
    predict(callback := profiler(mlflow=True, verbose=True), 120)
    client = MlflowClient("sqlite:///mlflow.db")
    assert client.get_metric_history(callback.run_id, "profile/predict/live/total_ms")
    assert "fitprof verdict" in capsys.readouterr().out
