import base64
import random
import threading
import time

import pytest
from mlflow import MlflowClient

import fitprof
from tests.servers import Gateway, free_port
from tests.training import At, fit, loader, ours, run

LIVE = "profile/live/process_memory_bytes"


def history(server, run_id, key):
    return [metric.step for metric in MlflowClient(server).get_metric_history(run_id, key)]


def runs_of(server, experiment):
    client = MlflowClient(server)
    return client.search_runs([client.get_experiment_by_name(experiment).experiment_id])


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr("fitprof.tracking.server_store.TIMEOUT_S", 3)
    monkeypatch.setattr("fitprof.tracking.sender._FLUSH_S", 0.05)


@pytest.mark.parametrize("fault", ["refusing", "silent", 500, 429, 403])
def test_a_server_that_never_works_costs_one_warning(server, fault, recwarn, capsys):
    state = random.getstate()
    with Gateway(server, fault) as gateway:
        uri = f"http://127.0.0.1:{free_port()}" if fault == "refusing" else gateway.uri
        callback = fit(tracking_uri=uri, verbose=True, options={"log_every_n_steps": 1})
        assert not [thread for thread in threading.enumerate() if "fitprof" in thread.name]
    assert len(ours(recwarn)) == 1
    assert random.getstate() == state
    assert callback.run_id is None
    assert fitprof.load(callback.run_dir).status == "finished"
    assert (callback.run_dir / "report.html").exists()
    assert f"fitprof upload {callback.run_dir}" in capsys.readouterr().out


def test_a_server_that_dies_and_comes_back_gets_everything_once(server, recwarn):
    with Gateway(server) as gateway:
        events = [At(3, lambda: setattr(gateway, "fault", "drop")), At(12, lambda: time.sleep(1))]
        events.append(At(15, lambda: setattr(gateway, "fault", None)))
        callback = fit(tracking_uri=gateway.uri, others=events, options={"log_every_n_steps": 1})
    assert len(ours(recwarn)) == 1
    assert sorted(history(server, callback.run_id, LIVE)) == list(range(20))
    assert fitprof.load(callback.run_id, server).metrics() == callback.profile.metrics()


def test_upload_completes_a_run_and_doubles_nothing(server, monkeypatch):
    monkeypatch.setattr("fitprof.tracking.sender._RETRY_AT_END_S", 0)
    with Gateway(server) as gateway, pytest.warns(UserWarning, match="trouble with MLflow"):
        events = [At(9, lambda: time.sleep(1)), At(10, lambda: setattr(gateway, "fault", 503))]
        options = {"log_every_n_steps": 1}
        callback = fit(
            tracking_uri=gateway.uri, experiment="broken off", others=events, options=options
        )
        gateway.fault = None
        for _ in range(2):
            run("fitprof", "upload", callback.run_dir)
    (only,) = runs_of(server, "broken off")
    steps = history(server, callback.run_id, LIVE)
    assert only.info.status == "FINISHED"
    assert len(steps) == len(set(steps)) > 9
    assert history(server, callback.run_id, "profile/step/total_ms") == [0]
    assert fitprof.load(callback.run_id, server).metrics() == callback.profile.metrics()


def test_a_deleted_run_costs_one_warning_and_upload_makes_a_new_one(server, recwarn):
    def delete():
        MlflowClient(server).delete_run(runs_of(server, "deleted")[0].info.run_id)

    callback = fit(tracking_uri=server, experiment="deleted", others=[At(5, delete)])
    assert len(ours(recwarn)) == 1
    run("fitprof", "upload", callback.run_dir)
    (only,) = runs_of(server, "deleted")
    assert only.data.metrics["profile/run/steps"] == 20


def test_a_slow_upload_is_waited_for_with_a_progress_line(server, recwarn, capsys):
    with Gateway(server) as gateway:
        gateway.upload_delay_s = 1.2
        callback = fit(tracking_uri=gateway.uri, verbose=True, data=loader(12))
    assert not ours(recwarn)
    assert "uploading to MLflow" in capsys.readouterr().out
    assert MlflowClient(server).list_artifacts(callback.run_id, "profile/traces")


@pytest.mark.parametrize("fault", [None, "drop"])
def test_credentials_reach_the_server_and_nothing_else(server, fault, recwarn, capsys):
    with Gateway(server, fault) as gateway:
        callback = fit(tracking_uri=gateway.uri.replace("//", "//ada:hunter2@"), verbose=True)
    assert gateway.authorizations == {"Basic " + base64.b64encode(b"ada:hunter2").decode()}
    texts = [
        *capsys.readouterr(),
        *ours(recwarn),
        str(callback.run_id and MlflowClient(server).get_run(callback.run_id)),
    ]
    texts += [file.read_text() for file in callback.run_dir.glob("*.*")]
    assert "hunter2" not in " ".join(texts)
